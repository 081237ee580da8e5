"""Writes a PEFT folder. diffusers has the same keys under other prefixes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import filterfalse

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.builder import AS_PLAIN_LORA, Sheet, own_scale
from lorafold.adapters.files import PEFT_CONFIG
from lorafold.adapters.stacked import Stacked
from lorafold.adapters.weight_updates import Change
from lorafold.architectures.core.components import ENCODERS, FIRST_ENCODER
from lorafold.architectures.generic import EXPERT_STACKS
from lorafold.dialects.peft import memory_names, reading
from lorafold.dialects.peft.resizing import scale_fields
from lorafold.dialects.peft.targets import saved_modules, target_fields
from lorafold.models.loading.model_types import loads_as_stored
from lorafold.models.loading.parameters import Kind
from lorafold.models.loading.skeleton import NoSkeletonError, Skeleton
from lorafold.models.model import BUFFERS
from lorafold.storage.files import MemoryFile, json_bytes
from lorafold.wording import some

_ELSEWHERE = "use --to comfy, or leave it out with --skip"
_INNER = ".base_layer"
_VERSION = "0.22.0"  # whose order of a stack's axes is written; readers go by this field


def write_peft(changes: Sequence[Change], sheet: Sheet) -> Adapter:
    """Writes an adapter's changes under the names that transformers has in memory.

    Where the base does not show those names, the changes keep theirs, with a warning if in doubt.
    """
    base, names = sheet.base, [change.name for change in changes]
    modules = [term.module for change in changes if not change.replaces for term in change.terms]
    trained = [m.parameter for m in modules if m and memory_names.is_named_in_memory(m)]
    is_trusted = bool(trained) and {c.name for c in changes if _is_layer(c)} <= set(trained)
    if base and base.model_type and not loads_as_stored(base):
        try:
            skeleton = memory_names.skeleton_for(base, sheet.training, trained)
        except NoSkeletonError as error:
            sheet.warnings += memory_names.unchecked_warnings(names, str(error), is_trusted)
        else:
            renaming = memory_names.Renaming(base, skeleton, sheet.reduces)
            changes = renaming.renamed(changes)
            _declare_renamed_modules(sheet, renaming)
            return write_named(changes, sheet, skeleton)
    elif not (base and base.model_type) and not is_for_diffusers(changes, sheet):
        reason = f"{base.label} has no config.json" if base else "no --base was given"
        is_trusted = is_trusted or memory_names.is_llama_style(names)
        sheet.warnings += memory_names.unchecked_warnings(names, reason, is_trusted)
    return write_named(list(map(_as_trained, changes)), sheet, None)


def is_for_diffusers(changes: Sequence[Change], sheet: Sheet) -> bool:
    """Tells whether the changes are those of a diffusion model, whose names have other tables."""
    base = sheet.base
    if sheet.naming or (base and (base.is_pipeline or "_class_name" in base.config)):
        return True
    return any(change.address.component in ENCODERS for change in changes)


def write_named(changes: Sequence[Change], sheet: Sheet, skeleton: Skeleton | None) -> Adapter:
    """Writes changes that have their final names, and warns of any that PEFT will not apply."""
    components = list(dict.fromkeys(change.address.component for change in changes))
    if len(components) > 1:
        raise sheet.refusal(
            f"several models ({some(components)})",
            f"use --to diffusers, or take one at a time, as with --only {components[-1]}",
        )
    if components == [FIRST_ENCODER] and sheet.naming and sheet.naming.title != "SD3":
        changes = [_as_clip_text_model(change) for change in changes]
    carried = [change for change in changes if change.replaces]
    bare = [change for change in changes if _is_target_parameter(change)]
    layers = [c for c in changes if not c.replaces and not _is_target_parameter(c)]
    scales = put_layers(layers, sheet, reading.PREFIX, own_scale)
    targets, keys = list(scales), list(sheet.tensors)
    use_dora = any(key.endswith(".lora_magnitude_vector") for key in keys)
    lora_bias = any(key.endswith(".lora_B.bias") for key in keys)
    if bare and (use_dora or lora_bias):
        what = f"factors for {some([c.name for c in bare])} beside DoRA or trained biases"
        raise sheet.refusal(what, "merge it instead, or leave those out with --skip")
    wrappers = Counter(targets)
    scales |= _put_parameters(bare, sheet, wrappers)
    if not scales and is_for_diffusers(changes, sheet):
        raise sheet.refusal("an adapter with no low-rank module", "use --to comfy")
    for change in carried:
        sheet.whole(change, reading.PREFIX + _inside(change.name, wrappers))

    stored = filterfalse(BUFFERS.search, sheet.base.weights if sheet.base else ())
    tensors = skeleton.parameters if skeleton else stored
    whole = [change.name for change in carried]
    saved = saved_modules(sheet.training.saved_modules, whole, wrappers, tensors)
    fields = {
        "peft_type": "LORA",
        "task_type": sheet.training.task,
        "base_model_name_or_path": sheet.training.base,
        "revision": sheet.training.revision,
        **(scale_fields(scales) if scales else {}),
        **target_fields(targets, bool(bare), skeleton.modules if skeleton else None),
        "modules_to_save": saved or None,
        "fan_in_fan_out": not bare and any(change.is_conv1d for change in layers),
        "use_dora": use_dora,
        "lora_bias": lora_bias,
    }
    if bare:
        fields |= {"target_parameters": [change.name for change in bare], "peft_version": _VERSION}
    if model_class := sheet.training.model_class:
        fields["auto_mapping"] = {"base_model_class": model_class, "parent_library": "transformers"}
    if skeleton:
        sheet.warnings += _unapplied(changes, list(wrappers), sheet, skeleton)
    config = MemoryFile(PEFT_CONFIG, json_bytes(fields))
    return sheet.read_as(reading.read, "adapter_model.safetensors", config)


def _declare_renamed_modules(sheet: Sheet, renaming: memory_names.Renaming) -> None:
    """A module that was saved whole stays so under its new name."""
    declared = sheet.training.saved_modules
    renamed = [
        name.rpartition(".")[0]
        for name, olds in renaming.sources.items()
        if name not in olds and any(f".{m}." in f".{old}" for m in declared for old in olds)
    ]
    sheet.training = replace(sheet.training, saved_modules=(*declared, *renamed))


def _as_trained(change: Change) -> Change:
    """With no skeleton, the keys of a PEFT adapter are what shows the type of each layer."""
    for module in filter(None, (term.module for term in change.terms)):
        key = module.tensors["up"].name if "up" in module.tensors else ""
        if key.startswith(reading.PREFIX) and module.name == change.name:
            return replace(change, parameter=change.name)  # it was among the `target_parameters`
        if key.startswith(reading.PREFIX) and ".lora_embedding_" not in key:
            return replace(change, is_table=False)
    return change


def _is_layer(change: Change) -> bool:
    return not change.replaces and not change.address.is_bias


def _is_target_parameter(change: Change) -> bool:
    if change.replaces or not change.parameter:
        return False
    is_stack = isinstance(change.terms[0].update, Stacked)
    return is_stack or change.parameter.endswith(".weight")


def _put_parameters(
    changes: Sequence[Change], sheet: Sheet, wrappers: Counter[str]
) -> dict[str, tuple[int, float]]:
    """PEFT wraps a module once for each of its parameters, the first that it defines innermost."""
    order = {name: place for place, name in enumerate(EXPERT_STACKS)}
    scales = {}
    for change in sorted(changes, key=lambda c: -order.get(c.name.rpartition(".")[2], 0)):
        module, scale = change.name.rpartition(".")[0], own_scale(change)
        sheet.refuse_dora(change)
        stem = f"{reading.PREFIX}{module}{_INNER * wrappers[module]}.lora_"
        rank = sheet.pair(change, f"{stem}A.weight", f"{stem}B.weight", scale)
        update = change.terms[0].update
        experts = len(update.experts) if isinstance(update, Stacked) else 1
        scales[change.name] = rank // experts, scale
        wrappers[module] += 1
    return scales


def _inside(name: str, wrappers: Counter[str]) -> str:
    """Returns a tensor's name once PEFT has wrapped the modules above it."""
    path = key = ""
    for segment in name.split("."):
        path += f".{segment}"
        key += f".{segment}{_INNER * wrappers[path[1:]]}"
    return key[1:]


def _unapplied(
    changes: Sequence[Change], wrapped: list[str], sheet: Sheet, skeleton: Skeleton
) -> Iterator[str]:
    known, stored = skeleton.parameters, sheet.base.weights if sheet.base else {}
    # A whole tensor that the base lacks too is a new head, for another of the model's classes.
    absent = [
        change.name
        for change in changes
        if change.name not in known and (not change.replaces or change.name in stored)
    ]
    if absent:
        yield (
            f"{skeleton.architecture} has no parameter {some(absent)} in memory, so PEFT skips "
            f"that part of this adapter; {memory_names.MERGE_APPLIES_IT}"
        )
    layers = [change.name for change in changes if _is_layer(change)]
    if odd := [name for name in layers if name in known and known[name].kind is Kind.OTHER]:
        yield (
            f"PEFT cannot attach factors to {some(odd)}, and will not load this adapter; "
            f"{memory_names.MERGE_APPLIES_IT}"
        )
    modules = set(skeleton.modules)
    if misread := skeleton.misread_by_peft([name for name in wrapped if name in modules]):
        yield (
            f"PEFT renames the factors of {some(misread)} as it loads an adapter for "
            f"{skeleton.architecture}, and then skips them; {memory_names.MERGE_APPLIES_IT}"
        )


def _as_clip_text_model(change: Change) -> Change:
    """In transformers 5 that class has no `text_model` level, unlike the one with a projection."""
    module = change.address.module.removeprefix("text_model.")
    return replace(change, address=change.address._replace(module=module))


def put_layers(
    changes: Sequence[Change], sheet: Sheet, prefix: str, scale_of: Callable[[Change], float]
) -> dict[str, tuple[int, float]]:
    """Of one model, for all of whose modules a config says DoRA and biases, or for none."""
    layers = [change for change in changes if not change.address.is_bias]
    if odd := [change.name for change in layers if change.parameter or len(change.shape) < 2]:
        raise sheet.refusal(f"changes of tensors that are no layers ({some(odd)})", _ELSEWHERE)
    biases = {change.address.module: change for change in changes if change.address.is_bias}
    scales, rescaled = {}, []
    for change in layers:
        name, scale = change.address.module, scale_of(change)
        stem = f"{prefix}{name}.lora_"
        keys = ("embedding_A", "embedding_B") if change.is_table else ("A.weight", "B.weight")
        rank = sheet.pair(change, stem + keys[0], stem + keys[1], scale, change.is_table)
        scales[name] = rank, scale
        if (magnitudes := sheet.magnitudes(change)) is not None:
            kernel = [1] * (len(change.shape) - 2)
            # diffusers loads text encoders through transformers, which wants the parameter's name.
            ending = ".weight" * prefix.startswith("text_encoder")
            sheet.put(f"{stem}magnitude_vector{ending}", magnitudes.view(*kernel[:1], -1, *kernel))
            rescaled.append(name)
        if name in biases:
            sheet.whole(biases[name], f"{stem}B.bias", scale)
    if rescaled and len(rescaled) < len(scales):
        what = f"DoRA on only some modules ({some(rescaled)})"
        raise sheet.refusal(what, f"with --base, {AS_PLAIN_LORA}")
    if biases and (rescaled or biases.keys() != scales.keys()):
        raise sheet.refusal(f"changes of the biases of {some(biases)} alone", _ELSEWHERE)
    return scales
