"""Defines the levels of GGUF's types, which are small whole numbers and so are quick to find."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from lorafold.deferred import torch
from lorafold.quantisation.levels import IntegerLevels, TableLevels

_HALVES = 512  # the number of half units from -128 to 128, between which every table lies


@dataclass(frozen=True)
class BlockIntegers(IntegerLevels):
    """A range of integers whose codes are int8, to which torch converts floats the fastest."""

    @property
    def step_count(self) -> int:
        """The number of steps from the lowest level to the highest."""
        return self.high - self.low

    def snapped(self, positions: torch.Tensor) -> torch.Tensor:
        """Returns the level that is nearest to each position, and may overwrite the positions."""
        return positions.round_().clamp_(self.low, self.high)

    def _codes(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.clamp_(self.low, self.high).to(torch.int8)


@dataclass(frozen=True)
class BlockTable(TableLevels):
    """A table of integers. All positions within one half unit have the same nearest entry."""

    @property
    def step_count(self) -> int:
        """The number of steps from the lowest level to the highest."""
        return len(set(self.table)) - 1

    def snapped(self, positions: torch.Tensor) -> torch.Tensor:
        """Returns the level that is nearest to each position, and may overwrite the positions."""
        return _by_half_unit(_nearest_entries(self, positions.device)[1], positions)

    def nearest(self, positions: torch.Tensor) -> torch.Tensor:
        return _by_half_unit(_nearest_entries(self, positions.device)[0], positions)


@cache
def _nearest_entries(levels: BlockTable, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the code and the level that are nearest to the middle of each half unit."""
    table = torch.tensor(levels.table, dtype=torch.float32, device=device)
    middles = (torch.arange(_HALVES, device=device) + 0.5 - _HALVES / 2) / 2
    codes = (middles[:, None] - table).abs().argmin(1)
    return codes.to(torch.uint8), table[codes]


def _by_half_unit(entries: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    halves = positions.mul_(2).add_(_HALVES // 2).nan_to_num_(0.0).clamp_(0, _HALVES - 1)
    return entries.index_select(0, halves.int().reshape(-1)).view(positions.shape)
