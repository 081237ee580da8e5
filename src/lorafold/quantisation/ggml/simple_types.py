"""Q8_0, Q4_0, Q4_1, Q5_0 and Q5_1, which are 32 integers under a float16 scale.

New scales come from the formulas of llama.cpp's reference quantiser. Q8_0's bytes are laid out
in `q8`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from lorafold.deferred import torch
from lorafold.quantisation.ggml.bit_fields import halves_of, join_fields, joined, split_fields
from lorafold.quantisation.ggml.block_grid import BlockLayout, HalfScaleGrid
from lorafold.quantisation.ggml.block_levels import BlockIntegers
from lorafold.quantisation.ggml.search import larger_in_size
from lorafold.quantisation.grid import GridSteps, QuantisedTile
from lorafold.quantisation.scratch import scratch_like


@dataclass(frozen=True)
class SimpleLayout(BlockLayout):
    """A float16 scale, perhaps a float16 offset, any fifth bits of the codes, and the codes."""

    name: str
    bits: int
    has_offset: bool

    @property
    def levels(self) -> BlockIntegers:
        """The integers that the codes stand for."""
        if self.has_offset:
            return BlockIntegers(0, 2**self.bits - 1)
        half = 2 ** (self.bits - 1)
        return BlockIntegers(max(-half, -127), half - 1)

    def unpacked(self, blocks: torch.Tensor) -> QuantisedTile:
        offsets = halves_of(blocks[:, 2:4]) if self.has_offset else None
        grid = self._grid(halves_of(blocks[:, :2]), offsets)
        codes = split_fields(blocks[:, -16:], 4, 16)
        if self.bits == 5:
            codes.add_(split_fields(blocks[:, -20:-16], 1, 1), alpha=16)
        return QuantisedTile(grid, codes.view(torch.int8).add_(self.levels.low))

    def packed(self, grid: SimpleGrid, codes: torch.Tensor) -> torch.Tensor:
        halves = [numbers for numbers in (grid.scales, grid.offsets) if numbers is not None]
        codes = codes.reshape(-1, 32) - self.levels.low
        fifths = [join_fields(codes, 1, 1, lowest=4)] if self.bits == 5 else []
        return joined(*halves, *fifths, join_fields(codes, 4, 16))

    def holding(self, target: torch.Tensor) -> SimpleGrid:
        """Returns the grid whose ends are each block's extremes."""
        blocks, offsets = target.reshape(-1, 32), None
        if self.bits == 8:  # magnitudes are in the same order as their bits, which compare faster
            sizes = torch.abs(blocks, out=scratch_like(blocks, blocks.dtype))
            peaks = sizes.view(torch.int32).amax(1, keepdim=True)
            scales = peaks.view(torch.float32).div_(127)
        elif self.has_offset:
            offsets = blocks.amin(1, keepdim=True)
            scales = (blocks.amax(1, keepdim=True) - offsets) / blocks.new_tensor(self.levels.high)
        else:  # the largest magnitude gets the lowest code, whatever its sign
            scales = _peaks(blocks) / self.levels.low
        grid = self._grid(scales.half().cpu(), None if offsets is None else offsets.half().cpu())
        return replace(grid, unrounded=(scales, offsets))

    def _grid(self, scales: torch.Tensor, offsets: torch.Tensor | None) -> SimpleGrid:
        return SimpleGrid(
            levels=self.levels, scales=scales, offsets=offsets, type_name=self.name, layout=self
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class SimpleGrid(HalfScaleGrid):
    """The grid of Q8_0, or of a Q4 or Q5 type, in which every block that moves gets a new scale.

    llama.cpp chooses codes before it rounds the scales and offsets to float16. To give the same
    bytes, a grid that was made afresh keeps them in float32 too, as `unrounded`.
    """

    layout: SimpleLayout
    unrounded: tuple[torch.Tensor, torch.Tensor | None] | None = None

    def afresh(self, target: torch.Tensor, peak: float | None) -> SimpleGrid:
        return self.layout.holding(target)

    def fitted_to(self, target: torch.Tensor) -> SimpleGrid:
        """Returns llama.cpp's grid for the target, except in blocks that have not moved."""
        fresh = replace(self.afresh(target, None), as_read=self.as_read)
        if not self.as_read or not len(rows := self.as_read.unmoved(target)):
            return fresh
        old = self.as_read.grid.rows(rows)
        assert fresh.unrounded and isinstance(old, SimpleGrid)
        for exact, stored in zip(fresh.unrounded, (old.scales, old.offsets), strict=True):
            if exact is not None and stored is not None:
                exact[rows] = stored.to(exact)
        return fresh.with_rows(rows, old)

    def shortcut(
        self, target: torch.Tensor, old_codes: torch.Tensor | None
    ) -> QuantisedTile | None:
        """Makes every block afresh if all have moved. Finite scales imply a finite target."""
        if self.as_read and len(self.as_read.unmoved(target)):
            return None
        fresh = self.layout.holding(target)
        return QuantisedTile(fresh, fresh.nearest(target)) if fresh.is_finite else None

    def refitted(self, scales: torch.Tensor, offsets: torch.Tensor | None = None) -> Self:
        return replace(super().refitted(scales, offsets), unrounded=None)

    def nearest(self, target: torch.Tensor) -> torch.Tensor:
        if not self.unrounded:
            return super().nearest(target)
        positions = self._in_scales(target, scratch_like(target, target.dtype))
        if self.layout.bits == 8:
            return self.keeping_unmoved(positions.round_().to(torch.int8), target)
        low, high = self.layout.levels.low, self.layout.levels.high
        # The cast truncates, as llama.cpp does, in a tenth of the time of `trunc`.
        codes = positions.add_(0.5 - low).clamp_(0, high - low).to(torch.int8)
        return self.keeping_unmoved(codes.add_(low), target)

    def steps(self, target: torch.Tensor) -> GridSteps:
        if not self.unrounded:
            return super().steps(target)
        if self.layout.bits == 8:
            return self.steps_at(self._in_scales(target, target.new_empty(target.shape)), target)
        # With so few levels, steps are counted from the nearest value as it will be decoded.
        near, gaps = self.decode(self.nearest(target)), self.scales.to(target).abs()

        def settle(moves: torch.Tensor) -> QuantisedTile:
            low, high = near.amin(1, keepdim=True), near.amax(1, keepdim=True)
            values = moves.mul_(gaps).add_(near).clamp_(low, high)
            grid = self.fitted_to(values)
            return QuantisedTile(grid, grid.nearest(values))

        return GridSteps(((target - near) / gaps).nan_to_num_(0.0, 0.0, 0.0), settle)

    def _in_scales(self, target: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        """Returns, in `out`, the target less its unrounded offsets, over its unrounded scales."""
        assert self.unrounded
        (scales, offsets), blocks = self.unrounded, target.reshape(-1, 32)
        if offsets is not None:
            blocks = torch.sub(blocks, offsets, out=out.view(-1, 32))
        torch.mul(blocks, scales.reciprocal().nan_to_num_(0.0, 0.0, 0.0), out=out.view(-1, 32))
        return out


def _peaks(blocks: torch.Tensor) -> torch.Tensor:
    """Returns each block's first value of the largest magnitude. Only ties need `argmax`."""
    least, most = blocks.amin(1, keepdim=True), blocks.amax(1, keepdim=True)
    peaks, ties = larger_in_size(least, most), (least == -most).nonzero()[:, 0]
    tied = blocks.index_select(0, ties)
    return peaks.index_copy_(0, ties, tied.gather(1, tied.abs().argmax(1, keepdim=True)))


LAYOUTS = {
    layout.name: layout
    for layout in (
        SimpleLayout("Q4_0", 4, has_offset=False),
        SimpleLayout("Q4_1", 4, has_offset=True),
        SimpleLayout("Q5_0", 5, has_offset=False),
        SimpleLayout("Q5_1", 5, has_offset=True),
    )
}
