"""Defines the grid of the K-quants and IQ4_XS, whose scales are multiples of a block's unit."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from lorafold.deferred import torch
from lorafold.quantisation.ggml.block_grid import BlockGrid, half_away_from_zero
from lorafold.quantisation.ggml.block_levels import BlockIntegers, BlockTable
from lorafold.quantisation.ggml.search import Stretch, Trials, at_least_error, larger_in_size

_HOPEFUL_SHARE = 0.8
_UNITS_TRIED = 4  # a refit tries the units that give its largest scale each of the top multiples


class TwoLevelType(NamedTuple):
    """The numbers that one type can store, and the trials of a search for its scales."""

    name: str
    levels: BlockIntegers | BlockTable
    multiples: tuple[int, int]  # the least and the greatest
    stretches: tuple[Stretch, ...]

    def grid(self, units: torch.Tensor, multiples: torch.Tensor) -> TwoLevelGrid:
        """Returns the grid that has those units and multiples, shaped as `TwoLevelGrid` says."""
        units, multiples = units.half(), multiples.to(torch.int8)
        scales, *depths = (
            multiples[:, n] * units[:, n, None].float() for n in range(units.shape[1])
        )
        return TwoLevelGrid(
            levels=self.levels,
            scales=scales,
            offsets=depths[0].neg_() if depths else None,
            type_name=self.name,
            kind=self,
            units=units,
            multiples=multiples,
        )

    def peaks(self, numbers: torch.Tensor) -> torch.Tensor:
        """Returns the number in each block that needs the largest multiple, as (blocks, 1)."""
        least, most = numbers.amin(1, keepdim=True), numbers.amax(1, keepdim=True)
        return larger_in_size(least, most) if self.multiples[0] else most.clamp_min_(0)

    @property
    def top(self) -> int:
        """The multiple that has the largest magnitude."""
        return max(self.multiples, key=abs)

    def counted(self, numbers: torch.Tensor, units: torch.Tensor) -> torch.Tensor:
        """Returns the multiples of those units that are nearest to the numbers, as floats."""
        return (numbers / units).nan_to_num_(0.0, 0.0, 0.0).round_().clamp_(*self.multiples)


@dataclass(frozen=True, eq=False, kw_only=True)
class TwoLevelGrid(BlockGrid):
    """A grid in which each sub-block's scale is a small integer times its block's float16 unit.

    A type with offsets stores their negatives, called depths here, in the same way. `units` is
    (blocks, 1 or 2) and `multiples` is (blocks, 1 or 2, sub-blocks), with the scales' first.
    """

    row_fields = (*BlockGrid.row_fields, "units", "multiples")

    kind: TwoLevelType
    units: torch.Tensor
    multiples: torch.Tensor

    def afresh(self, target: torch.Tensor, peak: float | None) -> Self:
        return self._with_new_units(self._trials(target))[0]

    def mended(self, target: torch.Tensor, errors: torch.Tensor) -> Self:
        """Gives each block the best of its old scales, other multiples, and new units as well."""
        trials = self._trials(target)
        fresh, fresh_errors = self._with_new_units(trials)
        # The old units can win only where some sub-blocks still do clearly better on them.
        has_hope = errors.minimum(fresh_errors).sum(1) < _HOPEFUL_SHARE * fresh_errors.sum(1)
        if not len(rows := has_hope.nonzero()[:, 0]):
            return self.or_better(errors, fresh, fresh_errors)
        part, old = self.rows(rows), errors[rows]
        multiples, new = part._best_multiples(trials.of_blocks(rows, old.shape[1]), part.units)
        part = part._storing(part.units, multiples.where((new < old)[:, None], part.multiples))
        errors = errors.index_copy(0, rows, old.fmin(new))
        return self.with_rows(rows, part).or_better(errors, fresh, fresh_errors)

    def refitted(self, scales: torch.Tensor, offsets: torch.Tensor | None = None) -> Self:
        """Returns the storable grid whose values are nearest to those under these numbers.

        So each offset also makes up for what rounding its scale does to the middle level. A block
        keeps its unit unless another one comes nearer.
        """
        scales = scales.to("cpu", torch.float32).reshape(self.scales.shape)
        units, multiples = self.units.clone(), self.multiples.clone()
        units[:, :1], multiples[:, 0] = self._factored(scales, 0)
        if offsets is not None and self.offsets is not None:
            excess = multiples[:, 0] * units[:, :1].float() - scales
            depths = excess * (self.levels.ends[1] / 2) - offsets.to(scales).reshape(scales.shape)
            units[:, 1:], multiples[:, 1] = self._factored(depths, 1)
        return self._storing(units, multiples)

    def spanning(self, least: torch.Tensor, most: torch.Tensor) -> Self:
        if self.offsets is None:
            units, multiples = self._covering(self.scales_reaching(least, most), 0)
            return self._storing(units, multiples[:, None])
        depth_units, depths = self._covering(least.neg().clamp_min_(0), 1)
        needed = (most + depths * depth_units.float()).clamp_min_(0) / self.levels.ends[1]
        units, multiples = self._covering(needed, 0)
        return self._storing(
            torch.cat([units, depth_units], 1), torch.stack([multiples, depths], 1)
        )

    def _storing(self, units: torch.Tensor, multiples: torch.Tensor) -> Self:
        return replace(self, **self.kind.grid(units, multiples)._by_row())

    def _trials(self, target: torch.Tensor) -> Trials:
        values = target.reshape(self.scales.numel(), -1)
        return Trials.of(values, self.levels, self.kind.stretches, self.offsets is not None)

    def _with_new_units(self, trials: Trials) -> tuple[Self, torch.Tensor]:
        """Returns the grid whose units suit the best of the trials, and a bound on its errors."""
        wanted = [trials.best_scales]
        if self.offsets is not None:
            wanted.append(trials.best_offsets(wanted[0]).neg_())
        _, *best = at_least_error(trials.least_errors, *wanted)
        peaks = torch.cat([self.kind.peaks(numbers.view(self.scales.shape)) for numbers in best], 1)
        units = half_away_from_zero(peaks / self.kind.top)
        multiples, errors = self._best_multiples(trials, units)
        return self._storing(units, multiples), errors

    def _best_multiples(
        self, trials: Trials, units: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the multiples of those units that serve best, and a bound on their errors."""
        shape, offsets = self.scales.shape, None
        spread = [own[:, None].expand(shape).flatten() for own in units.float().unbind(1)]
        counts = [self.kind.counted(trials.best_scales, spread[0])]
        scales = counts[0] * spread[0]
        if self.offsets is not None:
            counts.append(self.kind.counted(trials.best_offsets(scales), -spread[1]))
            offsets = counts[1] * -spread[1]
        errors, *best = at_least_error(trials.errors(scales, offsets), *counts)
        return torch.stack([own.view(shape) for own in best], 1).to(torch.int8), errors.view(shape)

    def _factored(self, numbers: torch.Tensor, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the units and multiples nearest to some scales (index 0) or depths (index 1)."""
        kind, old_units = self.kind, self.units[:, index].float()
        columns, old = numbers.T.contiguous(), self.multiples[:, index].T.float().contiguous()
        tops = [kind.top - math.copysign(n, kind.top) for n in range(_UNITS_TRIED)]
        starts = kind.peaks(numbers).T / numbers.new_tensor(tops)[:, None]
        counts = torch.cat([old[None], kind.counted(columns, starts[:, None])])
        fitted = (counts * columns).sum(1) / counts.square().sum(1).clamp_min_(1)
        units = torch.cat([old_units[None], fitted.half().float()])
        counts = kind.counted(columns, units[:, None])
        errors = (counts * units[:, None]).sub_(columns).square_().sum(1)
        _, best = at_least_error(errors, units)
        best = best.masked_fill(~starts[0].half().isfinite(), math.inf)[:, None]
        is_idle = (best == 0) & (old_units[:, None] == 0)  # its multiples then mean nothing
        return best, torch.where(is_idle, old.T, kind.counted(numbers, best))

    def _covering(self, needed: torch.Tensor, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns units and multiples whose products are at least as large as those needed.

        A small shortfall is met by the unit, which moves the levels far less than a multiple does.
        """
        (low, high), sizes = self.kind.multiples, needed.abs()
        old_units, old = self.units[:, index, None].float(), self.multiples[:, index].float().abs()
        signs = torch.where(old_units < 0, -1.0, 1.0) if low else torch.ones_like(old_units)
        limits = torch.where(needed * signs < 0, float(low), float(high))
        enough = (sizes / old).nan_to_num_(0.0, 0.0).amax(1, keepdim=True)
        units = enough.clamp_(old_units.abs(), old_units.abs() * (1 + 1 / high))
        units = half_away_from_zero(units.maximum((sizes / limits.abs()).amax(1, keepdim=True)))
        counts = (
            (sizes / units).nan_to_num_(0.0).sub_(1e-4).ceil_().clamp_(old).minimum(limits.abs())
        )
        return units * signs.half(), counts.copysign_(limits)
