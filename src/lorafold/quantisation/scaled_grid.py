"""Defines the grid of nearly every codec: fixed levels, under a scale for each block."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from lorafold.deferred import torch
from lorafold.linalg.precision import all_finite
from lorafold.quantisation.grid import Grid, GridSteps, QuantisedTile
from lorafold.quantisation.levels import IntegerLevels, Levels
from lorafold.quantisation.rounding import spacing


@dataclass(frozen=True, eq=False, kw_only=True)
class ScaledGrid(Grid):
    """A grid whose values are `scale * (level - zero_point) + offset`, block by block.

    `scales` is (blocks down, blocks across), so (rows, 1) is a scale for each row and (1, 1) is
    one for the whole tile. `offsets` and `zero_points` have that shape too, if the format has
    them. All three are on the CPU, in the types in which they are stored, and new ones get the
    same types. `block` is the rows and columns under one scale, and is needed only if the last
    blocks are cut short.

    For fixed codes, the values are linear in the scales and offsets:
    `decode(codes) == spread(scales) * unscaled(codes) + spread(offsets)`. So a least-squares fit
    can find better ones, and `refitted` accepts them.
    """

    levels: Levels
    scales: torch.Tensor
    offsets: torch.Tensor | None = None
    zero_points: torch.Tensor | None = None  # whole numbers, within the range of the levels
    block: tuple[int, int] | None = None

    def __init_subclass__(cls) -> None:
        """Keeps the quick forms of `decode` and `nearest` from bypassing a subclass's own."""
        own = vars(cls).keys()
        if "decode" in own and "decode_into" not in own:
            cls.decode_into = Grid.decode_into  # type: ignore[method-assign]
        if own & {"decode", "nearest", "positions"}:
            cls.rounds_back_to = Grid.rounds_back_to  # type: ignore[method-assign]

    @property
    def name(self) -> str:
        return self.levels.name

    @property
    def is_finite(self) -> bool:
        return all(all_finite(t.float()) for t in (self.scales, self.offsets) if t is not None)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return self.from_blocks(self._scale(self._unscaled_blocks(codes)), codes.shape)

    def decode_into(self, codes: torch.Tensor, out: torch.Tensor) -> None:
        self.levels.decode_into(codes, tile := out.view(codes.shape))
        self.put_back(self._scale(self._centre(self.to_blocks(tile))), tile)

    def rounds_back_to(self, codes: torch.Tensor) -> bool:
        """An integer comes back from a product and a quotient, but an offset may swallow it."""
        levels = self.levels
        if not isinstance(levels, IntegerLevels) or self.offsets is not None:
            return False
        least, most = (end.item() for end in torch.aminmax(codes))
        is_inside = max(levels.low, -(2**16)) <= least and most <= min(levels.high, 2**16)
        return is_inside and are_ordinary(self.scales.float())

    def nearest(self, target: torch.Tensor) -> torch.Tensor:
        return self.levels.nearest(self.positions(target))

    def steps(self, target: torch.Tensor) -> GridSteps:
        counts, codes_at = self.levels.steps(self.positions(target))
        return GridSteps(counts, lambda whole: QuantisedTile(self, codes_at(whole)))

    def positions(self, target: torch.Tensor) -> torch.Tensor:
        """Returns the target on the levels' own scale, unrounded, in a new tensor."""
        blocks = self.to_blocks(target)
        if self.offsets is not None:
            blocks = blocks - per_block(self.offsets, blocks)
        scales = per_block(self.scales, blocks)
        blocks = blocks / scales.masked_fill(scales == 0, 1.0)
        if self.zero_points is not None:
            blocks.add_(per_block(self.zero_points, blocks))
        return self.from_blocks(blocks, target.shape)

    def fitted_to(self, target: torch.Tensor) -> Grid:
        """Returns a grid in which only the blocks that cannot hold the target have new scales.

        Such a block's range grows just enough, and never shrinks. So a scale that many tiles
        share comes to hold them all.
        """
        least, most = self.extremes(target)
        low, high = self._range_of(self.levels.reach)
        is_held = (low <= least) & (most <= high)
        if is_held.all():
            return self
        low, high = self._range_of(self.levels.ends)
        grown = self._spanning(torch.minimum(low, least), torch.maximum(high, most))
        scales, offsets, zero_points = (
            None if old is None or new is None else torch.where(is_held, old.double(), new)
            for old, new in zip((self.scales, self.offsets, self.zero_points), grown, strict=True)
        )
        assert scales is not None
        grid = self.refitted(scales, offsets)
        if zero_points is None or self.zero_points is None:
            return grid
        return replace(grid, zero_points=zero_points.to(self.zero_points.dtype))

    def afresh(self, target: torch.Tensor, peak: float | None) -> Grid:
        """Returns the grid in which each block's range just spans its values."""
        least, most = self.extremes(target)
        if peak is not None:
            least, most = torch.full_like(least, -peak), torch.full_like(most, peak)
        if self.offsets is None:  # zero is then always in the range
            least, most = least.clamp_max(0), most.clamp_min(0)
        scales, offsets, zero_points = self._spanning(least, most)
        grid = self.refitted(scales, offsets)
        if zero_points is None or self.zero_points is None:
            return grid
        return replace(grid, zero_points=zero_points.to(self.zero_points.dtype))

    def closer_to(self, target: torch.Tensor, codes: torch.Tensor) -> Grid:
        """Refits each block's scale by least squares, unless it would then not hold the target.

        That is worth its time only for integers of up to 5 bits.
        """
        if not isinstance(self.levels, IntegerLevels) or self.levels.high - self.levels.low > 31:
            return self
        levels, rest = self._unscaled_blocks(codes), self.to_blocks(target - self.decode(codes))
        pulls, weights = ((levels * other).sum((1, 3)).cpu() for other in (rest, levels))
        grid = self.refitted(self.scales.float() + (pulls / weights).nan_to_num_(0.0, 0.0, 0.0))
        (least, most), (low, high) = self.extremes(target), grid._range_of(self.levels.reach)
        is_held = (low <= least) & (most <= high) & grid.scales.isfinite()
        scales = torch.where(is_held, grid.scales, self.scales)
        return self if torch.equal(scales, self.scales) else replace(self, scales=scales)

    def sharing(self, other: Grid) -> Grid:
        assert isinstance(other, ScaledGrid)
        is_same = other is self or all(
            ours is None or theirs is None or torch.equal(ours.double(), theirs.double())
            for ours, theirs in (
                (self.scales, other.scales),
                (self.offsets, other.offsets),
                (self.zero_points, other.zero_points),
            )
        )
        return self if is_same else other

    def unscaled(self, codes: torch.Tensor) -> torch.Tensor:
        """Returns what each code's scale is multiplied by, as (rows, width)."""
        return self.from_blocks(self._unscaled_blocks(codes), codes.shape)

    def spread(self, numbers: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        """Returns a tile of that shape in which each element has its own block's number."""
        blocks = self.to_blocks(numbers.new_zeros(tuple(shape)))
        return self.from_blocks(blocks + per_block(numbers, blocks), shape)

    def refitted(self, scales: torch.Tensor, offsets: torch.Tensor | None = None) -> Self:
        """Returns the grid with the storable scales and offsets that are nearest to these."""
        grid = replace(self, scales=_as_stored(scales, self.scales))
        if offsets is None or self.offsets is None:
            return grid
        return replace(grid, offsets=_as_stored(offsets, self.offsets))

    def extremes(self, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each block's least value and its greatest, on the CPU, shaped like `scales`."""
        blocks = self.to_blocks(target)
        return blocks.amin((1, 3)).cpu(), blocks.amax((1, 3)).cpu()

    def to_blocks(self, tile: torch.Tensor) -> torch.Tensor:
        """Returns a tile as (blocks down, rows, blocks across, columns), a view if possible.

        Blocks that are cut short are filled up with their last values. A format whose blocks are
        not adjacent columns, such as GPTQ with act-order, overrides this and `from_blocks`.
        """
        (height, width), (down, across) = tile.shape, self.scales.shape
        rows, columns = self.block or (height // down, width // across)
        if self.block and any(padding := (0, -width % columns, 0, -height % rows)):
            tile = torch.nn.functional.pad(tile[None], padding, "replicate")
        return tile.reshape(down, rows, across, columns)

    def from_blocks(self, blocks: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        """Returns the dense tile of that shape that `to_blocks` would turn into these blocks."""
        if blocks.numel() == math.prod(shape):
            return blocks.contiguous().view(tuple(shape))
        return blocks.flatten(2).flatten(0, 1)[: shape[0], : shape[1]].contiguous()

    def _unscaled_blocks(self, codes: torch.Tensor) -> torch.Tensor:
        return self._centre(self.to_blocks(self.levels.decode(codes)))

    def _centre(self, blocks: torch.Tensor) -> torch.Tensor:
        if self.zero_points is not None:
            blocks.sub_(per_block(self.zero_points, blocks))
        return blocks

    def _scale(self, blocks: torch.Tensor) -> torch.Tensor:
        blocks.mul_(per_block(self.scales, blocks))
        return blocks if self.offsets is None else blocks.add_(per_block(self.offsets, blocks))

    def put_back(self, blocks: torch.Tensor, tile: torch.Tensor) -> None:
        """Brings changes to a tile's blocks into the tile, unless they were a view of it."""
        if blocks.data_ptr() != tile.data_ptr():
            tile.copy_(self.from_blocks(blocks, tile.shape))

    def _range_of(self, positions: tuple[float, float]) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the lower and the higher of the values at two positions, for each block."""
        zero_points = 0 if self.zero_points is None else self.zero_points.float()
        offsets = 0 if self.offsets is None else self.offsets.float()
        first, last = (self.scales.float() * (p - zero_points) + offsets for p in positions)
        return torch.minimum(first, last), torch.maximum(first, last)

    def _spanning(
        self, least: torch.Tensor, most: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        """Returns storable scales, offsets and zero points under which blocks span those ranges."""
        (low, high), offsets = self.levels.ends, None
        least, most = least.double(), most.double()
        step = (most - least) / (high - low)
        zeros = torch.zeros_like(step) if self.zero_points is None else self.zero_points.double()
        if self.offsets is not None:
            offsets = -_rounded_up(step * (low - zeros) - least, self.offsets.dtype)
            least, most = least - offsets, most - offsets
        elif self.zero_points is not None:  # each side of zero that has values keeps a level
            zeros = (low - least / step).nan_to_num_(0.0).round_()
            zeros = zeros.clamp_(low + (least < 0).double(), high - (most > 0).double())
        above = torch.where(most > 0, most / (high - zeros), 0)
        below = torch.where(least < 0, -least / (zeros - low), 0)
        return _rounded_up(torch.maximum(above, below), self.scales.dtype), offsets, zeros


def per_block(numbers: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
    """Returns one number for each block, ready to broadcast over the result of `to_blocks`."""
    return numbers.to(blocks).reshape(numbers.shape[0], 1, -1, 1)


def are_ordinary(scales: torch.Tensor) -> bool:
    """Returns whether float32 scales are all far from zero and from overflow, and so not NaN."""
    sizes = abs(scales.numpy())
    return bool(sizes.min() > 1e-30 and sizes.max() < 1e30)


def _rounded_up(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    gaps = spacing(values, torch.finfo(dtype))
    return (values / gaps).ceil_().mul_(gaps)


def _as_stored(new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    """Casts new scales to the old ones' type, in which those that are too large are not finite."""
    if old.itemsize == 1:  # some 8-bit floats have no infinity, and saturate
        new = new.masked_fill(new.abs() > torch.finfo(old.dtype).max, math.nan)
    return new.to("cpu", old.dtype).reshape(old.shape)
