"""Turns the arguments of a public function into the recipe that its result carries."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

from lorafold.adapters.curves import Curve, parse_numbers
from lorafold.merging.formats.quantize import parse_quantize
from lorafold.operations.named_adapters import NamedAdapter, parse_adapter, parse_adapters
from lorafold.publishing.naming import recorded_input
from lorafold.publishing.provenance import OptionValue, Provenance, RecordedInput
from lorafold.quantisation.rounding import parse_dtype
from lorafold.storage.checkpoints import Checkpoint
from lorafold.wording import parse_size

# These say where a result goes, how the work runs, or what is measured. They leave its bytes alone.
UNRECORDED = frozenset(
    {"output", "force", "dry_run", "each", "evaluate", "progress"}
    | {"device", "workers", "resume", "ray", "stream"}
)
_OF_CALIBRATION = ("windows", "window_tokens", "tokenizer")  # --evaluate alone takes them too
_FILES = ("base", "tuned", "model", "like", "initial", "config", "calibrate", "tokenizer")


def provenance_of(function: Callable[..., object], *args: object, **options: object) -> Provenance:
    """Returns the recipe that a call of a public function records, without making the call."""
    return record_call(function, args, options, None)


def record_call(
    function: Callable[..., object],
    args: Iterable[object],
    options: Mapping[str, object],
    merged_base: Checkpoint | None,
) -> Provenance:
    """Returns the recipe of a call. Options that mean the same are recorded in one spelling.

    `merged_base` is the base that a merge has opened, which an adapter's config may have named.
    """
    signature = inspect.signature(function)
    given = dict(signature.bind(*args, **options).arguments)
    calibrates = bool(given.get("calibrate") or given.get("heal"))
    unrecorded = {*UNRECORDED, *(() if calibrates else _OF_CALIBRATION)}
    given = {n: value for n, value in given.items() if n not in unrecorded and value is not None}
    if merged_base and not parse_adapters(given.get("adapters", ())):
        given = _with_implied_base(given, merged_base)
    inputs: list[RecordedInput] = []
    recorded = {}
    for name in (name for name in signature.parameters if name in given):
        default = signature.parameters[name].default
        if name in ("adapter", "adapters", *_FILES):
            inputs += _inputs(name, given[name])
        elif (value := _value(name, given[name])) != () and (
            default in (None, inspect.Parameter.empty) or value != _value(name, default)
        ):
            recorded[name] = value
    return Provenance(command=function.__name__, inputs=tuple(inputs), options=recorded)


def _with_implied_base(given: dict[str, Any], base: Checkpoint) -> dict[str, Any]:
    """Returns the arguments of `merge ADAPTER` as those of `merge BASE ADAPTER`."""
    named = given["base"]
    is_same = isinstance(named, str | os.PathLike) and os.fspath(named) == base.label
    if is_same or not base.location:  # a model is only quantised, or holds its own adapter
        return given
    return given | {"base": base.location.label, "adapters": named}


def _inputs(name: str, value: Any) -> Iterator[RecordedInput]:
    if name in ("adapter", "adapters"):
        listed = [parse_adapter(value)] if name == "adapter" else parse_adapters(value)
        yield from map(_adapter, listed)
        return
    is_list = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    for source in value if is_list and name in ("calibrate", "config") else [value]:
        yield recorded_input(name, source)


def _adapter(named: NamedAdapter) -> RecordedInput:
    return replace(
        recorded_input("adapter", named.source),
        strength=_curve(named.strength_curve) if named.strength_curve else float(named.strength),
        alpha=_curve(named.alpha) if named.alpha else None,
    )


def _curve(curve: Curve) -> float | str:
    """Returns a constant curve as its number, and any other in its shortest spelling."""
    if not curve.varies:
        return curve.at(0)
    if [depth for depth, _ in curve.points] == [0, 1]:
        return "..".join(_number(value) for _, value in curve.points)
    return ",".join(f"{_number(depth)}:{_number(value)}" for depth, value in curve.points)


def _number(value: float) -> str:
    return str(value).removesuffix(".0")


def _value(name: str, value: Any) -> OptionValue:
    """Returns an option's value in JSON's types, the same for all its spellings."""
    match name:
        case "strength" | "alpha":
            return _curve(Curve.parse(value, f"--{name}"))
        case "block_weights" | "fused_parts":
            return ",".join(map(_number, parse_numbers(value, f"--{name.replace('_', '-')}")))
        case "max_size" | "max_shard_size":
            return parse_size(value)
        case "dtype" if dtype := parse_dtype(value):
            return dtype.name
        case "quantize":
            return str(parse_quantize(value, like=None, has_dtype=False))
        case "only" | "skip":
            return tuple(map(str, value)) if isinstance(value, list | tuple) else (str(value),)
    if isinstance(value, bool):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return value if isinstance(value, str) else type(value).__name__  # a repr may hold paths
