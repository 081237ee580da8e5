"""Writes a PEFT folder. diffusers has the same keys under other prefixes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import filterfalse

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.builder import AS_PLAIN_LORA, AdapterBuilder, own_scale
from lorafold.adapters.files import PEFT_CONFIG, PEFT_PREFIX
from lorafold.adapters.output_dialects import OutputDialect
from lorafold.adapters.stacked import StackedExperts
from lorafold.adapters.weight_updates import WeightUpdate
from lorafold.architectures.core.components import ENCODERS, FIRST_ENCODER
from lorafold.architectures.generic import EXPERT_STACKS
from lorafold.dialects.peft import memory_names, reading
from lorafold.dialects.peft.biases import with_whole_biases
from lorafold.dialects.peft.resizing import scale_fields
from lorafold.dialects.peft.stacks import restacked
from lorafold.dialects.peft.targets import saved_modules, target_fields
from lorafold.models.loading.model_types import loads_as_stored
from lorafold.models.loading.parameters import ParameterKind
from lorafold.models.loading.skeleton import NoSkeletonError, Skeleton
from lorafold.models.model import BUFFERS
from lorafold.storage.files import MemoryFile, json_bytes
from lorafold.wording import some

_ELSEWHERE = "use --to comfy, or leave it out with --skip"
_INNER = ".base_layer"
_VERSION = "0.22.0"  # whose order of a stack's axes is written; readers go by this field


def write_peft(changes: Sequence[WeightUpdate], builder: AdapterBuilder) -> Adapter:
    """Writes an adapter's changes under the names that transformers has in memory.

    Where the base does not show those names, the changes keep theirs, with a warning if in doubt.
    """
    changes = restacked(with_whole_biases(changes, builder), builder)
    base, names = builder.base, [change.name for change in changes]
    modules = [term.module for change in changes if not change.replaces for term in change.terms]
    trained = [m.parameter for m in modules if m and memory_names.is_named_in_memory(m)]
    is_trusted = bool(trained) and {c.name for c in changes if _is_layer(c)} <= set(trained)
    if base and base.model_type and not loads_as_stored(base):
        try:
            skeleton = memory_names.skeleton_for(base, builder.training, trained)
        except NoSkeletonError as error:
            builder.warnings += memory_names.unchecked_warnings(names, str(error), is_trusted)
        else:
            renaming = memory_names.MemoryRenamer(base, skeleton, builder.reduces)
            changes = renaming.renamed(changes)
            _declare_renamed_modules(builder, renaming)
            return write_named(changes, builder, skeleton)
    elif not (base and base.model_type) and not is_for_diffusers(changes, builder):
        reason = f"{base.label} has no config.json" if base else "no --base was given"
        is_trusted = is_trusted or memory_names.is_llama_style(names)
        builder.warnings += memory_names.unchecked_warnings(names, reason, is_trusted)
    return write_named(list(map(_as_trained, changes)), builder, None)


def is_for_diffusers(changes: Sequence[WeightUpdate], builder: AdapterBuilder) -> bool:
    """Tells whether the changes are those of a diffusion model, whose names have other tables."""
    base = builder.base
    if builder.name_table or (base and (base.is_pipeline or "_class_name" in base.config)):
        return True
    return any(change.module_path.component in ENCODERS for change in changes)


def write_named(
    changes: Sequence[WeightUpdate], builder: AdapterBuilder, skeleton: Skeleton | None
) -> Adapter:
    """Writes changes that have their final names, and warns of any that PEFT will not apply."""
    components = list(dict.fromkeys(change.module_path.component for change in changes))
    if len(components) > 1:
        raise builder.refusal(
            f"several models ({some(components)})",
            f"use --to diffusers, or take one at a time, as with --only {components[-1]}",
        )
    if (
        components == [FIRST_ENCODER]
        and builder.name_table
        and not builder.name_table.first_clip_has_projection
    ):
        changes = [_as_clip_text_model(change) for change in changes]
    carried = [change for change in changes if change.replaces]
    bare = [change for change in changes if _is_target_parameter(change)]
    layers = [c for c in changes if not c.replaces and not _is_target_parameter(c)]
    scales = put_layers(layers, builder, PEFT_PREFIX, own_scale)
    targets, keys = list(scales), list(builder.tensors)
    use_dora = any(key.endswith(".lora_magnitude_vector") for key in keys)
    lora_bias = any(key.endswith(".lora_B.bias") for key in keys)
    if bare and (use_dora or lora_bias):
        what = f"factors for {some([c.name for c in bare])} beside DoRA or trained biases"
        raise builder.refusal(what, "merge it instead, or leave those out with --skip")
    wrappers = Counter(targets)
    scales |= _put_parameters(bare, builder, wrappers)
    if not scales and is_for_diffusers(changes, builder):
        raise builder.refusal("an adapter with no low-rank module", "use --to comfy")
    for change in carried:
        builder.whole(change, PEFT_PREFIX + _inside(change.name, wrappers))

    stored = filterfalse(BUFFERS.search, builder.base.weights if builder.base else ())
    tensors = skeleton.parameters if skeleton else stored
    whole = [change.name for change in carried]
    saved = saved_modules(builder.training.saved_modules, whole, wrappers, tensors)
    fields = {
        "peft_type": "LORA",
        "task_type": builder.training.task,
        "base_model_name_or_path": builder.training.base,
        "revision": builder.training.revision,
        **(scale_fields(scales) if scales else {}),
        **target_fields(targets, bool(bare), skeleton.modules if skeleton else None),
        "modules_to_save": saved or None,
        "fan_in_fan_out": not bare and any(change.is_conv1d for change in layers),
        "use_dora": use_dora,
        "lora_bias": lora_bias,
    }
    if bare:
        fields |= {"target_parameters": [change.name for change in bare], "peft_version": _VERSION}
    if model_class := builder.training.model_class:
        fields["auto_mapping"] = {"base_model_class": model_class, "parent_library": "transformers"}
    if skeleton:
        builder.warnings += _unapplied(changes, list(wrappers), builder, skeleton)
    config = MemoryFile(PEFT_CONFIG, json_bytes(fields))
    return builder.read_as(reading.read, "adapter_model.safetensors", config)


def _declare_renamed_modules(builder: AdapterBuilder, renaming: memory_names.MemoryRenamer) -> None:
    """Lists each module that was saved whole under its new name too."""
    declared = builder.training.saved_modules
    renamed = [
        name.rpartition(".")[0]
        for name, olds in renaming.sources.items()
        if name not in olds and any(f".{m}." in f".{old}" for m in declared for old in olds)
    ]
    builder.training = replace(builder.training, saved_modules=(*declared, *renamed))


def _as_trained(change: WeightUpdate) -> WeightUpdate:
    """Takes a layer's type from the keys of the PEFT input, where transformers cannot tell."""
    for module in filter(None, (term.module for term in change.terms)):
        key = module.tensors["up"].name if "up" in module.tensors else ""
        if key.startswith(PEFT_PREFIX) and module.name == change.name:
            return replace(change, parameter=change.name)  # it was among the `target_parameters`
        if key.startswith(PEFT_PREFIX) and ".lora_embedding_" not in key:
            return replace(change, is_embedding=False)
    return change


def _is_layer(change: WeightUpdate) -> bool:
    return not change.replaces and not change.module_path.is_bias


def _is_target_parameter(change: WeightUpdate) -> bool:
    if change.replaces or not change.parameter:
        return False
    is_stack = isinstance(change.terms[0].update, StackedExperts)
    return is_stack or change.parameter.endswith(".weight")


def _put_parameters(
    changes: Sequence[WeightUpdate], builder: AdapterBuilder, wrappers: Counter[str]
) -> dict[str, tuple[int, float]]:
    """Adds the factors for `target_parameters`, and returns their ranks and scales.

    PEFT wraps a module once for each of its parameters, with the first that it defines innermost.
    """
    order = {name: place for place, name in enumerate(EXPERT_STACKS)}
    scales = {}
    for change in sorted(changes, key=lambda c: -order.get(c.name.rpartition(".")[2], 0)):
        module, scale = change.name.rpartition(".")[0], own_scale(change)
        builder.refuse_dora(change)
        stem = f"{PEFT_PREFIX}{module}{_INNER * wrappers[module]}.lora_"
        rank = builder.pair(change, f"{stem}A.weight", f"{stem}B.weight", scale)
        update = change.terms[0].update
        experts = len(update.experts) if isinstance(update, StackedExperts) else 1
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
    changes: Sequence[WeightUpdate], wrapped: list[str], builder: AdapterBuilder, skeleton: Skeleton
) -> Iterator[str]:
    known, stored = skeleton.parameters, builder.base.weights if builder.base else {}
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
    if odd := [
        name for name in layers if name in known and known[name].kind is ParameterKind.OTHER
    ]:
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


def _as_clip_text_model(change: WeightUpdate) -> WeightUpdate:
    """Drops the `text_model` level, which transformers 5's `CLIPTextModel` lacks."""
    module = change.module_path.module.removeprefix("text_model.")
    return replace(change, module_path=change.module_path._replace(module=module))


def put_layers(
    changes: Sequence[WeightUpdate],
    builder: AdapterBuilder,
    prefix: str,
    scale_of: Callable[[WeightUpdate], float],
) -> dict[str, tuple[int, float]]:
    """Adds the factors of one model's layers, and returns the (rank, scale) of each by name.

    A config turns DoRA and trained biases on for all modules or for none, so a mixture is refused.
    """
    layers = [change for change in changes if not change.module_path.is_bias]
    if odd := [change.name for change in layers if change.parameter or len(change.shape) < 2]:
        raise builder.refusal(f"changes of tensors that are no layers ({some(odd)})", _ELSEWHERE)
    biases = {change.module_path.module: change for change in changes if change.module_path.is_bias}
    scales, rescaled = {}, []
    for change in layers:
        name, scale = change.module_path.module, scale_of(change)
        stem = f"{prefix}{name}.lora_"
        keys = ("embedding_A", "embedding_B") if change.is_embedding else ("A.weight", "B.weight")
        rank = builder.pair(change, stem + keys[0], stem + keys[1], scale, change.is_embedding)
        scales[name] = rank, scale
        if (magnitudes := builder.magnitudes(change)) is not None:
            kernel = [1] * (len(change.shape) - 2)
            # diffusers loads text encoders through transformers, which wants the parameter's name.
            ending = ".weight" * prefix.startswith("text_encoder")
            builder.put(
                f"{stem}magnitude_vector{ending}", magnitudes.view(*kernel[:1], -1, *kernel)
            )
            rescaled.append(name)
        if name in biases:
            builder.whole(biases[name], f"{stem}B.bias", scale)
    if rescaled and len(rescaled) < len(scales):
        what = f"DoRA on only some modules ({some(rescaled)})"
        raise builder.refusal(what, f"with --base, {AS_PLAIN_LORA}")
    if biases and (rescaled or biases.keys() != scales.keys()):
        raise builder.refusal(f"changes of the biases of {some(biases)} alone", _ELSEWHERE)
    return scales


PEFT = OutputDialect(name="peft", write=write_peft, replaces=True)
