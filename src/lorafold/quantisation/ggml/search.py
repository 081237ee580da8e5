"""Searches for the scale and the offset that leave the least squared error in each sub-block.

Each trial stretches a sub-block over the levels in its own way, which fixes its codes. For fixed
codes the error is a parabola in the scale and the offset. So after one pass over the values for
each trial, the error of any storable scale is known without another.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.quantisation.ggml.block_levels import BlockIntegers, BlockTable

# The positions, on the levels' scale, that a sub-block's two ends get. With offsets these are its
# least value and its greatest. Without, they are zero and the value of the largest magnitude.
Stretch = tuple[float, float]

_TINY = 1e-30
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
        # With a sub-block in each column, torch vectorises every step across the sub-blocks.
        units, size = values.T.clone(memory_format=torch.contiguous_format), values.shape[1]
        least, most = units.amin(0), units.amax(0)
        if has_offsets:
            spans = most - least.clamp_max_(0)
            units.sub_(least)
        else:
            spans = larger_in_size(least, most)
        units.mul_(spans.reciprocal().nan_to_num_(0.0, 0.0, 0.0))
        ones, spare, positions = units.new_ones(size), *units.new_empty(2, *units.shape)
        sums, squares, products = units.new_empty(3, len(stretches), len(spans))
        for trial, (first, last) in enumerate(stretches):
            torch.add(units.new_tensor(first), units, alpha=last - first, out=positions)
            snapped = levels.snapped(positions)
            if has_offsets:
                torch.mv(snapped.T, ones, out=sums[trial])
            torch.mv(torch.mul(snapped, units, out=spare).T, ones, out=products[trial])
            torch.mv(snapped.mul_(snapped).T, ones, out=squares[trial])
        energies, means = torch.mul(units, units, out=spare).T.mv(ones), []
        if has_offsets:
            mean_units, mean_levels = units.T.mv(ones) / size, sums / size
            energies.addcmul_(mean_units, mean_units, value=-size)
            squares.addcmul_(sums, mean_levels, value=-1)
            products.addcmul_(sums, mean_units, value=-1)
            means = [mean_levels.cpu(), least.addcmul(mean_units, spans).cpu()]
        slopes = products / squares.clamp_min(0.5)  # anything less means that all codes are equal
        errors = energies.addcmul(slopes, products, value=-1).clamp_min_(0).mul_(spans.square())
        return Trials(size, slopes.mul_(spans).cpu(), errors.cpu(), squares.cpu(), *means)

    def best_scales(self) -> torch.Tensor:
        """Returns each trial's best scale, given that its offset cannot be positive."""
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
