"""Reads a file's keys into modules, each with the scale that the file gives it."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from lorafold.adapters.adapter import NO_ALPHA, Adapter, Module, Orientation, Replacement, Scale
from lorafold.adapters.families import detect_layout
from lorafold.adapters.files import PEFT_CONFIG, AdapterFiles
from lorafold.adapters.metadata import network_arguments
from lorafold.dialects.peft.config import PeftConfig
from lorafold.dialects.single_file import header, resizing
from lorafold.dialects.single_file.keys import (
    BUNDLED,
    FOREIGN,
    dialect_of_name,
    endings,
    has_adapter_key,
    split_prefix,
)
from lorafold.errors import InputError, UnsupportedError
from lorafold.methods.dense import DenseUpdate
from lorafold.methods.dora import Dora, refuse_on_weight_function
from lorafold.methods.keys import KeyGroups, group_by_module, shape_error
from lorafold.methods.lora import Lora
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.method import MethodSettings
from lorafold.methods.registry import claim_companions, method_in_single_file
from lorafold.methods.transforms import ADDITION, Transform, WeightFunction
from lorafold.methods.updates import Update
from lorafold.storage.tensors import LazyTensor, scalars
from lorafold.wording import some

_LACKING = "the lack of an alpha"
_WITH_COMPONENTS = ("kohya", "onetrainer", "lycoris", "diffusers", "comfy")
_APART = ("bias", "diff", "diff_b", "diff_m", "set_weight")  # roles that need no factors


def recognises(files: AdapterFiles) -> bool:
    """Says whether the keys are those of an adapter in any of the single-file dialects."""
    names = files.tensors
    paired = (key.endswith((".up.weight", ".down.weight", ".alpha")) for key in names)
    return has_adapter_key(names) or (all(paired) and len(names) > 1)


def read(files: AdapterFiles) -> Adapter:
    """Reads the adapter, and names its dialect by the prefix that most of its modules have."""
    bundled = tuple(key for key in files.tensors if key.startswith(BUNDLED))
    groups = group_by_module(
        {k: t for k, t in files.tensors.items() if k not in bundled}, endings()
    )
    claim_companions(groups)
    _refuse_foreign(groups, files.label)
    _refuse_strays(groups)
    configs = header.read_configs(files.checkpoint.metadata, files.label)
    stored = {stem: own["alpha"] for stem, own in groups.modules.items() if "alpha" in own}
    alphas = dict(zip(stored, _numbers(list(stored.values())), strict=True))
    if not configs and not alphas and (file := files.peft_config):
        configs = {"": PeftConfig(file.read_json(), file.label, PEFT_CONFIG)}

    modules: list[Module] = []
    arguments = network_arguments(files.checkpoint.metadata)
    replacements = [Replacement(key, tensor) for key, tensor in groups.others.items()]
    for stem, tensors in groups.modules.items():
        modules += _modules(stem, tensors, alphas.get(stem), configs, arguments)
        if whole := tensors.get("set_weight"):
            replacements.append(Replacement(f"{stem}.weight", whole))
    dialects = Counter(split_prefix(stem)[0] for stem in groups.modules)
    dialect = max(dialects, key=dialects.__getitem__, default="plain")
    adapter = Adapter(
        dialect=dialect,
        checkpoint=files.checkpoint,
        modules=tuple(modules),
        plan_resized=partial(resizing.plan_resized, configs),
        replacements=tuple(replacements),
        warnings=(*_zero_alpha_warning(modules, files.label), *_cautions(modules, files.label)),
        unsupported_reason=next(
            filter(None, (config.unsupported_reason for config in configs.values())), None
        ),
        bundled=bundled,
        has_component_prefixes=dialect in _WITH_COMPONENTS,
        dialect_of_name=dialect_of_name,
    )
    return adapter if alphas or configs else _scaled(adapter)


def _scaled(adapter: Adapter) -> Adapter:
    """Scales a file that has no alpha tensors and no config, or warns where that is a guess."""
    alpha, label = header.read_alpha(adapter.checkpoint.metadata), adapter.label
    lacking = {m: m.scale.divisor for m in adapter.modules if m.scale.source == _LACKING}
    if alpha is None:
        doubt = (
            f"{label} has no alpha and no config, so its scale is taken to be 1; if it was trained "
            "with an alpha other than its rank, pass that as --alpha to merge or convert"
        )
        is_in_doubt = adapter.dialect == "plain" and any(
            module.rank or not isinstance(module.transform, WeightFunction)
            for module in adapter.modules
        )
        return _warned(adapter, doubt) if is_in_doubt else adapter
    if not (name_table := detect_layout(adapter).name_table) or not name_table.has_alpha_in_header:
        doubt = (
            f"the header of {label} has an alpha of {alpha:g}, which its loaders ignore, so the "
            "scale is taken to be 1; to apply it, pass it as --alpha to merge or convert"
        )
        return adapter if set(lacking.values()) <= {alpha} else _warned(adapter, doubt)
    modules = (
        replace(m, scale=Scale(header.ALPHA_SOURCE, alpha, lacking[m])) if m in lacking else m
        for m in adapter.modules
    )
    return replace(adapter, modules=tuple(modules))


def _warned(adapter: Adapter, warning: str) -> Adapter:
    return replace(adapter, warnings=(*adapter.warnings, warning))


def _cautions(modules: list[Module], label: str) -> Iterator[str]:
    cautions = (text for m in modules for text in m.transform.cautions(m.scale.value))
    return (f"{label}: {text}" for text in dict.fromkeys(cautions))


def _zero_alpha_warning(modules: list[Module], label: str) -> Iterator[str]:
    if names := [m.name for m in modules if "alpha" in m.tensors and m.scale.alpha == 0]:
        yield (
            f"{label} has an alpha of 0 for {some(names)}, which is taken as a scale of 0, as in "
            "ComfyUI; LyCORIS and kohya's scripts take it as 1, and to have that, pass the rank as "
            "--alpha to merge or convert"
        )


def _refuse_foreign(groups: KeyGroups, label: str) -> None:
    """Names the method of any tensor that is known, but that no listed method has claimed."""
    for pattern, method in FOREIGN.items():
        if key := next(filter(re.compile(pattern).search, groups.others), None):
            raise UnsupportedError(
                f"{label} is {method}, as {key} shows, which lorafold does not apply; "
                "use its trainer's own tools"
            )


def _refuse_strays(groups: KeyGroups) -> None:
    """Refuses a tensor of unknown role beside factors, whose meaning it may change."""
    for key, tensor in groups.others.items():
        stem, _, ending = key.removesuffix(".weight").rpartition(".")
        if groups.modules.get(stem, {}).keys() - _APART and ending != "bias":
            raise UnsupportedError(
                f"{tensor.origin} has a tensor of an unknown kind: {key}; use its trainer's own "
                "tools"
            )


def _numbers(tensors: list[LazyTensor]) -> list[float]:
    if odd := [tensor for tensor in tensors if tensor.count != 1]:
        raise InputError(
            f"{odd[0].origin}: {odd[0].name} should be one number; the file may be damaged, so "
            "download it again"
        )
    values = scalars(tensors)
    for tensor, value in zip(tensors, values, strict=True):
        if not math.isfinite(value):
            raise InputError(
                f"{tensor.origin}: {tensor.name} is {value}; the file is damaged, so download or "
                "save it again"
            )
    return values


def _modules(
    stem: str,
    tensors: dict[str, LazyTensor],
    alpha: float | None,
    configs: Mapping[str, PeftConfig],
    arguments: MethodSettings,
) -> Iterator[Module]:
    _, prefix, path = split_prefix(stem)
    weight, bias = f"{prefix}{path}.weight", f"{prefix}{path}.bias"
    separator = "_" if prefix.endswith("_") else "."
    own = {role: tensor for role, tensor in tensors.items() if role not in _APART}
    scale = NO_ALPHA
    if own and (own.keys() != {"alpha"} or len(tensors) == 1):
        config, name = resizing.config_of(stem, configs)
        method, own = method_in_single_file(stem, own)
        settings = config.settings_of(name) if config else arguments
        update, transform = method.update_and_transform(own, settings)
        if isinstance(update, Lora) and not (all(update.shape) and update.rank):
            raise shape_error(update.up.stored, update.down.stored)
        if config and config.method is method and alpha is None:
            scale = config.scale_of(name, update.rank or 0)
        else:
            scale = _scale(stem, update, alpha, configs)
        if config and config.base_init and transform is ADDITION:
            transform = config.base_init
        transform = _with_dora(transform, own, update)
        yield Module(stem, weight, update, scale, tensors=own, transform=transform)
    for role, name, parameter, its_scale in (
        ("diff", f"{stem}.diff" if own.keys() - {"alpha"} else stem, weight, NO_ALPHA),
        ("diff_b", f"{stem}.bias", bias, NO_ALPHA),
        ("bias", f"{stem}.bias", bias, scale),
        ("diff_m", f"{stem}.diff_m", f"{prefix}{path}{separator}modulation", NO_ALPHA),
    ):
        if tensor := tensors.get(role):
            dense = DenseUpdate(LazyMatrix.of(tensor))
            yield Module(
                name,
                parameter,
                dense,
                its_scale,
                tensors={role: tensor},
                orientation=Orientation.PLAIN,
            )


def _scale(
    stem: str, update: Update, alpha: float | None, configs: Mapping[str, PeftConfig]
) -> Scale:
    if update.rank is None:  # LoKr with whole factors, whose alpha means nothing
        return NO_ALPHA
    if alpha is not None:
        return Scale("the .alpha tensors", alpha, update.rank)
    config, name = resizing.config_of(stem, configs)
    if config and config.method.peft_alpha:
        return config.scale_of(name, update.rank)
    return Scale(_LACKING, update.rank, update.rank)


def _with_dora(inner: Transform, tensors: Mapping[str, LazyTensor], update: Update) -> Transform:
    """Returns the transform inside DoRA if the module has magnitudes, and else as it is.

    Only the place of the 1s in their shape tells the axis, since many weights are square.
    """
    norms = tensors.get("dora_scale") or tensors.get("magnitude")
    if not norms:
        return inner
    refuse_on_weight_function(norms, inner)
    axis = int("dora_scale" in tensors and norms.count > 1 and norms.shape[0] == 1)
    group = 1
    if axis:  # LoHa and LoKr may keep a kernel flattened, so that only this count shows it
        is_flattened = not update.kernel and len(norms.shape) > 2
        group = update.shape[1] // norms.count if is_flattened else math.prod(update.kernel)
    if norms.count * group != update.shape[axis]:
        raise shape_error(*(t for role, t in tensors.items() if role != "alpha"))
    return Dora(LazyMatrix.of(norms, 1), axis, group, inner)
