"""gpt-oss, whose experts are (in, out), with the gate's and the up projection's outputs in turn."""

from __future__ import annotations

from lorafold.architectures.core import gguf_orders as orders
from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.gguf_mappings import GgufMapping
from lorafold.architectures.core.gguf_sources import (
    DENSE,
    GgufSource,
    bare,
    experts,
    without_adapters,
)

_BIAS = "mlp.experts.gate_up_proj_bias"
_BLOCK = (
    DENSE
    | experts(halves=(orders.EVEN, orders.ODD), transposed=True)
    | {
        "attn_sinks.weight": bare("self_attn.sinks"),
        "ffn_gate_inp": GgufSource("mlp.router"),
    }
    | without_adapters(
        {
            "ffn_gate_exps.bias": GgufSource(_BIAS, is_bare=True, columns=orders.EVEN),
            "ffn_up_exps.bias": GgufSource(_BIAS, is_bare=True, columns=orders.ODD),
            "ffn_down_exps.bias": bare("mlp.experts.down_proj_bias"),
        }
    )
)

ARCHITECTURE = Architecture(gguf=(GgufMapping("gpt-oss", ("gpt_oss",), _BLOCK),))
