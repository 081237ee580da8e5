"""Decoders of several makers, whose GGUF files differ from Qwen2's in a few names or values."""

from __future__ import annotations

from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.gguf_mappings import GgufMapping
from lorafold.architectures.core.gguf_sources import (
    DENSE,
    NORMS,
    QK_NORMS,
    SPARSE,
    TOP,
    GgufSource,
    ValueChange,
    bare,
    experts,
    mlp,
    renamed,
)
from lorafold.architectures.llama import MIXTRAL_EXPERTS

_APERTUS = DENSE | renamed(
    {"attn_norm": "attention_layernorm", "ffn_norm": "feedforward_layernorm"}
)
_ERNIE_EXPERTS = (
    SPARSE
    | mlp("mlp.shared_experts", "_shexp")
    | {
        "exp_probs_b.bias": GgufSource(
            "mlp.moe_statics.e_score_correction_bias", is_bare=True, takes_adapter=False
        )
    }
)
_EXAONE = DENSE | renamed({"post_ffw_norm": "post_feedforward_layernorm"})
_HUNYUAN = DENSE | renamed(
    {"attn_q_norm": "self_attn.query_layernorm", "attn_k_norm": "self_attn.key_layernorm"}
)
_HUNYUAN_EXPERTS = (
    _HUNYUAN
    | experts()
    | mlp("mlp.shared_mlp", "_shexp")
    | renamed({"ffn_gate_inp": "mlp.gate.wg"})
)
_MINIMAX = (
    DENSE | MIXTRAL_EXPERTS | {"exp_probs_b.bias": bare("block_sparse_moe.e_score_correction_bias")}
)
_STABLELM = {stem: source for stem, source in DENSE.items() if stem not in QK_NORMS}
_STARCODER2 = DENSE | renamed({"ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"})

ARCHITECTURE = Architecture(
    gguf=(
        GgufMapping("apertus", ("apertus",), _APERTUS),
        GgufMapping("command-r", ("cohere",)),
        GgufMapping("cohere2", ("cohere2",)),
        GgufMapping("ernie4_5", ("ernie4_5",)),
        GgufMapping("ernie4_5-moe", ("ernie4_5_moe",), _ERNIE_EXPERTS),
        GgufMapping("exaone4", ("exaone4",), _EXAONE),
        GgufMapping("hunyuan-dense", ("hunyuan_v1_dense",), _HUNYUAN),
        GgufMapping("hunyuan-moe", ("hunyuan_v1_moe",), _HUNYUAN_EXPERTS),
        GgufMapping("jais2", ("jais2",)),
        GgufMapping("minimax-m2", ("minimax_m2",), _MINIMAX),
        GgufMapping(
            "nemotron",
            ("nemotron",),
            DENSE | renamed(NORMS, ValueChange.PLUS_ONE),
            top=TOP | renamed({"output_norm": "model.norm"}, ValueChange.PLUS_ONE),
        ),
        GgufMapping("seed_oss", ("seed_oss",)),
        GgufMapping("stablelm", ("stablelm",), _STABLELM),
        GgufMapping("starcoder2", ("starcoder2",), _STARCODER2),
    )
)
