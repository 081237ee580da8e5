"""Keeps an adapter's keys and its PEFT configs true when it has lost or gained modules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from lorafold.adapters.adapter import Adapter, Module, Ranks, Replacement, ScaleSettings
from lorafold.adapters.editing import is_in_own_file, with_tensors
from lorafold.adapters.metadata import DIFFUSERS_CONFIGS
from lorafold.dialects.peft.targets import target_fields
from lorafold.dialects.single_file import header
from lorafold.dialects.single_file.keys import split_prefix
from lorafold.matching.replacements import may_resize
from lorafold.models.heads import LABEL_LAYER
from lorafold.storage.tensors import LazyTensor

_INNER = ".base_layer"
_NARROWING_FIELDS = ("layers_to_transform", "layers_pattern", "exclude_modules")
_LISTS_ITS_LAYERS = ("torchtune", "litgpt", "mmpretrain")


def must_stay(adapter: Adapter, leaving: list[Module]) -> list[Module]:
    """Returns the `leaving` modules without whose keys the trainer would not load the rest.

    Some trainers' settings name every adapted layer. PEFT tells the parameters of one module apart
    only by how deeply their keys are nested.
    """
    if adapter.dialect in _LISTS_ITS_LAYERS:
        return leaving
    owners = {_owner(m) for m in adapter.modules if m not in leaving and _is_parameter(m)}
    return [module for module in leaving if _is_parameter(module) and _owner(module) in owners]


def trimmed(before: Adapter, after: Adapter) -> Adapter:
    """Returns `after`, an edited `before`, with keys and configs that describe what it holds."""
    return replace(
        _with_keys_of_wrappers(before, after),
        plan_resized=partial(_plan_trimmed, before, after),
    )


def _owner(module: Module) -> str:
    return module.name.rpartition(".")[0]


def _is_parameter(module: Module) -> bool:
    """Says whether PEFT reaches a module through `target_parameters`."""
    return module.has_factors and module.name == module.parameter


def _layers(adapter: Adapter) -> list[str]:
    layers = (m.name for m in adapter.modules if m.has_factors and not _is_parameter(m))
    return list(dict.fromkeys(layers))


def _with_keys_of_wrappers(before: Adapter, after: Adapter) -> Adapter:
    """Renames the whole tensors of layers that PEFT now wraps, or no longer wraps."""
    wrapped = set(_layers(after))
    changed = wrapped ^ set(_layers(before)) if after.dialect == "peft" else set()
    tensors: dict[str, LazyTensor | None] = {}
    replacements = []
    for own in after.replacements:
        layer = own.parameter.rpartition(".")[0]
        if layer in changed and own.rows is None and is_in_own_file(own, after):
            stem, _, ending = own.tensor.name.rpartition(".")
            key = f"{stem.removesuffix(_INNER)}{_INNER * (layer in wrapped)}.{ending}"
            tensors |= {own.tensor.name: None, key: replace(own.tensor, name=key)}
            own = replace(own, tensor=replace(own.tensor, name=key))
        replacements.append(own)
    return replace(with_tensors(after, tensors), replacements=tuple(replacements))


def _plan_trimmed(
    before: Adapter, after: Adapter, adapter: Adapter, ranks: Ranks, uniform: bool
) -> ScaleSettings:
    settings = after.plan_resized(adapter, ranks, uniform)
    if settings.metadata.get(DIFFUSERS_CONFIGS):
        return replace(settings, metadata=_trimmed_header(settings.metadata, after))
    if settings.config and "target_modules" in settings.config and after.dialect != "torchtune":
        changes = dict(_changed_fields(settings.config, before, after))
        return replace(settings, config=settings.config | changes)
    return settings


def _trimmed_header(metadata: dict[str, str], adapter: Adapter) -> dict[str, str]:
    """Lists the remaining layers in each component's config, and drops a config that has none."""
    configs, fields = header.read_configs(metadata, adapter.label), {}
    paths = [split_prefix(name)[1:] for name in _layers(adapter)]
    for prefix, config in configs.items():
        if own := [path for owner, path in paths if prefix in ("", owner)]:
            names = [name.removeprefix("text_model.") for name in own]
            fields[prefix] = {**config.fields, **_selecting(config.fields, names, False)}
    others = {key: value for key, value in metadata.items() if key != DIFFUSERS_CONFIGS}
    return others | header.entry(fields)


def _selecting(
    fields: Mapping[str, Any], layers: list[str], has_parameters: bool
) -> dict[str, Any]:
    cleared = {key: None for key in _NARROWING_FIELDS if fields.get(key) is not None}
    return cleared | target_fields(layers, has_parameters, None)


def _changed_fields(
    fields: Mapping[str, Any], before: Adapter, after: Adapter
) -> Iterator[tuple[str, Any]]:
    """Yields the fields of a PEFT config that name what is gone, or lack what is new."""
    kept = {own.parameter for own in after.replacements}
    gone = [own.parameter for own in before.replacements if own.parameter not in kept]
    changed = {m.parameter for m in before.modules} ^ {m.parameter for m in after.modules}
    unties = fields.get("ensure_weight_tying") and any(map(may_resize, [*gone, *changed]))
    if unties:  # the file has the tensors of each name, and PEFT would copy one over the other
        yield "ensure_weight_tying", False
    if changed or unties:
        parameters = [m.name for m in after.modules if _is_parameter(m)]
        layers = [split_prefix(n)[2] if after.dialect_of_name else n for n in _layers(after)]
        yield from _selecting(fields, layers, bool(parameters)).items()
        if fields.get("target_parameters"):
            yield "target_parameters", parameters or None
    if fields.get("lora_bias") and not any("bias" in m.tensors for m in after.modules):
        yield "lora_bias", False
    if isinstance(saved := fields.get("modules_to_save"), list):
        whole = [name for name in saved if not any(f"{name}." in lost for lost in gone)]
        yield "modules_to_save", whole or None
    if any(map(LABEL_LAYER.fullmatch, gone)):  # for such a task PEFT would insist on the head
        yield "task_type", None
    if tokens := fields.get("trainable_token_indices"):
        yield "trainable_token_indices", _remaining_tokens(tokens, after.replacements)


def _remaining_tokens(tokens: object, replacements: tuple[Replacement, ...]) -> object:
    layers = [r.parameter.removesuffix(".weight") for r in replacements if r.rows is not None]
    if isinstance(tokens, dict):
        tokens = {n: rows for n, rows in tokens.items() if any(own.endswith(n) for own in layers)}
    return tokens if layers and tokens else None
