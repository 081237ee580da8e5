"""LFM2 and its mixture of experts, most of whose layers are short convolutions."""

from __future__ import annotations

from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.gguf_mappings import GgufMapping
from lorafold.architectures.core.gguf_sources import (
    ATTENTION,
    TOP,
    bare,
    convolution,
    experts,
    renamed,
)

_TOP = TOP | renamed({"token_embd_norm": "model.embedding_norm"})
_BLOCK = (
    ATTENTION
    | experts("feed_forward.experts")
    | renamed(
        {
            "attn_norm": "operator_norm",
            "attn_output": "self_attn.out_proj",
            "attn_q_norm": "self_attn.q_layernorm",
            "attn_k_norm": "self_attn.k_layernorm",
            "shortconv.in_proj": "conv.in_proj",
            "shortconv.out_proj": "conv.out_proj",
            "ffn_norm": "ffn_norm",
            "ffn_gate": "feed_forward.w1",
            "ffn_down": "feed_forward.w2",
            "ffn_up": "feed_forward.w3",
            "ffn_gate_inp": "feed_forward.gate",
        }
    )
    | {
        "shortconv.conv": convolution("conv.conv"),
        "exp_probs_b.bias": bare("feed_forward.expert_bias"),
    }
)

ARCHITECTURE = Architecture(
    gguf=(
        GgufMapping("lfm2", ("lfm2",), _BLOCK, top=_TOP),
        GgufMapping("lfm2moe", ("lfm2_moe",), _BLOCK, top=_TOP),
    )
)
