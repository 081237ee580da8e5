"""DeepSeek V2 and V3, and the models that have their latent attention and their experts.

llama.cpp cuts `kv_b_proj` into the keys' and the values' rows of each head, and transposes the
former. It applies no adapter to any input of the attention, nor to the head.
"""

from __future__ import annotations

from fractions import Fraction

from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.gguf_mappings import GgufMapping
from lorafold.architectures.core.gguf_orders import (
    AxisOrder,
    IndexMaps,
    Settings,
    by_kind,
    divided,
    in_sequence,
    size_in,
)
from lorafold.architectures.core.gguf_sources import (
    SPARSE,
    TOP,
    GgufSource,
    Stacking,
    bare,
    mlp,
    renamed,
    without_adapters,
)


def _from_kv_b(kind: int) -> AxisOrder:
    """Returns the order that takes each head's keys (0) or values (1) from `kv_b_proj`."""

    def sizes(settings: Settings) -> tuple[int, int]:
        return size_in(settings, "qk_nope_head_dim"), size_in(settings, "v_head_dim")

    def maps(settings: Settings, length: int) -> IndexMaps:
        heads = divided(length, sum(sizes(settings)), "v_head_dim")
        return in_sequence(by_kind(heads, sizes(settings), [kind]))

    return AxisOrder(maps, lambda settings: Fraction(sizes(settings)[kind], sum(sizes(settings))))


DEEPSEEK_EXPERTS = (
    SPARSE
    | mlp("mlp.shared_experts", "_shexp")
    | {"exp_probs_b.bias": bare("mlp.gate.e_score_correction_bias")}
)
_KV_B = "self_attn.kv_b_proj"
_LATENT = renamed(
    {
        "attn_q": "self_attn.q_proj",
        "attn_q_a": "self_attn.q_a_proj",
        "attn_q_a_norm": "self_attn.q_a_layernorm",
        "attn_q_b": "self_attn.q_b_proj",
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        "attn_kv_b": _KV_B,  # in old files
        "indexer.attn_q_b": "self_attn.indexer.wq_b",
        "indexer.attn_k": "self_attn.indexer.wk",
        "indexer.k_norm": "self_attn.indexer.k_norm",
        "indexer.proj": "self_attn.indexer.weights_proj",
    }
) | {
    "attn_k_b": GgufSource(_KV_B, rows=_from_kv_b(0), transposed=True, stacking=Stacking.HEADS),
    "attn_v_b": GgufSource(_KV_B, rows=_from_kv_b(1), stacking=Stacking.HEADS),
}
_BLOCK = DEEPSEEK_EXPERTS | without_adapters(_LATENT)
_TOP = TOP | without_adapters({"output": TOP["output"]})

ARCHITECTURE = Architecture(
    gguf=(
        GgufMapping(
            "deepseek2", ("deepseek_v3", "deepseek_v2", "glm4_moe_lite", "youtu"), _BLOCK, top=_TOP
        ),
        GgufMapping("glm-dsa", ("glm_moe_dsa",), _BLOCK, top=_TOP),
        GgufMapping("dots1", ("dots1",), DEEPSEEK_EXPERTS),
    )
)
