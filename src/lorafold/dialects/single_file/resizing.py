"""Makes the alphas and the header under which modules of new ranks keep their scales."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lorafold.adapters.adapter import Adapter, Module, Ranks, ScaleSettings
from lorafold.adapters.metadata import DIFFUSERS_CONFIGS
from lorafold.deferred import torch
from lorafold.dialects.peft.config import PeftConfig
from lorafold.dialects.peft.resizing import PEFT_WEIGHTS_STEM, resized_fields, scale_fields
from lorafold.dialects.single_file import header
from lorafold.dialects.single_file.keys import split_prefix
from lorafold.storage.containers import SAFETENSORS
from lorafold.storage.tensors import LazyTensor

_Group = dict[Module, str]  # the modules under one config, with the names that it knows them by


def config_of(stem: str, configs: Mapping[str, PeftConfig]) -> tuple[PeftConfig | None, str]:
    """Returns the config that covers a module, if any does, and the module's name in it."""
    _, prefix, path = split_prefix(stem)
    return configs.get(prefix) or configs.get(""), path


def plan_resized(
    configs: Mapping[str, PeftConfig], adapter: Adapter, ranks: Ranks, uniform: bool
) -> ScaleSettings:
    """Returns the alphas, header or config for those ranks, whichever the input has."""
    scale_settings = ScaleSettings(metadata=dict(adapter.checkpoint.metadata))
    biases = {module.name: module for module in adapter.modules if "bias" in module.tensors}
    alphas, shared = {}, {m for m in ranks if m.scale.source == header.ALPHA_SOURCE}
    for module, rank in ranks.items():
        if stored := module.tensors.get("alpha"):
            scale = module.scale.value or 0.0
            # Loaders disagree on what an alpha of 0 means, so a scale of 0 goes into the factors.
            scale_settings.constants[stored.name] = alpha = _nearest(stored, scale * rank or rank)
            alphas[module] = alpha.item()
            gain = scale * rank / alphas[module]
        else:
            gain = rank / (module.scale.divisor or rank) if module in shared else 1
        if gain != 1:
            owned = (module, biases.get(f"{module.name}.bias"))
            scale_settings.rescale.update(dict.fromkeys(filter(None, owned), gain))
    scale_settings.metadata.update(_training_notes(scale_settings.metadata, ranks, alphas))

    groups: dict[str, _Group] = defaultdict(dict)
    for module in adapter.modules:
        if module not in alphas and (module in ranks or module.name in biases):
            _, prefix, path = split_prefix(module.name)
            groups["" if "" in configs else prefix][module] = path
    fields = {}
    for prefix, config in configs.items():
        fields[prefix], rescale = resized_fields(config, groups[prefix], ranks, uniform)
        scale_settings.rescale.update(rescale)
    if configs and not scale_settings.metadata.get(DIFFUSERS_CONFIGS):
        return replace(scale_settings, config=fields[""], weights_stem=PEFT_WEIGHTS_STEM)
    mixed = len(set(ranks.values())) > 1
    is_unscaled = not configs and not alphas and not shared
    if adapter.dialect == "diffusers" and mixed and is_unscaled:
        fields = {prefix: _unit_scales(group, ranks) for prefix, group in groups.items()}
    scale_settings.metadata.update(header.entry(fields))
    is_unnamed = adapter.dialect == "diffusers" and not adapter.checkpoint.shards[0].file
    return replace(
        scale_settings,
        container=SAFETENSORS if configs else None,
        weights_stem="pytorch_lora_weights" if is_unnamed else None,
    )


def _nearest(like: LazyTensor, alpha: float) -> torch.Tensor:
    """Returns the alpha in the stored one's type. What that loses goes into the factors."""
    if not like.dtype.is_float:
        alpha = round(alpha) or (alpha > 0) - (alpha < 0)
    value = torch.full(like.shape, alpha, dtype=torch.float64).to(like.dtype.native)
    return value if 0 < abs(value.item()) < float("inf") else torch.ones_like(value)


def _unit_scales(group: _Group, ranks: Ranks) -> dict[str, Any]:
    """Returns a config with scales of 1, since diffusers' releases differ without one."""
    pairs = {name: (ranks[module], 1.0) for module, name in group.items() if module in ranks}
    return {
        **scale_fields(pairs),
        "target_modules": [name.removeprefix("text_model.") for name in pairs],
        "use_dora": any("magnitude" in module.tensors for module in group),
        "lora_bias": len(pairs) < len(group),
    }


def _training_notes(
    metadata: Mapping[str, str], ranks: Ranks, alphas: Mapping[Module, float]
) -> dict[str, str]:
    """Returns kohya's notes on rank and alpha, which viewers show though no loader reads them."""

    def is_wide(module: Module) -> bool:
        return any(n > 1 for n in module.update.kernel or module.tensors["down"].shape[2:])

    def shared(values: Mapping[Module, float], wide: bool) -> str:
        found = {v for m, v in values.items() if is_wide(m) == wide}
        found = found or set(values.values())
        return str(found.pop()) if len(found) == 1 else "Dynamic"

    notes = {"ss_network_dim": shared(ranks, False), "ss_network_alpha": shared(alphas, False)}
    with suppress(KeyError, ValueError, AttributeError, RecursionError):
        arguments = json.loads(metadata["ss_network_args"])
        convolutions = {"conv_dim": shared(ranks, True), "conv_alpha": shared(alphas, True)}
        fresh = {key: convolutions.get(key, value) for key, value in arguments.items()}
        notes["ss_network_args"] = json.dumps(fresh)
    return {key: value for key, value in notes.items() if key in metadata and ranks}
