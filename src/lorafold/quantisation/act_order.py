"""Defines the grid of a weight that was quantised in activation order.

Its groups are not adjacent columns. A `g_idx` tensor gives the group of each column.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from lorafold.deferred import torch
from lorafold.errors import InputError
from lorafold.quantisation.scaled_grid import ScaledGrid
from lorafold.storage.tensors import LazyTensor


class ColumnOrder(NamedTuple):
    """The columns listed group by group, and the place of each column in that list."""

    columns: torch.Tensor
    places: torch.Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class ActOrderGrid(ScaledGrid):
    """A grid whose blocks are adjacent once the columns are put in `order`, if there is one."""

    order: ColumnOrder | None = None

    def to_blocks(self, tile: torch.Tensor) -> torch.Tensor:
        return super().to_blocks(_columns(tile, self.order.columns) if self.order else tile)

    def from_blocks(self, blocks: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        tile = super().from_blocks(blocks, shape)
        return _columns(tile, self.order.places) if self.order else tile


@lru_cache(maxsize=16)  # every tile of a weight asks for the same order
def column_order(g_idx: LazyTensor | None, group_size: int) -> ColumnOrder | None:
    """Reads a weight's `g_idx`, and returns None if its groups are adjacent columns."""
    if g_idx is None:
        return None
    groups, adjacent = g_idx.load().long(), torch.arange(g_idx.count) // group_size
    if torch.equal(groups, adjacent) or (groups == -1).all():  # -1 stands for an unset index
        return None
    ascending, columns = groups.sort(stable=True)
    if not torch.equal(ascending, adjacent):
        raise InputError(
            f"{g_idx.origin}: {g_idx.name} does not put {group_size} columns into each group; "
            "the file is damaged, or the config beside it is another model's"
        )
    return ColumnOrder(columns, columns.argsort())


def _columns(tile: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return tile.gather(1, indices.to(tile.device).expand(len(tile), -1))
