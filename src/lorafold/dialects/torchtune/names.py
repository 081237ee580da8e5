"""Gives torchtune's modules the names and the order of rows that a base has.

torchtune rotates neighbouring channels of Q and K in some families, and the two halves of a head
in others. transformers always rotates the halves, so the first kind needs its rows moved.
"""

from __future__ import annotations

import re
from dataclasses import replace

from lorafold.adapters.adapter import Module
from lorafold.errors import MismatchError, UnsupportedError
from lorafold.models.model import Model
from lorafold.placement import IndexMap

_LAYER = r"(?P<layer>attn\.(?:[qkv]|output)_proj|mlp\.w[123])"
_IN_BLOCK = re.compile(
    r"(?P<tower>decoder\.|encoder\.(?:clip|projection)\.)?layers\.(?P<number>\d{1,6})\."
    rf"(?:layer\.|(?P<cross>fusion_layer\.))?{_LAYER}"
)
_OUTSIDE = {
    "output": "lm_head",
    "decoder.output": "lm_head",
    "encoder.projection.output": "model.multi_modal_projector",
}
_ATTENTION = {f"attn.{name}_proj": f"{name[0]}_proj" for name in ("q", "k", "v", "output")}
_MLP = {"mlp.w1": "gate_proj", "mlp.w2": "down_proj", "mlp.w3": "up_proj"}
_VISION_STACKS = {"encoder.clip.": "transformer", "encoder.projection.": "global_transformer"}
_HEADS = {"attn.q_proj": "num_attention_heads", "attn.k_proj": "num_key_value_heads"}
# Whether torchtune rotates neighbouring channels, for each model type that it trains.
ROTATES_NEIGHBOURS = {
    **dict.fromkeys(("llama", "mistral", "gemma", "gemma2", "mllama"), True),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe", "phi3"), False),
}


def is_module(name: str) -> bool:
    """Says whether a name is that of a layer which torchtune adapts."""
    return name in _OUTSIDE or bool(_IN_BLOCK.fullmatch(name))


def on_base(module: Module, model: Model) -> Module:
    """Returns a module for a base in torchtune's, Meta's or transformers' layout."""
    found = _IN_BLOCK.fullmatch(module.name)
    for name in (module.name, *([_in_meta(found)] if found and not found["tower"] else [])):
        if f"{name}.weight" in model.weights:  # those two layouts have the same order of rows
            return replace(module, parameter=f"{name}.weight", row_order=None)
    if not found:
        return replace(module, parameter=f"{_OUTSIDE[module.name]}.weight")
    is_rotated = not found["cross"] and found["tower"] not in _VISION_STACKS
    heads = _HEADS.get(found["layer"]) if is_rotated else None
    return replace(
        module,
        parameter=f"{_in_transformers(found, model)}.weight",
        row_order=_row_order(module, heads, model) if heads else None,
    )


def _in_meta(found: re.Match[str]) -> str:
    layer = found["layer"]
    name = f"attention.w{layer[5]}" if layer in _ATTENTION else f"feed_forward.{layer[4:]}"
    return f"layers.{found['number']}.{name}"


def _in_transformers(found: re.Match[str], model: Model) -> str:
    tower, number, layer = found["tower"], int(found["number"]), found["layer"]
    attention = "cross_attn" if found["cross"] else "self_attn"
    name = f"{attention}.{_ATTENTION[layer]}" if layer in _ATTENTION else f"mlp.{_MLP[layer]}"
    if not tower:
        return f"model.layers.{number}.{name}"
    if model.model_type != "mllama":
        raise UnsupportedError(
            f"{found[0]} belongs to a model with a vision tower, of which lorafold knows "
            f"torchtune's names only for Llama 3.2 Vision, and {model.label} is not that model; "
            "merge it with torchtune"
        )
    if tower in _VISION_STACKS:
        name = name if layer in _ATTENTION else f"mlp.fc{layer[-1]}"
        return f"model.vision_model.{_VISION_STACKS[tower]}.layers.{number}.{name}"
    # transformers counts a cross-attention layer as one of its own, before the one it is fused to.
    crosses = model.setting("cross_attention_layers")
    if not isinstance(crosses, list) or not all(type(cross) is int for cross in crosses):
        raise MismatchError(
            f"the config of {model.label} does not list cross_attention_layers; use the base that "
            "torchtune was given"
        )
    for cross in sorted(crosses):
        number += cross <= number
    return f"model.language_model.layers.{number - bool(found['cross'])}.{name}"


def _row_order(module: Module, heads_key: str, model: Model) -> tuple[IndexMap, ...] | None:
    if model.model_type not in ROTATES_NEIGHBOURS:
        raise MismatchError(
            f"{module.origin}: the order of the rows of {module.name} depends on the model's "
            f"family, and {model.label} has no config.json with one of the model types "
            f"{', '.join(ROTATES_NEIGHBOURS)}; use the base that torchtune was given"
        )
    if not ROTATES_NEIGHBOURS[model.model_type]:
        return None
    heads, height = (
        model.setting(heads_key) or model.setting("num_attention_heads"),
        module.update.shape[0],
    )
    if type(heads) is not int or heads < 1 or not height or height % (2 * heads):
        raise MismatchError(
            f"{module.origin}: {module.name} has {height} rows, which do not fit the heads in the "
            f"config of {model.label}; was it trained on another model?"
        )
    half = height // heads // 2
    return tuple(
        IndexMap(range(start + odd, start + 2 * half, 2), range(first, first + half))
        for start in range(0, height, 2 * half)
        for odd, first in enumerate((start, start + half))
    )
