"""GPT-NeoX, BLOOM and Falcon, whose fused weight has Q, K and V for one key head after another."""

from __future__ import annotations

from lorafold.architectures.core import gguf_orders as orders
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
    GgufSource,
    SourceTable,
    renamed,
)


def _neox_order(settings: Settings, length: int) -> IndexMaps:
    heads = orders.head_count(settings)
    size = divided(length, 3 * heads, "num_attention_heads")
    return in_sequence(by_kind(heads, (size,) * 3, range(3)))


def _falcon_order(settings: Settings, length: int) -> IndexMaps:
    """Takes the number of key heads from the shape, since Falcon's configs often misstate it."""
    width = size_in(settings, "hidden_size")
    size = divided(width, orders.head_count(settings), "num_attention_heads")
    groups = divided(length - width, 2 * size, "hidden_size")
    return in_sequence(by_kind(groups, (divided(width, groups), size, size), range(3)))


def _block(attention: str, order: AxisOrder) -> SourceTable:
    names = {
        "attn_norm": "input_layernorm",
        "attn_output": f"{attention}.dense",
        "ffn_norm": "post_attention_layernorm",
        "ffn_up": "mlp.dense_h_to_4h",
        "ffn_down": "mlp.dense_4h_to_h",
    }
    return renamed(names) | {"attn_qkv": GgufSource(f"{attention}.query_key_value", rows=order)}


_NEOX_TOP = {
    "token_embd": "gpt_neox.embed_in",
    "output_norm": "gpt_neox.final_layer_norm",
    "output": "embed_out",
}
_TOP = {
    "token_embd": "transformer.word_embeddings",
    "token_embd_norm": "transformer.word_embeddings_layernorm",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
}
_FALCON = _block("self_attention", AxisOrder(_falcon_order))
_FALCON_WITH_TWO_NORMS = _FALCON | renamed({"attn_norm": "ln_mlp", "attn_norm_2": "ln_attn"})

ARCHITECTURE = Architecture(
    gguf=(
        GgufMapping(
            "gptneox",
            ("gpt_neox",),
            _block("attention", AxisOrder(_neox_order)),
            top=renamed(_NEOX_TOP),
            blocks="gpt_neox.layers",
        ),
        GgufMapping(
            "bloom",
            ("bloom",),
            _block("self_attention", AxisOrder(_neox_order)),
            top=renamed(_TOP),
            blocks="transformer.h",
        ),
        GgufMapping(
            "falcon",
            ("falcon",),
            _FALCON_WITH_TWO_NORMS,
            top=renamed(_TOP),
            blocks="transformer.h",
            shown_by="blk.0.attn_norm_2.weight",
        ),
        GgufMapping("falcon", ("falcon",), _FALCON, top=renamed(_TOP), blocks="transformer.h"),
    )
)
