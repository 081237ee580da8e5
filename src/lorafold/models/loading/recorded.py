"""Follows a record of transformers' conversion mapping, so that transformers is not needed.

`conversions.json` is derived from one release of Hugging Face's transformers. Its `rules` are
listed by class or model type. Its `classes` say which sub-models a class has, since each of those
brings rules of its own. `tests/support/conversions.py` writes the file.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.resources import files
from typing import Any

from lorafold.models.loading.conversions import Conversion, Operation, renamed_keys
from lorafold.models.loading.operations import converted, copied
from lorafold.models.loading.shapes import result_shapes
from lorafold.models.loading.strips import StoredLayout
from lorafold.models.model import Model

_NUMBERS = re.compile(r"(\d+)")


@cache
def record() -> dict[str, Any]:
    """Returns the contents of `conversions.json`."""
    contents: dict[str, Any] = json.loads((files(__package__) / "conversions.json").read_bytes())
    return contents


def recorded_layouts(model: Model) -> dict[str, StoredLayout]:
    """Says which stored rows make up each parameter in memory, as far as the record shows.

    A name may lack the prefix under which a class with a head keeps its body, or have it in excess.
    """
    rules = list(_conversions(model))
    stored = sorted(model.weights, key=_in_natural_order)
    names = renamed_keys(stored, (rule for rule in rules if not rule.operations))
    converters = [rule for rule in rules if rule.operations]
    layouts: dict[str, StoredLayout] = {}
    groups: dict[str, tuple[Conversion, dict[int, list[str]]]] = {}
    for key, name in zip(stored, names, strict=True):
        for converter in converters:
            if new := converter.apply(name):
                groups.setdefault(new[0], (converter, {}))[1].setdefault(new[1], []).append(key)
                break
        else:
            layouts.setdefault(name, copied(key, model.weights[key].shape))
    for first, (converter, lists) in groups.items():
        sources = {key: model.weights[key].shape for i in sorted(lists) for key in lists[i]}
        targets = [first.replace(converter.targets[0], target) for target in converter.targets]
        shapes = result_shapes(converter, list(sources.values()), len(lists), model.config)
        if shapes is None:
            layouts |= dict.fromkeys(targets, StoredLayout(tuple(sources)))
            continue
        results = dict(zip(targets, shapes, strict=True))
        layouts |= converted(converter.operations, sources, results, len(lists), model.config)
    return layouts


def _conversions(model: Model) -> Iterator[Conversion]:
    """Yields the rules for a model in transformers' order, each scoped to its sub-model."""
    root = model.architecture
    if record()["classes"].get(root, {}).get("type", model.model_type) != model.model_type:
        root = ""
    root = root or _class_like("Model", model.model_type)
    body = record()["classes"].get(root, {}).get("prefix", "")
    for path, key, config in _rule_lists("", root, model.model_type, model.config, frozenset()):
        below = path.removeprefix(body).removeprefix(".")
        scopes = (_dotted(body) + _dotted(below), _dotted(below)) if path else ("",)
        for rule in _rules(key):
            yield _conversion(rule, scopes, config)
    for rule in _rules("legacy"):
        yield _conversion(rule, ("",), model.config)


def _rule_lists(
    path: str, name: str, model_type: str, config: Mapping[str, Any], above: frozenset[str]
) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    """Yields the path, the key of the rules and the config of a sub-model and of those within it.

    A class's own rules go before its type's. `above` has the classes and types whose rules
    already cover this path.
    """
    key = name if name in record()["rules"] else model_type
    if key in record()["rules"] and above.isdisjoint((name, key)):
        yield path, key, config
        above |= {name, key}
    for part, part_class, config_keys in record()["classes"].get(name, {}).get("parts", ()):
        own = config
        for config_key in config_keys.split():
            own = found if isinstance(found := own.get(config_key), dict) else {}
        usual = record()["classes"][part_class]["type"]
        part_type = str(own.get("model_type") or usual) if config_keys else usual
        if part_type != usual and part_class == _class_like(part_class, usual):
            part_class = _class_like(part_class, part_type)  # the config chooses this class
        else:
            part_type = usual
        if len(path) < 200:  # a config may nest a model in itself without end
            yield from _rule_lists(_dotted(path) + part, part_class, part_type, own, above)


def _class_like(name: str, model_type: str) -> str:
    """Returns the class that transformers' `Auto` classes build for a type, in place of `name`."""
    kinds: dict[str, str] = record()["auto"].get(model_type, {})
    return next((kinds[kind] for kind in kinds if name.endswith(kind)), kinds.get("Model", ""))


def _rules(key: str) -> list[dict[str, Any]]:
    rules = record()["rules"][key]
    return _rules(rules) if isinstance(rules, str) else list(rules)  # a name stands for its rules


def _conversion(
    rule: dict[str, Any], scopes: tuple[str, ...], config: Mapping[str, Any]
) -> Conversion:
    return Conversion(
        kind=rule.get("kind", ""),
        sources=rule["sources"],
        targets=rule["targets"],
        operations=[Operation(**operation) for operation in rule.get("operations", ())],
        offset=rule.get("offset", 0),
        scopes=scopes,
        config=config,
    )


def _dotted(path: str) -> str:
    return f"{path}." if path else ""


def _in_natural_order(name: str) -> list[int | str]:
    return [int(part) if i % 2 else part for i, part in enumerate(_NUMBERS.split(name))]
