"""Defines the grid of 8-bit floats, with any of their kinds of scales."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

from lorafold.deferred import torch
from lorafold.quantisation.fp8_quick import FP8_BITS, QuickFp8
from lorafold.quantisation.grid import Grid, QuantisedTile
from lorafold.quantisation.levels import Float8Levels
from lorafold.quantisation.scaled_grid import ScaledGrid, are_ordinary


@dataclass(frozen=True, eq=False, kw_only=True)
class Fp8Grid(ScaledGrid):
    """A grid of 8-bit floats, whose scales only ever double, which keeps old values on it."""

    wider_dtype: ClassVar[str] = "bfloat16"
    levels: Float8Levels
    is_scaled: bool  # if not, its one scale is 1 and is not stored
    ragged_height: int = 0  # the rows of each matrix in the tile, if each ends in short blocks

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return super().decode(codes) if self.is_scaled else self.levels.decode(codes)

    def decode_into(self, codes: torch.Tensor, out: torch.Tensor) -> None:
        quick = self._quick if codes.is_cpu and out.is_cpu else None
        if not (quick and quick.decode_into(codes, out.view(codes.shape))):
            super().decode_into(codes, out)

    def positions(self, target: torch.Tensor) -> torch.Tensor:
        return super().positions(target) if self.is_scaled else target.clone()

    def fitted_to(self, target: torch.Tensor) -> Grid:
        return self._holding(self._peaks(target))

    def shortcut(
        self, target: torch.Tensor, old_codes: torch.Tensor | None
    ) -> QuantisedTile | None:
        if not (target.is_cpu and (quick := self._quick)):
            return None
        if quick.reaches(peaks := quick.peaks(target)):
            return QuantisedTile(self, quick.encode(target, old_codes))
        doubled = quick.doubled_for(peaks) if self.is_scaled else None
        grid = self._holding(torch.from_numpy(peaks)) if doubled is None else self.refitted(doubled)
        if not (grid._quick and grid._quick.reaches(peaks)):
            return None
        return QuantisedTile(grid, grid._quick.encode(target, None))

    def afresh(self, target: torch.Tensor, peak: float | None) -> Grid:
        """Returns the grid whose largest code stands for each block's largest magnitude."""
        if not self.is_scaled:
            return self.fitted_to(target)
        peaks = self._peaks(target) if peak is None else torch.full(self.scales.shape, peak)
        # Runtimes divide by a scale, and some give fused layers the largest of theirs.
        least_scale = max(torch.finfo(self.scales.dtype).smallest_normal, 2.0**-60)
        scales = (peaks / self.levels.ends[1]).masked_fill_(peaks == 0, least_scale)
        grid = self.refitted(scales)
        is_short = grid.scales.float() * self.levels.reach[1] < peaks  # as a coarse type may be
        return grid.fitted_to(target) if is_short.any() else grid

    def to_blocks(self, tile: torch.Tensor) -> torch.Tensor:
        if self.ragged_height and self.block:
            matrices = tile.unflatten(0, (-1, self.ragged_height))
            padding = (0, 0, 0, -self.ragged_height % self.block[0])
            tile = torch.nn.functional.pad(matrices, padding, "replicate").flatten(0, 1)
        return super().to_blocks(tile)

    def from_blocks(self, blocks: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        if not self.ragged_height:
            return super().from_blocks(blocks, shape)
        matrices = blocks.reshape(shape[0] // self.ragged_height, -1, math.prod(blocks.shape[2:]))
        return matrices[:, : self.ragged_height, : shape[1]].contiguous().view(tuple(shape))

    @cached_property
    def _quick(self) -> QuickFp8 | None:
        """The quick steps under these scales, unless the type or some scale is unusual."""
        scales = self.scales.float().contiguous()
        if not (self.name in FP8_BITS and are_ordinary(scales)):
            return None
        # It gets a copy, since a grid that its own attribute refers to is freed late.
        return QuickFp8(replace(self), scales)

    def _peaks(self, target: torch.Tensor) -> torch.Tensor:
        """Returns each block's largest magnitude."""
        least, most = self.extremes(target)
        return torch.maximum(most, -least)

    def _holding(self, peaks: torch.Tensor) -> Self:
        """Returns the grid whose scales have doubled until they reach those magnitudes."""
        scales, top, reach = self.scales.float(), self.levels.ends[1], self.levels.reach[1]
        is_void = (scales.abs() < 1e-30) & (peaks > 0)  # a block of zeros may have had any scale
        scales = torch.where(is_void, (peaks / top).log2_().ceil_().exp2_(), scales)
        doublings = (peaks / (scales.abs() * reach)).nan_to_num_(0.0).log2_().ceil_().clamp_min_(0)
        if not self.is_scaled and doublings.item():
            doublings.fill_(math.inf)
        if not doublings.any() and not is_void.any():
            return self
        return self.refitted(scales * doublings.exp2())
