"""IQ4_NL and IQ4_XS, whose codes pick from 16 levels that lie closer together near zero."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from lorafold.deferred import torch
from lorafold.quantisation.ggml.bit_fields import halves_of, join_fields, joined, split_fields
from lorafold.quantisation.ggml.block_grid import BlockLayout, HalfScaleGrid, half_away_from_zero
from lorafold.quantisation.ggml.block_levels import BlockTable
from lorafold.quantisation.ggml.search import Trials, at_least_error
from lorafold.quantisation.ggml.two_level import TwoLevelGrid, TwoLevelType
from lorafold.quantisation.grid import QuantisedTile

_LEVELS = BlockTable((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
_STRETCHES = ((0, -124), (0, -131), (0, 117), (0, -110))
_IQ4_XS = TwoLevelType("IQ4_XS", _LEVELS, (-32, 31), _STRETCHES)


@dataclass(frozen=True, eq=False, kw_only=True)
class NonLinearGrid(HalfScaleGrid):
    """The grid of IQ4_NL."""

    def afresh(self, target: torch.Tensor, peak: float | None) -> Self:
        trials = Trials.of(target.reshape(-1, 32), _LEVELS, _STRETCHES, has_offsets=False)
        _, scales = at_least_error(trials.least_errors, trials.slopes)
        return self.refitted(half_away_from_zero(scales))


class _NonLinearLayout(BlockLayout):
    """IQ4_NL: a float16 scale and 32 codes."""

    def unpacked(self, blocks: torch.Tensor) -> QuantisedTile:
        grid = NonLinearGrid(levels=_LEVELS, scales=halves_of(blocks[:, :2]), type_name="IQ4_NL")
        return QuantisedTile(grid, split_fields(blocks[:, 2:], 4, 16))

    def packed(self, grid: NonLinearGrid, codes: torch.Tensor) -> torch.Tensor:
        return joined(grid.scales, join_fields(codes, 4, 16))


class _ExtraSmallLayout(BlockLayout):
    """IQ4_XS: the unit, the top bits and the low bits of eight multiples, and 256 codes."""

    def unpacked(self, blocks: torch.Tensor) -> QuantisedTile:
        multiples = split_fields(blocks[:, 4:8], 4, 1)
        multiples.add_(split_fields(blocks[:, 2:4], 2, 1), alpha=16)
        grid = _IQ4_XS.grid(halves_of(blocks[:, :2]), multiples.view(torch.int8)[:, None] - 32)
        return QuantisedTile(grid, split_fields(blocks[:, 8:], 4, 16))

    def packed(self, grid: TwoLevelGrid, codes: torch.Tensor) -> torch.Tensor:
        multiples = grid.multiples + 32
        fields = join_fields(multiples, 2, 1, lowest=4), join_fields(multiples, 4, 1)
        return joined(grid.units, *fields, join_fields(codes, 4, 16))


LAYOUTS = {"IQ4_NL": _NonLinearLayout(), "IQ4_XS": _ExtraSmallLayout()}
