"""Q8_0, Q4_0, Q4_1, Q5_0 and Q5_1, which are 32 integers under a float16 scale.

New scales come from the formulas of llama.cpp's reference quantiser.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from lorafold.deferred import torch
from lorafold.quantisation.ggml.bit_fields import halves_of, join_fields, joined, split_fields
from lorafold.quantisation.ggml.block_grid import BlockLayout, HalfScaleGrid
from lorafold.quantisation.ggml.block_levels import BlockIntegers
from lorafold.quantisation.grid import GridSteps, QuantisedTile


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
        if self.bits == 8:
            codes = blocks[:, 2:].contiguous().view(torch.int8)
            if codes.amin() == -128:  # llama.cpp never writes this code, but it does read it
                grid = replace(grid, levels=BlockIntegers(-128, 127))
            return QuantisedTile(grid, codes)
        codes = split_fields(blocks[:, -16:], 4, 16)
        if self.bits == 5:
            codes.add_(split_fields(blocks[:, -20:-16], 1, 1), alpha=16)
        return QuantisedTile(grid, codes.view(torch.int8).add_(self.levels.low))

    def packed(self, grid: SimpleGrid, codes: torch.Tensor) -> torch.Tensor:
        halves = [numbers for numbers in (grid.scales, grid.offsets) if numbers is not None]
        codes = codes.reshape(-1, 32)
        if self.bits == 8:
            return joined(*halves, codes)
        codes = codes - self.levels.low
        fifths = [join_fields(codes, 1, 1, lowest=4)] if self.bits == 5 else []
        return joined(*halves, *fifths, join_fields(codes, 4, 16))

    def holding(self, target: torch.Tensor) -> SimpleGrid:
        """Returns the grid whose ends are each block's extremes."""
        blocks, offsets = target.reshape(-1, 32), None
        if self.bits == 8:  # magnitudes are in the same order as their bits, which compare faster
            peaks = blocks.abs().view(torch.int32).amax(1, keepdim=True)
            scales = peaks.view(torch.float32).div_(127)
        elif self.has_offset:
            offsets = blocks.amin(1, keepdim=True)
            scales = (blocks.amax(1, keepdim=True) - offsets) / blocks.new_tensor(self.levels.high)
        else:  # the largest magnitude gets the lowest code, whatever its sign
            scales = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / self.levels.low
        grid = self._grid(scales.half().cpu(), None if offsets is None else offsets.half().cpu())
        return replace(grid, unrounded=(scales, offsets))

    def _grid(self, scales: torch.Tensor, offsets: torch.Tensor | None) -> SimpleGrid:
        return SimpleGrid(
            levels=self.levels, scales=scales, offsets=offsets, type_name=self.name, layout=self
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class SimpleGrid(HalfScaleGrid):
    """The grid of Q8_0, or of a Q4 or Q5 type.

    llama.cpp chooses codes before it rounds the scales and offsets to float16. To give the same
    bytes, a grid that was made afresh keeps them in float32 too, as `unrounded`.
    """

    layout: SimpleLayout
    unrounded: tuple[torch.Tensor, torch.Tensor | None] | None = None

    def afresh(self, target: torch.Tensor, peak: float | None) -> Self:
        grid = self.layout.holding(target)
        assert isinstance(grid, type(self))
        return grid

    def fitted_to(self, target: torch.Tensor) -> Self:
        """Returns the grid in which a block has a new scale only if that leaves less error."""
        return self.mended(target, self.errors(target))

    def with_rows(self, rows: torch.Tensor, part: Self) -> Self:
        return replace(super().with_rows(rows, part), unrounded=None)

    def refitted(self, scales: torch.Tensor, offsets: torch.Tensor | None = None) -> Self:
        return replace(super().refitted(scales, offsets), unrounded=None)

    def nearest(self, target: torch.Tensor) -> torch.Tensor:
        if not self.unrounded:
            return super().nearest(target)
        if self.layout.bits == 8:
            return self._in_scales(target).round_().to(torch.int8)
        whole = self._in_scales(target).add_(0.5 - (low := self.layout.levels.low)).trunc_()
        return self.levels.nearest(whole.add_(low))

    def steps(self, target: torch.Tensor) -> GridSteps:
        if not self.unrounded or self.layout.bits < 8:
            return super().steps(target)
        counts, codes_at = self.levels.steps(self._in_scales(target))
        return GridSteps(counts, lambda whole: QuantisedTile(self, codes_at(whole)))

    def _in_scales(self, target: torch.Tensor) -> torch.Tensor:
        """Returns the target less its unrounded offsets, over its unrounded scales."""
        assert self.unrounded
        (scales, offsets), blocks = self.unrounded, target.reshape(-1, 32)
        blocks = blocks if offsets is None else blocks - offsets
        return (blocks * scales.reciprocal().nan_to_num_(0.0, 0.0, 0.0)).view(target.shape)


Q8_0 = SimpleLayout("Q8_0", 8, has_offset=False)
LAYOUTS = {
    layout.name: layout
    for layout in (
        Q8_0,
        SimpleLayout("Q4_0", 4, has_offset=False),
        SimpleLayout("Q4_1", 4, has_offset=True),
        SimpleLayout("Q5_0", 5, has_offset=False),
        SimpleLayout("Q5_1", 5, has_offset=True),
    )
}
