"""The notation in which a family says what llama.cpp makes each tensor of a GGUF file from."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from lorafold.architectures.core import gguf_orders as orders
from lorafold.architectures.core.gguf_orders import UNCHANGED, AxisOrder, Settings, size_in
from lorafold.deferred import torch

Shape = tuple[int, ...]


class ValueChange(Enum):
    """A function that the converter applies to each value, so that the runtime need not."""

    PLUS_ONE = auto()  # for a norm whose gain is 1 + weight
    NEGATED_EXP = auto()  # for a state space layer's A_log

    def applied(self, values: torch.Tensor) -> torch.Tensor:
        """Returns what a GGUF file stores for transformers' values."""
        return values + 1 if self is ValueChange.PLUS_ONE else -values.exp()

    def undone(self, values: torch.Tensor) -> torch.Tensor:
        """Returns transformers' values for those of a GGUF file."""
        return values - 1 if self is ValueChange.PLUS_ONE else (-values).log()


class Stacking(Enum):
    """What the first axis counts, in a GGUF tensor that is a stack of matrices."""

    EXPERTS = auto()  # the parameter is such a stack too
    HEADS = auto()  # the parameter is one matrix, and each run of its order of rows is a head
    MODULES = auto()  # each matrix is a parameter, whose name has `{}` for the number


@dataclass(frozen=True)
class GgufSource:
    """The parameter that a GGUF tensor is made from, and what the converter does to it.

    In a table, a key without an ending stands for a layer's `.weight` and `.bias`, and `name` is
    then the layer. With `is_bare`, both the key and `name` are whole.
    """

    name: str
    _: KW_ONLY
    is_bare: bool = False
    rows: AxisOrder = UNCHANGED  # along the first axis of the parameter, or of one expert in it
    columns: AxisOrder = UNCHANGED
    transposed: bool = False  # after the orders have been applied
    stacking: Stacking | None = None
    values: ValueChange | None = None
    # From the stored shape to the parameter's, where the converter adds or drops axes.
    reshape: Callable[[Shape], Shape] | None = None
    takes_adapter: bool = True  # llama.cpp loads an adapter of any tensor, but ignores some
    # Whether the converter writes this tensor by default, for a config. Others are only read.
    is_written: Callable[[Settings], bool] = lambda _: True

    @property
    def is_renamed_only(self) -> bool:
        """Whether the tensor is the whole parameter, with its values in their order."""
        is_in_order = self.rows is UNCHANGED and self.columns is UNCHANGED
        return is_in_order and not (self.transposed or self.stacking or self.values)

    def with_ending(self, ending: str) -> GgufSource:
        """Returns the source of the layer's `.weight` or `.bias`."""
        own = replace(self, name=self.name + ending, is_bare=True)
        if ending == ".weight":
            return own
        rows = self.columns if self.transposed else self.rows
        return GgufSource(own.name, is_bare=True, rows=rows)


SourceTable = dict[str, GgufSource]


class GgufFusion(NamedTuple):
    """A tensor that some files have in place of several, whose rows it holds in turn."""

    stems: tuple[str, ...]
    shares: Callable[[Settings], tuple[int, ...]]  # in proportion to the rows of each


def renamed(names: dict[str, str], values: ValueChange | None = None) -> SourceTable:
    """Returns a table of layers that keep their order. Their weights may change in `values`."""
    return {stem: GgufSource(name, values=values) for stem, name in names.items()}


def bare(name: str) -> GgufSource:
    """Returns the source for a parameter that is no layer's weight or bias, and is only renamed."""
    return GgufSource(name, is_bare=True)


def without_adapters(table: SourceTable) -> SourceTable:
    """Marks the tensors of a table as those whose adapters llama.cpp ignores."""
    return {stem: replace(source, takes_adapter=False) for stem, source in table.items()}


def convolution(name: str, rows: AxisOrder = UNCHANGED) -> GgufSource:
    """Returns the source for a depthwise convolution, whose axis of length 1 is dropped."""
    return GgufSource(
        name, rows=rows, reshape=lambda shape: (*shape[:1], 1, *shape[1:]), takes_adapter=False
    )


def flattened(shape: Shape) -> Shape:
    """Returns the shape of a vector that the converter stores as a matrix."""
    return (math.prod(shape),)


def mlp(module: str = "mlp", suffix: str = "") -> SourceTable:
    """Returns the table of a gated MLP. A shared expert has the `suffix` `_shexp`."""
    return renamed({f"ffn_{p}{suffix}": f"{module}.{p}_proj" for p in ("gate", "up", "down")})


def experts(
    module: str = "mlp.experts",
    halves: tuple[AxisOrder, AxisOrder] = (orders.FIRST_HALF, orders.SECOND_HALF),
    transposed: bool = False,
) -> SourceTable:
    """Returns the table of a layer's experts, as transformers stacks them in memory.

    `halves` are the outputs of `gate_up_proj` that belong to the gate and to the up projection.
    `transposed` says that each expert is (in, out).
    """

    def stack(name: str, outs: AxisOrder) -> GgufSource:
        rows, columns = (UNCHANGED, outs) if transposed else (outs, UNCHANGED)
        return GgufSource(
            f"{module}.{name}",
            is_bare=True,
            rows=rows,
            columns=columns,
            transposed=transposed,
            stacking=Stacking.EXPERTS,
        )

    return {
        "ffn_gate_exps.weight": stack("gate_up_proj", halves[0]),
        "ffn_up_exps.weight": stack("gate_up_proj", halves[1]),
        "ffn_down_exps.weight": stack("down_proj", UNCHANGED),
    }


def _qkv_shares(settings: Settings) -> tuple[int, ...]:
    key_heads = size_in(settings, "num_key_value_heads", "num_attention_heads")
    return orders.head_count(settings), key_heads, key_heads


# The converter writes these with --fuse-qkv and --fuse-gate-up-exps.
FUSIONS = {
    "attn_qkv": GgufFusion(("attn_q", "attn_k", "attn_v"), _qkv_shares),
    "ffn_gate_up_exps": GgufFusion(("ffn_gate_exps", "ffn_up_exps"), lambda _: (1, 1)),
}

# Llama's names, which most families share.
TOP = renamed(
    {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
)
ATTENTION = renamed(
    {
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
    }
)
PAIRED_ATTENTION = ATTENTION | {
    "attn_q": GgufSource("self_attn.q_proj", rows=orders.PAIRED_Q),
    "attn_k": GgufSource("self_attn.k_proj", rows=orders.PAIRED_K),
}
QK_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
NORMS = QK_NORMS | {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",  # an architecture has one of these two
}
DENSE = ATTENTION | mlp() | renamed(NORMS)
SPARSE = DENSE | experts() | renamed({"ffn_gate_inp": "mlp.gate"})
