"""Defines the grids of bitsandbytes whose scales are not stored as they are used."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from lorafold.deferred import torch
from lorafold.quantisation.grid import Grid
from lorafold.quantisation.levels import IntegerLevels, TableLevels
from lorafold.quantisation.scaled_grid import ScaledGrid

INT8_TOP = 127


@dataclass(frozen=True, eq=False, kw_only=True)
class PeakGrid(ScaledGrid):
    """The grid of LLM.int8, which stores for each row the value that 127 stands for."""

    peaks: torch.Tensor  # (rows, 1)

    @staticmethod
    def of(peaks: torch.Tensor) -> PeakGrid:
        """Returns the grid for those stored peaks."""
        levels = IntegerLevels(-INT8_TOP, INT8_TOP)
        return PeakGrid(levels=levels, scales=peaks.float() / INT8_TOP, peaks=peaks)

    def refitted(self, scales: torch.Tensor, offsets: torch.Tensor | None = None) -> Self:
        scales = super().refitted(scales).scales
        peaks = torch.where(scales == self.scales, self.peaks, (scales * INT8_TOP).to(self.peaks))
        return replace(self, scales=peaks.float() / INT8_TOP, peaks=peaks)


@dataclass(frozen=True, eq=False)
class NestedScales:
    """Doubly quantised scales, each of which is `table[code] * outer + offset`, in flat order."""

    codes: torch.Tensor
    outer: torch.Tensor  # one for each `block_size` codes
    table: TableLevels
    offset: float  # the whole weight's, which never changes
    block_size: int

    def decode(self) -> torch.Tensor:
        """Returns the scales in float32."""
        return self.table.decode(self.codes) * self._spread(self.outer) + self.offset

    def nearest_to(self, scales: torch.Tensor) -> NestedScales:
        """Returns the storable scales nearest to these, and keeps each outer one that will do."""
        centred, (low, high) = scales - self.offset, self.table.reach
        old = self._spread(self.outer)
        is_held = (low * old <= centred) & (centred <= high * old)
        is_kept = self._most(~is_held) == 0
        outer = torch.where(is_kept, self.outer, self._most(centred.abs()).to(self.outer))
        spread = self._spread(outer)
        codes = self.table.nearest(centred / spread.masked_fill(spread == 0, 1.0))
        is_unmoved = self._spread(is_kept).bool() & (scales == self.decode())
        return replace(self, codes=torch.where(is_unmoved, self.codes, codes), outer=outer)

    def _spread(self, numbers: torch.Tensor) -> torch.Tensor:
        return numbers.float()[torch.arange(len(self.codes)) // self.block_size]

    def _most(self, numbers: torch.Tensor) -> torch.Tensor:
        padded = torch.nn.functional.pad(numbers.float(), (0, -len(numbers) % self.block_size))
        return padded.view(-1, self.block_size).amax(1)


@dataclass(frozen=True, eq=False, kw_only=True)
class NestedGrid(ScaledGrid):
    """A 4-bit grid whose `scales` are those that `nested` stands for."""

    nested: NestedScales

    def refitted(self, scales: torch.Tensor, offsets: torch.Tensor | None = None) -> Self:
        nested = self.nested.nearest_to(super().refitted(scales).scales.flatten())
        return replace(self, scales=nested.decode().view_as(self.scales), nested=nested)

    def afresh(self, target: torch.Tensor, peak: float | None) -> Grid:
        blank = replace(self.nested, outer=torch.zeros_like(self.nested.outer))
        return ScaledGrid.afresh(replace(self, nested=blank), target, peak)
