"""What a name stands for in a base."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.architectures.core.qkv_order import QkvOrders
from lorafold.placement import IndexMap


@dataclass(frozen=True)
class WeightRef:
    targets: tuple[str, ...]  # several when the name is that of their fusion, in row order
    part: tuple[int, int] | None = None  # (index, count), when it is one part of a fused target
    expert: int | None = None  # when it is one expert of a stacked target
    span: int = 1  # how many of those equal parts it takes
    swapped: bool = False  # the target has the two halves of its rows the other way round
    transposed: bool = False  # likewise its axes
    rows: tuple[IndexMap, ...] | None = None  # the order in which it has them, if another
    orders: QkvOrders | None = None  # of a fused QKV, if one side interleaves it and the other not
