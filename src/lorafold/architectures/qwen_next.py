"""Qwen3-Next and Qwen3.5, most of whose layers have linear attention.

Several value heads share each key head. transformers keeps those of one key head together, and
llama.cpp reorders them differently for the two models.
"""

from __future__ import annotations

from fractions import Fraction
from functools import partial

from lorafold.architectures.core import gguf_orders as orders
from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.gguf_mappings import GgufMapping
from lorafold.architectures.core.gguf_orders import (
    AxisOrder,
    IndexMaps,
    Settings,
    UnknownOrderError,
    by_kind,
    divided,
    in_sequence,
    size_in,
)
from lorafold.architectures.core.gguf_sources import (
    FUSIONS,
    NORMS,
    TOP,
    GgufFusion,
    GgufSource,
    SourceTable,
    ValueChange,
    convolution,
    renamed,
)
from lorafold.architectures.qwen import QWEN_EXPERTS


def _sizes(settings: Settings) -> tuple[int, int, int, int]:
    """Returns the key heads, the value heads for each, and the sizes of a key and a value head."""
    keys = size_in(settings, "linear_num_key_heads")
    return (
        keys,
        divided(size_in(settings, "linear_num_value_heads"), keys, "linear_num_value_heads"),
        size_in(settings, "linear_key_head_dim"),
        size_in(settings, "linear_value_head_dim"),
    )


def _qkvz(settings: Settings) -> tuple[int, ...]:
    """Returns the rows that Q, K, V and the gate Z have for each key head."""
    _, per_key, key_size, value_size = _sizes(settings)
    return key_size, key_size, per_key * value_size, per_key * value_size


def _from_qkvz(*kinds: int) -> AxisOrder:
    """Returns the order that gathers some of Q, K, V and Z from Qwen3-Next's fused weight."""

    def maps(settings: Settings, length: int) -> IndexMaps:
        groups, sizes = _sizes(settings)[0], _qkvz(settings)
        if groups * sum(sizes) != length:
            raise UnknownOrderError("linear_num_key_heads")
        return in_sequence(by_kind(groups, sizes, kinds))

    return AxisOrder(maps, lambda s: Fraction(sum(_qkvz(s)[k] for k in kinds), sum(_qkvz(s))))


def _cycled(follows_q_and_k: bool, settings: Settings, length: int) -> IndexMaps:
    """Orders Qwen3.5's value heads so that they cycle through the key heads."""
    keys, per_key, key_size, _ = _sizes(settings)
    start = 2 * keys * key_size if follows_q_and_k else 0
    size = divided(length - start, keys * per_key, "linear_num_value_heads")
    heads = by_kind(keys, (size,) * per_key, range(per_key))
    return in_sequence([range(start), *(range(start + h.start, start + h.stop) for h in heads)])


def _state(heads: AxisOrder, channels: AxisOrder) -> SourceTable:
    """Returns the table of what both models' linear attention has, in those orders."""
    return {
        "ssm_a": GgufSource(
            "linear_attn.A_log", is_bare=True, rows=heads, values=ValueChange.NEGATED_EXP
        ),
        "ssm_dt.bias": GgufSource("linear_attn.dt_bias", is_bare=True, rows=heads),
        "ssm_conv1d": convolution("linear_attn.conv1d", channels),
        "ssm_norm": GgufSource("linear_attn.norm"),
        "ssm_out": GgufSource("linear_attn.out_proj", columns=heads),
    }


_VALUES, _QKV = AxisOrder(partial(_cycled, False)), AxisOrder(partial(_cycled, True))
_TOP = TOP | renamed({"output_norm": "model.norm"}, ValueChange.PLUS_ONE)
_SHARED = QWEN_EXPERTS | renamed(NORMS, ValueChange.PLUS_ONE)
_NEXT = (
    _SHARED
    | _state(orders.UNCHANGED, orders.UNCHANGED)
    | {
        "attn_qkv": GgufSource("linear_attn.in_proj_qkvz", rows=_from_qkvz(0, 1, 2)),
        "attn_gate": GgufSource("linear_attn.in_proj_qkvz", rows=_from_qkvz(3)),
        "ssm_in": GgufSource(
            "linear_attn.in_proj_qkvz", is_written=lambda _: False
        ),  # in old files
        "ssm_ba": GgufSource("linear_attn.in_proj_ba"),
    }
)
_3_5 = (
    _SHARED
    | _state(_VALUES, _QKV)
    | {
        "attn_qkv": GgufSource("linear_attn.in_proj_qkv", rows=_QKV),
        "attn_gate": GgufSource("linear_attn.in_proj_z", rows=_VALUES),
        "ssm_alpha": GgufSource("linear_attn.in_proj_a", rows=_VALUES),
        "ssm_beta": GgufSource("linear_attn.in_proj_b", rows=_VALUES),
    }
)
_FUSIONS = FUSIONS | {
    "attn_qkv_gate": GgufFusion(
        ("attn_qkv", "attn_gate"), lambda settings: (sum(_qkvz(settings)[:3]), _qkvz(settings)[3])
    ),
    "ssm_beta_alpha": GgufFusion(("ssm_beta", "ssm_alpha"), lambda _: (1, 1)),
}

ARCHITECTURE = Architecture(
    gguf=(
        GgufMapping("qwen3next", ("qwen3_next",), _NEXT, top=_TOP),
        GgufMapping("qwen35", ("qwen3_5_text", "qwen3_5"), _3_5, top=_TOP, fusions=_FUSIONS),
        GgufMapping(
            "qwen35moe", ("qwen3_5_moe_text", "qwen3_5_moe"), _3_5, top=_TOP, fusions=_FUSIONS
        ),
    )
)
