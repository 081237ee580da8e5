"""Defines what the grids of GGUF's types share, above all when a block keeps its old scales."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

from lorafold.deferred import torch
from lorafold.quantisation.ggml.block_levels import BlockIntegers, BlockTable
from lorafold.quantisation.grid import GridSteps, QuantisedTile
from lorafold.quantisation.rounding import spacing
from lorafold.quantisation.scaled_grid import ScaledGrid, per_block

# Values that lie anywhere between their levels have a squared error of 1/12 of a step's square. A
# search for new scales seldom gets below this share of that, so a block with less is left alone.
_SEARCHED_SHARE = 0.6
_SPAN_IN_RMS = 4.0  # the usual distance between a sub-block's extremes
_NEARLY_ALL = 0.9  # above this share of misfits, it is quicker to search all blocks than to pick
_SLACK = 1e-3  # the share of a level by which a value may pass the last one and count as held


class BlockLayout(ABC):
    """The way in which one of GGUF's types stores a grid and its codes in blocks of bytes."""

    @abstractmethod
    def unpacked(self, blocks: torch.Tensor) -> QuantisedTile:
        """Splits stored blocks, which are (blocks, bytes), into their grid and their codes."""

    @abstractmethod
    def packed(self, grid: Any, codes: torch.Tensor) -> torch.Tensor:
        """Joins a grid of the kind that `unpacked` gives, and its codes, into stored blocks."""


class BlocksAsRead(NamedTuple):
    """Some blocks as the base stores them."""

    grid: BlockGrid
    codes: torch.Tensor

    def unmoved(self, target: torch.Tensor) -> torch.Tensor:
        """Returns the indices of the blocks whose values are still those of the target."""
        grid, codes = self
        if target.numel() != codes.numel():
            return torch.empty(0, dtype=torch.int64)
        # A block's first value rules out nearly all of those that have moved.
        blocks, size = target.reshape(codes.shape), codes.shape[1] // grid.scales.shape[1]
        rows = (grid.decode(codes[:, ::size])[:, 0] == blocks[:, 0].cpu()).nonzero()[:, 0]
        return self.under(grid, rows, blocks)

    def under(self, grid: BlockGrid, rows: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
        """Returns those of the indices at which the old codes give `blocks` under that grid."""
        if not len(rows):
            return rows
        values = grid.rows(rows).decode(self.codes.index_select(0, rows))
        moves = values.sub_(blocks.index_select(0, rows.to(blocks.device)).cpu())
        return rows[moves.abs_().amax(1) == 0]


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockGrid(ScaledGrid):
    """The grid of some GGUF blocks, each of which is a row of one or more sub-blocks.

    `scales` and `offsets` are (blocks, sub-blocks). `errors` are sums of squares in that shape.
    """

    row_fields: ClassVar[tuple[str, ...]] = ("scales", "offsets")  # those with a row for each block

    levels: BlockIntegers | BlockTable
    type_name: str
    as_read: BlocksAsRead | None = None

    @property
    def name(self) -> str:
        return self.type_name

    @abstractmethod
    def afresh(self, target: torch.Tensor, peak: float | None) -> Self: ...

    @abstractmethod
    def spanning(self, least: torch.Tensor, most: torch.Tensor) -> Self:
        """Returns a grid close to this one, in which each sub-block's range includes those two."""

    def to_blocks(self, tile: torch.Tensor) -> torch.Tensor:
        return tile.reshape(len(self.scales), 1, self.scales.shape[1], -1)

    def nearest(self, target: torch.Tensor) -> torch.Tensor:
        return self.keeping_unmoved(super().nearest(target), target)

    def keeping_unmoved(self, codes: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """Gives the blocks that have not moved their old codes, though others may mean the same."""
        if self.as_read and len(rows := self.as_read.unmoved(target)):
            old = self.as_read.codes
            rows = self.as_read.under(self, rows, target.reshape(old.shape))
            codes.view(old.shape)[rows] = old.index_select(0, rows).to(codes)
        return codes

    def closer_to(self, target: torch.Tensor, codes: torch.Tensor) -> Self:
        """Keeps the scales. For Q4_0, a refit measured worse than llama.cpp's own choice."""
        return self

    def fitted_to(self, target: torch.Tensor) -> Self:
        """Returns the grid in which each block that no longer fits has the best scales found.

        A block no longer fits if a value has left its range, or if the old scales leave more error
        than new ones usually would. It still keeps them if nothing is better.
        """
        target = target.reshape(len(self.scales), -1)
        positions, (low, high) = self.positions(target), self.levels.reach
        is_outside = ((positions.amin(1) < low) | (positions.amax(1) > high)).cpu()
        errors = self._errors_at(positions, target)
        is_flat = ((self.scales == 0) & (errors > 0)).any(1)
        is_misfit = is_outside | is_flat | (errors.sum(1) > self._searched_errors(target))
        if not len(rows := is_misfit.nonzero()[:, 0]):
            return self
        if len(rows) > _NEARLY_ALL * len(target):  # a block that has no error keeps its scales
            return self.mended(target, errors.mul_(is_misfit[:, None]))
        values = target.index_select(0, rows.to(target.device))
        return self.with_rows(rows, self.rows(rows).mended(values, errors[rows]))

    def mended(self, target: torch.Tensor, errors: torch.Tensor) -> Self:
        """Returns the grid in which each block has new scales, if they leave less than `errors`."""
        fresh = self.afresh(target, None)
        return self.or_better(errors, fresh, fresh.errors(target))

    def or_better(self, errors: torch.Tensor, rival: Self, rival_errors: torch.Tensor) -> Self:
        """Returns the grid that takes from a rival each block in which that has less error.

        A block whose new scales overflow is taken too, so that it is refused and not clipped.
        """
        ours, theirs = errors.sum(1), rival_errors.sum(1).nan_to_num_(-1.0, -1.0)
        return self.mixed((theirs < ours) & (ours != 0), rival)

    def steps(self, target: torch.Tensor) -> GridSteps:
        """Counts steps on a grid that is widened to hold every value, since clipping is biased."""
        grid, (least, most) = self, self.extremes(target)
        low, high = self._range_of((self.levels.ends[0] - _SLACK, self.levels.ends[1] + _SLACK))
        if (is_outside := ((least < low) | (most > high)).any(1)).any():
            grid = self.widened(is_outside, least, most)
        return grid.steps_at(grid.positions(target), target)

    def steps_at(self, positions: torch.Tensor, target: torch.Tensor) -> GridSteps:
        """Returns the steps for a target that has those positions on this grid."""
        counts, codes_at = self.levels.steps(positions)
        return GridSteps(
            counts, lambda whole: QuantisedTile(self, self.keeping_unmoved(codes_at(whole), target))
        )

    def widened(self, is_outside: torch.Tensor, least: torch.Tensor, most: torch.Tensor) -> Self:
        """Returns the grid in which the marked blocks span those extremes."""
        return self.mixed(is_outside, self.spanning(least, most))

    def errors(self, target: torch.Tensor) -> torch.Tensor:
        """Returns the squared error that rounding to nearest leaves in each sub-block."""
        return self._errors_at(self.positions(target), target)

    def scales_reaching(self, least: torch.Tensor, most: torch.Tensor) -> torch.Tensor:
        """Returns the smallest scales of the old signs that reach those values without offsets."""
        (low, high), signs = self.levels.ends, 1 - 2 * (self.scales < 0).float()
        ends = torch.stack([least * signs, most * signs])
        return torch.maximum(ends.amin(0) / low, ends.amax(0) / high).mul_(signs)

    def rows(self, rows: torch.Tensor) -> Self:
        """Returns the grid of the blocks that have those indices."""
        changes = {name: own.index_select(0, rows) for name, own in self._by_row().items()}
        return replace(self, **changes, as_read=None)

    def with_rows(self, rows: torch.Tensor, part: Self) -> Self:
        """Returns the grid in which the blocks that have those indices are `part`'s."""
        own, theirs = self._by_row(), part._by_row()
        changes: dict[str, Any] = {n: own[n].index_copy(0, rows, theirs[n]) for n in own}
        return replace(self, **changes)

    def mixed(self, is_taken: torch.Tensor, other: Self) -> Self:
        """Returns the grid that has another's blocks where they are marked, or else this one."""
        rows = is_taken.nonzero()[:, 0]
        return self.with_rows(rows, other.rows(rows)) if len(rows) else self

    def _by_row(self) -> dict[str, Any]:
        return {name: own for name in self.row_fields if (own := getattr(self, name)) is not None}

    def _errors_at(self, positions: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """Follows `decode` step by step, so that a value that has not moved has no error at all."""
        blocks = self.to_blocks(self.levels.snapped(positions))
        blocks.mul_(per_block(self.scales, blocks))
        if self.offsets is not None:
            blocks.add_(per_block(self.offsets, blocks))
        misses = blocks.sub_(self.to_blocks(target)).view(self.scales.numel(), -1)
        return (
            misses.mul_(misses).mv(misses.new_ones(misses.shape[1])).view(self.scales.shape).cpu()
        )

    def _searched_errors(self, target: torch.Tensor) -> torch.Tensor:
        """Returns about the least error that new scales would leave in each block."""
        low, high = self.levels.ends
        old_spans = self.scales.float().square().mean(1) * (target.shape[1] * (high - low) ** 2)
        new_spans = torch.linalg.vector_norm(target, dim=1).mul_(_SPAN_IN_RMS).square_().cpu()
        share = _SEARCHED_SHARE / 12 / self.levels.step_count**2
        return torch.minimum(old_spans, new_spans).mul_(share)


@dataclass(frozen=True, eq=False, kw_only=True)
class HalfScaleGrid(BlockGrid, ABC):
    """A grid with one float16 scale for each block, and perhaps a float16 offset."""

    def spanning(self, least: torch.Tensor, most: torch.Tensor) -> Self:
        if self.offsets is None:
            needed = self.scales_reaching(least, most)
            scales = torch.maximum(needed.abs(), self.scales.abs()).copysign_(needed)
            return self.refitted(half_away_from_zero(scales))
        lowest = torch.minimum(least, self.offsets)
        gaps = spacing(lowest, torch.finfo(torch.float16))
        offsets = (lowest / gaps).floor_().mul_(gaps)
        scales = torch.maximum((most - offsets) / self.levels.ends[1], self.scales)
        return self.refitted(half_away_from_zero(scales), offsets)


def half_away_from_zero(values: torch.Tensor) -> torch.Tensor:
    """Returns the nearest float16 numbers that are at least as large, so none becomes zero."""
    gaps = spacing(values, torch.finfo(torch.float16))
    return (values.abs() / gaps).ceil_().mul_(gaps).copysign_(values).half()
