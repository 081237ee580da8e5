"""The record of where a base stores the parameter that an adapter names."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from lorafold.architectures.core.name_tables import RowSpan
from lorafold.architectures.core.qkv_order import QkvOrders
from lorafold.placement import IndexMap


@dataclass(frozen=True)
class WeightRef:
    """The stored weights that hold one parameter of an adapter's model, and its place in them."""

    targets: tuple[str, ...]  # several when the name is that of their fusion, in row order
    _: KW_ONLY
    part: RowSpan | None = None  # the rows that it takes of a fused or swapped target
    expert: int | None = None  # when it is one expert of a stacked target
    transposed: bool = False  # the target has its axes the other way round
    rows: tuple[IndexMap, ...] | None = None  # where the target has its rows, if not in their order
    orders: QkvOrders | None = None  # of a fused QKV, if one side interleaves it and the other not
