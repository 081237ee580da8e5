"""MXFP4 and NVFP4, whose codes are 4-bit floats under a scale of one byte.

As in llama.cpp, the levels are doubled to make them whole numbers, and the scales are halved. An
NVFP4 weight may also have a gain, or one for each expert, in the `.scale` tensor beside it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

from lorafold.deferred import torch
from lorafold.quantisation.ggml.bit_fields import join_fields, joined, split_fields
from lorafold.quantisation.ggml.block_grid import BlockGrid, BlockLayout
from lorafold.quantisation.ggml.block_levels import BlockTable
from lorafold.quantisation.ggml.search import at_least_error
from lorafold.quantisation.grid import Grid, QuantisedTile

_LEVELS = BlockTable((0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))
_TOP, _REACH = _LEVELS.ends[1], _LEVELS.reach[1]


@dataclass(frozen=True)
class Fp4Layout(BlockLayout):
    """A byte for each sub-block's scale, and then the codes. Those bytes are called rungs here."""

    name: str
    size: int  # the number of weights in a sub-block
    values: tuple[float, ...]  # the scale that each byte stands for
    top_rung: int  # the highest that is written; up to it, the values ascend
    moves: tuple[int, ...]  # a search tries these rungs, from the lowest that holds a sub-block

    def unpacked(self, blocks: torch.Tensor) -> QuantisedTile:
        count = blocks.shape[1] // (1 + self.size // 2)
        rungs = blocks[:, :count].long()
        grid = Fp4Grid(
            levels=_LEVELS,
            scales=_ladder(self)[rungs],
            type_name=self.name,
            layout=self,
            rungs=rungs,
        )
        return QuantisedTile(grid, split_fields(blocks[:, count:], 4, self.size // 2))

    def packed(self, grid: Fp4Grid, codes: torch.Tensor) -> torch.Tensor:
        return joined(grid.rungs.to(torch.uint8), join_fields(codes, 4, self.size // 2))


@dataclass(frozen=True, eq=False, kw_only=True)
class Fp4Grid(BlockGrid):
    """The grid of MXFP4 or NVFP4. `gains` is the whole `.scale` tensor, if the weight has one."""

    row_fields = (*BlockGrid.row_fields, "rungs", "gain_indices")

    layout: Fp4Layout
    rungs: torch.Tensor
    gains: torch.Tensor | None = None
    gain_indices: torch.Tensor | None = None  # (blocks, 1)

    def under(self, gains: torch.Tensor, gain_indices: torch.Tensor) -> Self:
        """Returns the grid in which each block's scales are multiplied by the gain of its index."""
        return replace(self, gains=gains, gain_indices=gain_indices)._on(self.rungs)

    def fitted_to(self, target: torch.Tensor) -> Self:
        grid = self if self.gains is None else self._with_room(self._peaks(target), _REACH)
        return BlockGrid.fitted_to(grid, target)

    def afresh(self, target: torch.Tensor, peak: float | None) -> Self:
        grid, peaks = self, self._peaks(target)
        if peak is not None and self.gains is not None:
            gain = peak / (_TOP * self.layout.values[self.layout.top_rung]) * (1 + 1e-6)
            grid = replace(self, gains=torch.full_like(self.gains, gain or 1.0))
        holding = grid._rungs_above(peaks / _TOP)
        tried = torch.stack([holding + move for move in self.layout.moves])
        tried.clamp_(0, self.layout.top_rung)
        errors = torch.stack([grid._on(rungs).errors(target) for rungs in tried])
        grid = grid._on(at_least_error(errors, tried)[1])
        is_too_large = peaks > grid._top_scales() * _REACH
        return replace(grid, scales=grid.scales.masked_fill(is_too_large, math.inf))

    def mended(self, target: torch.Tensor, errors: torch.Tensor) -> Self:
        """Gives each sub-block a new scale if that leaves less error, or if it overflows."""
        fresh = self.afresh(target, None)
        is_kept = (errors <= fresh.errors(target)) & fresh.scales.isfinite() | (errors == 0)
        scales, rungs = (
            self.scales.where(is_kept, fresh.scales),
            self.rungs.where(is_kept, fresh.rungs),
        )
        return replace(self, scales=scales, rungs=rungs)

    def refitted(self, scales: torch.Tensor, offsets: torch.Tensor | None = None) -> Self:
        scales = scales.to("cpu", torch.float32).reshape(self.scales.shape)
        wanted, ladder = (scales / self._row_gains()).nan_to_num_(0.0), _ladder(self.layout)
        rungs = torch.bucketize(wanted, ladder[: self.layout.top_rung + 1].unfold(0, 2, 1).mean(1))
        old, new = self._on(self.rungs).scales, self._on(rungs).scales
        return self._on(rungs.where((new - scales).abs() < (old - scales).abs(), self.rungs))

    def spanning(self, least: torch.Tensor, most: torch.Tensor) -> Self:
        needed = torch.maximum(most, -least) / _TOP
        return self._on(self.rungs.where(needed <= self.scales.abs(), self._rungs_above(needed)))

    def widened(self, is_outside: torch.Tensor, least: torch.Tensor, most: torch.Tensor) -> Self:
        grid = self._with_room(torch.maximum(most, -least), _TOP)
        return BlockGrid.widened(grid, is_outside, least, most)

    def sharing(self, other: Grid) -> Grid:
        assert isinstance(other, Fp4Grid)
        if self.gains is None or other.gains is None or torch.equal(self.gains, other.gains):
            return self
        return self._with_gains(other.gains)

    def _with_room(self, peaks: torch.Tensor, position: float) -> Self:
        """Returns a grid whose top rung reaches every peak at that position, if gains can do so.

        All the gains are doubled together, which leaves old values on the grid, and means that a
        stack does not start again for each of its experts.
        """
        if self.gains is None or (peaks <= self._top_scales() * position).all():
            return self
        needed = peaks / (_TOP * self.layout.values[self.layout.top_rung])
        shortfall = (needed / self._row_gains().abs()).nan_to_num_(0.0, 0.0).amax().clamp_min(1)
        gains = self.gains * (shortfall * (1 + 1e-6)).log2().ceil().exp2()
        return self._with_gains(gains.masked_fill(gains == 0, needed.amax()))

    def _with_gains(self, gains: torch.Tensor) -> Self:
        return replace(self, gains=gains).refitted(self.scales)

    def _on(self, rungs: torch.Tensor) -> Self:
        return replace(
            self, rungs=rungs, scales=_ladder(self.layout).take(rungs) * self._row_gains()
        )

    def _row_gains(self) -> torch.Tensor:
        return torch.ones(1, 1) if self.gains is None else self.gains[self.gain_indices]

    def _top_scales(self) -> torch.Tensor:
        return self._row_gains().abs() * self.layout.values[self.layout.top_rung]

    def _rungs_above(self, sizes: torch.Tensor) -> torch.Tensor:
        """Returns the lowest rungs whose scales are at least that large, or else the top rung."""
        wanted = (sizes / self._row_gains().abs()).nan_to_num_(0.0)
        return torch.bucketize(wanted, _ladder(self.layout)[: self.layout.top_rung])

    def _peaks(self, target: torch.Tensor) -> torch.Tensor:
        return self.to_blocks(target).abs().view(torch.int32).amax((1, 3)).view(torch.float32).cpu()


@cache
def _ladder(layout: Fp4Layout) -> torch.Tensor:
    return torch.tensor(layout.values, dtype=torch.float32)


def _halved_e4m3(byte: int) -> float:
    """Returns the scale for a byte of NVFP4. llama.cpp ignores its sign, and reads NaN as zero."""
    exponent, fraction = byte >> 3 & 15, (byte & 7) / 8
    if byte == 0x7F:
        return 0.0
    return math.ldexp(1 + fraction, exponent - 8) if exponent else math.ldexp(fraction, -7)


LAYOUTS = {
    "MXFP4": Fp4Layout("MXFP4", 32, tuple(2.0 ** (n - 128) for n in range(256)), 252, (0, -1)),
    "NVFP4": Fp4Layout(
        "NVFP4", 16, tuple(map(_halved_e4m3, range(256))), 126, (0, -1, -2, 1, 3, 4)
    ),
}
