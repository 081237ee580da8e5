"""Reads PEFT's keys: `base_model.model.`, the module's path, and an ending for the role."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from lorafold.adapters.adapter import Adapter, Module, Orientation, Replacement, Scale
from lorafold.adapters.expert_axis import ExpertFactors
from lorafold.adapters.files import PEFT_CONFIG as CONFIG
from lorafold.adapters.files import PEFT_PREFIX, AdapterFiles
from lorafold.adapters.metadata import DIFFUSERS_CONFIGS
from lorafold.adapters.packings import ExpertPacking, Packing
from lorafold.architectures.core.layer_kinds import is_token_embedding
from lorafold.dialects.open_alpha import keep_alpha
from lorafold.dialects.peft import keys, trainers
from lorafold.dialects.peft.config import PeftConfig, without_wrappers
from lorafold.dialects.peft.parameters import target_of
from lorafold.dialects.peft.resizing import plan_resized
from lorafold.errors import InputError, UnsupportedError
from lorafold.methods.dense import DenseUpdate
from lorafold.methods.dora import Dora, refuse_on_weight_function
from lorafold.methods.keys import KeyGroups, group_by_module, require_roles, shape_error
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.pissa import BaseInit
from lorafold.methods.registry import method_with_peft_ending
from lorafold.methods.transforms import ADDITION
from lorafold.models.heads import LABEL_LAYER
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.tensors import LazyTensor
from lorafold.wording import some

NAME = "peft"
_SHARED_ROLES = {"bias": r"\.lora_B\.bias", "magnitude": r"\.lora_magnitude_vector(?:\.weight)?"}
_TOKENS = re.compile(r"\.token_adapter\.trainable_tokens_delta$")
_WRAPPERS = re.compile(r"\.(?:token_adapter|base_layer)(?=\.|$)")
_HEADS = ("lm_head.weight", "embed_out.weight", "proj_out.weight", "decoder.weight")
_BORROWED = re.compile(r"(\.lora[._]|_lora\.|_layer\.)down\.weight$")
_OTHER_METHODS = re.compile(r"\.(?:lora|hada|lokr|oft|boft|vera|ia3|dora)_|\.lora\.")


def recognises(files: AdapterFiles) -> bool:
    """Says whether the files are PEFT's, and not those of a trainer that borrows its prefix.

    Such trainers keep their scale in the weights file.
    """
    if DIFFUSERS_CONFIGS in files.checkpoint.metadata:
        return False
    # A model's own parameter may be called alpha too, but it has no factors beside it.
    scaled = {key.removesuffix(".alpha") for key in files.tensors if key.endswith(".alpha")}
    adapted = (re.split(r"\.(?:lora|hada|lokr)_", key)[0] for key in files.tensors)
    downs = (key for key in files.tensors if key.endswith("down.weight"))
    if (scaled and not scaled.isdisjoint(adapted)) or any(map(_BORROWED.search, downs)):
        return False
    if any(map(keys.has_prefix, files.tensors)) or keys.is_whole_model(files.tensors):
        return True
    return files.checkpoint.is_folder and files.checkpoint.config_beside(CONFIG) is not None


def read(files: AdapterFiles) -> Adapter:
    """Reads a PEFT adapter or a PEFT model's state dict, with the scales from its config."""
    file = files.peft_config
    fields = without_wrappers(file.read_json()) if file else {}
    config = PeftConfig(fields, file.label if file else files.label, CONFIG)
    raw = keys.with_shared_tensors(files.checkpoint)
    checkpoint = keys.as_saved(raw)
    endings = config.method.qualified(config.method.peft_endings) | _SHARED_ROLES
    groups = group_by_module(_by_name(checkpoint), endings)
    if not file:
        _require_config_of_other_method(groups.others, files.label)
    _refuse_other_listed_method(groups)
    if strange := [key for key in groups.others if _OTHER_METHODS.search(key)]:
        raise UnsupportedError(
            config.unsupported_reason
            or f"{files.label} has tensors of an unknown kind: {some(strange)}; merge it in PEFT, "
            "with merge_and_unload()"
        )
    modules = [
        module
        for stem, tensors in groups.modules.items()
        if not trainers.is_placeholder(stem, tensors)
        for module in _modules(stem, tensors, groups.modules, config)
    ]
    # A weight that is saved whole has had its initial factors taken out already.
    saved = {_WRAPPERS.sub("", key) for key in groups.others}
    modules = [_without_base_init(m) if m.parameter in saved else m for m in modules]
    if not file:
        doubt = (
            f"{files.label} comes without its {CONFIG}, which holds alpha (if you have that file, "
            "pass it as --config)"
        )
        modules = [replace(m, scale=Scale(doubt, None, m.scale.divisor)) for m in modules]
    incidental = _incidental(groups.others, modules, config, keys.trained_copies(raw.tensors))
    originals = keys.originals(raw.tensors)
    replacements = [
        replace(
            _replacement(key, tensor, config),
            is_incidental=key in incidental,
            original=originals.get(key),
        )
        for key, tensor in groups.others.items()
    ]
    beside = {n: t for own in files.base_weights for n, t in _by_name(keys.as_saved(own)).items()}
    replacements += [
        _replacement(key, tensor, config)
        for key, tensor in beside.items()
        if key not in groups.others  # the trainers load the adapter's own file last
    ]
    adapter = Adapter(
        dialect=NAME,
        checkpoint=checkpoint,
        modules=tuple(modules),
        plan_resized=partial(plan_resized, config) if file else keep_alpha,
        replacements=tuple(replacements),
        training=config.training,
        warnings=tuple(_warnings(modules, config)),
        unsupported_reason=config.unsupported_reason,
        base_weights=files.base_weights,
    )
    return trainers.translated(adapter)


def _by_name(checkpoint: Checkpoint) -> dict[str, LazyTensor]:
    return {key.removeprefix(PEFT_PREFIX): tensor for key, tensor in checkpoint.tensors.items()}


def _incidental(
    others: Collection[str], modules: Sequence[Module], config: PeftConfig, copied: Collection[str]
) -> set[str]:
    """Returns the keys that only a whole model's state dict has, as `save_pretrained` omits them.

    The sign of such a state dict is the frozen weight beside the factors of an ordinary layer.
    """
    whole = [*config.names("modules_to_save"), *(key.removeprefix(PEFT_PREFIX) for key in copied)]

    def is_trained_whole(key: str) -> bool:
        is_head = LABEL_LAYER.fullmatch(_WRAPPERS.sub("", key))  # PEFT saves a task's head unasked
        return bool(is_head) or any(f"{module}." in key for module in whole)

    frozen = {
        _WRAPPERS.sub("", k) for k in others if ".base_layer." in k and not is_trained_whole(k)
    }
    if not any(m.parameter in frozen and not _may_be_resized(m.parameter) for m in modules):
        return set()
    adapted, bias = {module.parameter for module in modules}, config.fields.get("bias")

    def is_saved(key: str) -> bool:
        name = _WRAPPERS.sub("", key)
        if is_trained_whole(key):
            return True
        if name in adapted:  # PiSSA and its kin have changed that weight
            return _may_be_resized(name) or config.base_init is not None
        is_layers_bias = name.removesuffix("bias") + "weight" in adapted
        if name.endswith("bias") and (bias == "all" or (bias == "lora_only" and is_layers_bias)):
            return True
        return bool(_TOKENS.search(key))

    return {key for key in others if not is_saved(key)}


def _may_be_resized(parameter: str) -> bool:
    """Says whether PEFT saves an adapted weight whole, since its vocabulary may have grown."""
    return is_token_embedding(parameter) or parameter.endswith(_HEADS)


def _modules(
    stem: str, tensors: dict[str, LazyTensor], stems: Mapping[str, object], config: PeftConfig
) -> Iterator[Module]:
    """Yields the module for one layer's weight, and another for its trained bias if it has one."""
    if trainers.has_expert_axis(stem, tensors):
        yield _with_expert_axis(stem, tensors, config)
        return
    update, transform = config.method.update_and_transform(tensors, config.settings_of(stem))
    target = target_of(stem, update, stems, config)
    is_embedding = any(".lora_embedding_" in tensor.name for tensor in tensors.values())
    scale = config.scale_of(target.name, (update.rank or 0) // (target.experts or 1))
    if scale.alpha is not None and target.boost != 1:
        scale = replace(scale, alpha=scale.alpha * target.boost)
    if config.base_init and not is_embedding:
        transform = config.base_init
    if config.get("use_dora", bool, False) or "magnitude" in tensors:
        (norms,) = require_roles(tensors, "magnitude")
        refuse_on_weight_function(norms, transform)
        if norms.count != update.shape[0]:
            raise shape_error(tensors.get("up") or next(iter(tensors.values())), norms)
        transform = Dora(LazyMatrix.of(norms, 1), axis=0, inner=transform)
    yield Module(
        target.name,
        target.parameter,
        update,
        scale,
        tensors={role: tensor for role, tensor in tensors.items() if role != "bias"},
        transform=transform,
        orientation=Orientation.TRANSPOSED if is_embedding else target.orientation,
        packing=ExpertPacking(target.experts) if target.experts else Packing(),
    )
    if bias := tensors.get("bias"):
        name, dense = f"{target.name}.bias", DenseUpdate(LazyMatrix.of(bias, 1))
        yield Module(
            name, name, dense, scale, tensors={"bias": bias}, orientation=Orientation.PLAIN
        )


def _with_expert_axis(stem: str, tensors: dict[str, LazyTensor], config: PeftConfig) -> Module:
    """Returns the module of a layer's experts, from factors that have an axis for them."""
    factors = require_roles(tensors, "up", "down")
    if len(tensors) > 2 or config.base_init or config.get("use_dora", bool, False):
        raise UnsupportedError(
            f"{factors[0].origin}: {stem} stacks the factors of experts, which is supported only "
            "for plain LoRA; merge it in PEFT, with merge_and_unload()"
        )
    update = ExpertFactors.of(*factors)
    return Module(
        stem,
        trainers.stack_name(stem),
        update,
        config.scale_of(stem, update.rank // update.packing.count),
        tensors=tensors,
        orientation=Orientation.PLAIN,
        packing=update.packing,
    )


def _require_config_of_other_method(other_keys: Collection[str], label: str) -> None:
    """Refuses tensors of a method other than LoRA, whose settings only a config has."""
    if method := next(filter(None, map(keys.method_shown_by, other_keys)), None):
        raise InputError(
            f"{label} holds tensors of {method.name}, but comes without its {CONFIG}, which has "
            "their settings; put that beside it, or pass it as --config"
        )


def _refuse_other_listed_method(groups: KeyGroups) -> None:
    """Names the method of a tensor that lies beside factors, but is not of the config's method."""
    for key, tensor in groups.others.items():
        stem = key.removesuffix(".weight").rpartition(".")[0]
        is_in_module = stem in groups.modules or not groups.modules
        if is_in_module and (other := method_with_peft_ending(key.removeprefix(stem))):
            raise InputError(
                f"{tensor.origin} holds {other.name} factors, but its config is not "
                f"{other.name}'s; use the config that was saved with these weights"
            )


def _without_base_init(module: Module) -> Module:
    if not isinstance(module.transform_without_dora, BaseInit):
        return module
    return replace(
        module, transform=replace(module.dora, inner=ADDITION) if module.dora else ADDITION
    )


def _replacement(key: str, tensor: LazyTensor, config: PeftConfig) -> Replacement:
    if not (found := _TOKENS.search(key)):
        is_copy = any(f"{module}." in key for module in config.names("modules_to_save"))
        in_place = bool(_WRAPPERS.search(key) or (config.fields and not is_copy))
        return Replacement(_WRAPPERS.sub("", key), tensor, in_place=in_place)
    name = key[: found.start()]
    rows = config.fields.get("trainable_token_indices")
    if isinstance(rows, dict):  # a head that is tied to the table has no entry of its own
        own = [entry for module, entry in rows.items() if name.endswith(module)]
        rows = next(iter(own or rows.values()), None)
    if (
        not isinstance(rows, list)
        or not all(type(row) is int and row >= 0 for row in rows)
        or tensor.shape[:1] != (len(rows),)
    ):
        raise InputError(
            f"{config.label}: trainable_token_indices does not list the rows of {key}; use the "
            "config that was saved with these weights"
        )
    return Replacement(f"{name}.weight", tensor, rows=tuple(rows), in_place=True)


def _warnings(modules: list[Module], config: PeftConfig) -> Iterator[str]:
    if config.unknown_fields and not config.unsupported_reason:
        yield f"{config.label}: ignored the unknown fields {some(config.unknown_fields)}"
    if config.fields.get("target_parameters") or config.training.keeps_ties:
        return
    names = [m.name for m in modules if "up" in m.tensors and not m.name.endswith(".out_proj")]
    if unlisted := [name for name in names if not config.selects(name)]:
        yield (
            f"{config.label}: target_modules omits {some(unlisted)}, whose factors are in the file "
            "and are used; PEFT would leave them out, as --skip does"
        )
