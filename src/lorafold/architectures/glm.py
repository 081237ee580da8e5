"""GLM-4, its mixtures of experts, and the text part of GLM-4V."""

from __future__ import annotations

from functools import partial

from lorafold.architectures.core import gguf_orders as orders
from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.gguf_mappings import GgufMapping
from lorafold.architectures.core.gguf_orders import (
    AxisOrder,
    IndexMaps,
    Settings,
    UnknownOrderError,
    in_sequence,
    size_in,
)
from lorafold.architectures.core.gguf_sources import (
    DENSE,
    GgufSource,
    renamed,
)
from lorafold.architectures.deepseek import DEEPSEEK_EXPERTS


def _halved(is_key: bool, settings: Settings, length: int) -> IndexMaps:
    """Moves the neighbours that RoPE pairs to two halves, as llama.cpp does only for GLM-4V."""
    rope = settings.get("rope_parameters") or settings.get("rope_scaling")
    if not isinstance(rope, dict) or "mrope_section" not in rope:
        return orders.UNCHANGED.maps(settings, length)
    size = orders.head_size(settings, length, is_key)
    share = rope.get("partial_rotary_factor", settings.get("partial_rotary_factor", 0.5))
    stated = int(size * share) if isinstance(share, int | float) else 0
    rotated = size_in({"rotary_dim": settings.get("rotary_dim", stated)}, "rotary_dim")
    if rotated > size:
        raise UnknownOrderError("partial_rotary_factor")
    return in_sequence(
        range(start + first, start + stop, step)
        for start in range(0, length, size)
        for first, stop, step in ((0, rotated, 2), (1, rotated, 2), (rotated, size, 1))
    )


_GLM = DENSE | renamed({"ffn_up": "mlp.gate_up_proj"})
_GLM4 = _GLM | {
    "attn_q": GgufSource("self_attn.q_proj", rows=AxisOrder(partial(_halved, False))),
    "attn_k": GgufSource("self_attn.k_proj", rows=AxisOrder(partial(_halved, True))),
    "post_attention_norm": GgufSource("post_self_attn_layernorm"),
    "post_ffw_norm": GgufSource("post_mlp_layernorm"),
}

ARCHITECTURE = Architecture(
    gguf=(
        GgufMapping("chatglm", ("glm",), _GLM),
        GgufMapping("glm4", ("glm4", "glm4v"), _GLM4),
        GgufMapping("glm4moe", ("glm4_moe", "glm4v_moe", "solar_open"), DEEPSEEK_EXPERTS),
    )
)
