"""Searches for the scale and the offset that leave the least squared error in each sub-block.

Each trial stretches a sub-block over the levels in its own way, which fixes its codes. For fixed
codes the error is a parabola in the scale and the offset. So after one pass over the values for
each trial, the error of any storable scale is known without another.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from lorafold.deferred import torch
from lorafold.quantisation.ggml.block_levels import BlockIntegers, BlockTable

# The positions, on the levels' scale, that a sub-block's two ends get. With offsets these are its
# least value and its greatest, and must round to levels without being clipped. Without offsets,
# they are zero and the value of the largest magnitude.
Stretch = tuple[float, float]

_TINY = 1e-30
_COLUMNS = 128  # few enough that turning them stays within a core's cache
_INDEX_MASK = 31  # there are at most 32 trials


@dataclass(frozen=True)
class Trials:
    """The least-squares fits of some sub-blocks under each trial's codes, as (trials, sub-blocks).

    The means are None if the type has no offsets. Offsets are never positive.
    """

    size: int  # the number of values in a sub-block
    slopes: torch.Tensor  # the best scales, if the offsets are free
    least_errors: torch.Tensor  # the errors at those
    curvatures: torch.Tensor  # the sums of the squared levels, about their mean if there is one
    mean_levels: torch.Tensor | None = None
    mean_values: torch.Tensor | None = None

    @staticmethod
    def of(
        values: torch.Tensor,
        levels: BlockIntegers | BlockTable,
        stretches: Sequence[Stretch],
        has_offsets: bool,
    ) -> Trials:
        """Makes the trials for values that are (sub-blocks, size)."""
        # With sub-blocks side by side as columns, torch vectorises every step across them.
        count, size = values.shape
        columns = values.reshape(-1, math.gcd(count, _COLUMNS), size).mT
        units = columns.clone(memory_format=torch.contiguous_format)
        least, most = units.amin(1), units.amax(1)
        if has_offsets:
            spans = most - least.clamp_max_(0)
            units.sub_(least[:, None])
        else:
            spans = larger_in_size(least, most)
        units.mul_(spans.reciprocal().nan_to_num_(0.0, 0.0, 0.0)[:, None])
        spare, positions = torch.empty_like(units), torch.empty_like(units)
        totals = units.new_empty(3, len(stretches), *spans.shape)
        for (first, last), sums, squares, products in zip(stretches, *totals, strict=True):
            torch.add(units.new_tensor(first), units, alpha=last - first, out=positions)
            snapped = positions.round_() if has_offsets else levels.snapped(positions)
            if has_offsets:
                torch.sum(snapped, 1, out=sums)
            torch.sum(torch.mul(snapped, units, out=spare), 1, out=products)
            torch.sum(snapped.mul_(snapped), 1, out=squares)
        (sums, squares, products), spans, means = totals.flatten(2), spans.flatten(), []
        energies = torch.mul(units, units, out=spare).sum(1).flatten()
        if has_offsets:
            mean_units, mean_levels = units.sum(1).flatten() / size, sums / size
            energies.addcmul_(mean_units, mean_units, value=-size)
            squares.addcmul_(sums, mean_levels, value=-1)
            products.addcmul_(sums, mean_units, value=-1)
            means = [mean_levels.cpu(), least.flatten().addcmul(mean_units, spans).cpu()]
        slopes = products / squares.clamp_min(0.5)  # anything less means that all codes are equal
        errors = energies.addcmul(slopes, products, value=-1).clamp_min_(0).mul_(spans.square())
        return Trials(size, slopes.mul_(spans).cpu(), errors.cpu(), squares.cpu(), *means)

    def of_blocks(self, rows: torch.Tensor, across: int) -> Trials:
        """Returns the trials of some blocks, each of which has that many sub-blocks."""
        fields = self.slopes, self.least_errors, self.curvatures, self.mean_levels, self.mean_values
        blocks = (own.unflatten(-1, (-1, across)) for own in fields if own is not None)
        return Trials(self.size, *(own.index_select(-2, rows).flatten(-2) for own in blocks))

    @cached_property
    def best_scales(self) -> torch.Tensor:
        """Each trial's best scale, given that its offset cannot be positive."""
        if self.mean_levels is None:
            return self.slopes
        weights = self.mean_levels * self.size
        curvatures = self.curvatures.addcmul(weights, self.mean_levels).clamp_min_(_TINY)
        excess = self.best_offsets(self.slopes).clamp_min_(0)
        return self.slopes.addcdiv(excess.mul_(weights), curvatures)

    def best_offsets(self, scales: torch.Tensor) -> torch.Tensor:
        """Returns each trial's best offset under those scales, whatever its sign."""
        assert self.mean_levels is not None and self.mean_values is not None
        return self.mean_values.addcmul(scales, self.mean_levels, value=-1)

    def errors(self, scales: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
        """Returns the error that each trial's codes leave under those scales and offsets."""
        errors = self.least_errors.addcmul((scales - self.slopes).square_(), self.curvatures)
        if offsets is None:
            return errors
        misses = self.best_offsets(scales).sub_(offsets)
        return errors.addcmul_(misses, misses, value=self.size)


def at_least_error(errors: torch.Tensor, *others: torch.Tensor) -> list[torch.Tensor]:
    """Returns `errors`, and each of the others, at the index of axis 0 that has the least error.

    The first wins a tie. Errors are not negative, so they are in the same order as their bits. The
    index takes the place of the lowest bits, which is several times as fast as `argmin`.
    """
    indices = torch.arange(len(errors), dtype=torch.int32).view(-1, *[1] * (errors.ndim - 1))
    keys = (errors.view(torch.int32) & (2**31 - 1 - _INDEX_MASK)).bitwise_or_(indices)
    best = keys.amin(0, keepdim=True).bitwise_and_(_INDEX_MASK).long()
    return [numbers.gather(0, best)[0] for numbers in (errors, *others)]


def larger_in_size(least: torch.Tensor, most: torch.Tensor) -> torch.Tensor:
    """Returns whichever of each two extremes has the larger magnitude, with its sign."""
    return torch.maximum(most, -least).copysign_(least + most)
