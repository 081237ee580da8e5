"""Makes the config under which PEFT gives modules of new ranks the scales that they had."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from lorafold.adapters.adapter import Adapter, Module, Ranks, ScaleSettings
from lorafold.dialects.peft.config import PeftConfig

_ADALORA_FIELDS = "target_r init_r tinit tfinal deltaT beta1 beta2 orth_reg_weight total_step"
# Some releases of transformers have no `text_model` level, and diffusers drops it from the keys.
_OPTIONAL_LEVEL = "text_model."
PEFT_WEIGHTS_STEM = "adapter_model"
ADDED = "--tables reduce"  # the source of the scale of a module that the config does not know yet
_MIXED_RANKS = (
    "the ranks are mixed, which PEFT loads correctly but not every runtime does; --pad writes one "
    "rank, which vLLM and llama.cpp read alike"
)


def plan_resized(
    config: PeftConfig, adapter: Adapter, ranks: Ranks, uniform: bool
) -> ScaleSettings:
    """Returns the config for those ranks. With `uniform`, all modules get one scale."""
    names = {module: module.name for module in adapter.modules}
    fields, rescale = resized_fields(config, names, ranks, uniform)
    keys = {}
    if config.is_adalora:  # its gains are folded into the factors, which leaves plain LoRA
        fields = {k: v for k, v in fields.items() if k not in _ADALORA_FIELDS.split()}
        fields["peft_type"] = "LORA"
        keys = {
            m: (_as_layer(m, "up"), _as_layer(m, "down")) for m in ranks if m.scale.source != ADDED
        }
    if config.base_init:
        fields["init_lora_weights"] = True
    return ScaleSettings(
        rescale=rescale,
        keys=keys,
        config=fields,
        weights_stem=PEFT_WEIGHTS_STEM,
        mixed_ranks_warning=_MIXED_RANKS,
    )


def _as_layer(module: Module, role: str) -> str:
    return module.tensors[role].name.removesuffix(".weight") + ".weight"


def resized_fields(
    config: PeftConfig, names: Mapping[Module, str], ranks: Ranks, uniform: bool
) -> tuple[dict[str, Any], dict[Module, float]]:
    """Returns a config's fields for new ranks, and the rescaling that modules then need.

    `names` are the modules under the config, as its patterns know them.
    """
    ranked = {name: module for module, name in names.items() if module in ranks}
    scales = {
        name: (m.scale if m.scale.source == ADDED else config.scale_of(name, m.rank or 0)).known
        for name, m in ranked.items()
    }
    if not scales:
        return dict(config.fields), {}
    usual = Counter(filter(None, scales.values())).most_common(1) or [(1.0, 0)]
    new_scales = dict.fromkeys(scales, usual[0][0]) if uniform else scales
    fields = {
        **config.fields,
        **scale_fields({name: (ranks[m], new_scales[name]) for name, m in ranked.items()}),
    }
    if config.rslora:
        fields["use_rslora"] = False
    rescale = {
        module: scales[owner] / usual[0][0]
        for module, name in names.items()
        if uniform and (owner := name.removesuffix(".bias")) in scales
    }
    return fields, {module: gain for module, gain in rescale.items() if not math.isclose(gain, 1)}


def scale_fields(modules: Mapping[str, tuple[int, float]]) -> dict[str, Any]:
    """Returns the config's fields that give each module its (rank, scale).

    The highest rank and the commonest scale go into `r` and `lora_alpha`, which are all that some
    runtimes read.
    """
    alphas = {name: _tidy(rank * scale) for name, (rank, scale) in modules.items()}
    rank = max(rank for rank, _ in modules.values())
    alpha = _tidy(rank * Counter(scale for _, scale in modules.values()).most_common(1)[0][0])
    return {
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {_exactly(n): own for n, (own, _) in modules.items() if own != rank},
        "alpha_pattern": {_exactly(n): own for n, own in alphas.items() if own != alpha},
    }


def _tidy(alpha: float) -> float:
    return round(alpha) if math.isclose(alpha, round(alpha), rel_tol=1e-12) else alpha


def _exactly(name: str) -> str:
    optional = f"({re.escape(_OPTIONAL_LEVEL)})?" if name.startswith(_OPTIONAL_LEVEL) else ""
    return f"^{optional}{re.escape(name.removeprefix(_OPTIONAL_LEVEL))}"
