"""Lowers the error that one tile's codes and scales cause in a layer's outputs.

The search is ADMM. One step moves free values to the target, mostly along the directions that the
inputs take. The next puts them back on a grid, whose scales follow them. What the grid could not
take is carried over, and so builds up until it changes a code. Single moves of a code cannot do as
well, since only several together cancel in the strong directions.
"""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.quantisation.fitting.metric import InputMetric
from lorafold.quantisation.grid import QuantisedTile
from lorafold.quantisation.scaled_grid import ScaledGrid, per_block

_ROUNDS = 20
_FIRST_PULL, _LAST_PULL = (
    0.25,
    1.0,
)  # how firmly free values are held to the grid; H's diagonal is 1
_OVERSHOOT = 1.4  # of each step of the free values, which speeds the search
_SCALE_STEPS = 3  # of conjugate gradients, at the end
_MOST_SCALE_CHANGE = 0.5  # in one step, so that no scale changes its sign
_TINY = 1e-30


@dataclass(frozen=True, eq=False)
class TileProblem:
    """Some whole rows of a stored matrix, with their exact values and the cost of missing them."""

    target: torch.Tensor  # in the shape of the tile's codes
    metric: InputMetric
    is_transposed: bool  # the matrix is stored as (in, out), and the tile is all of it

    def as_matrix(self, tile: torch.Tensor) -> torch.Tensor:
        """Returns values in the tile's shape as (out, in)."""
        width = len(self.metric.sizes)
        return tile.reshape(width, -1).T if self.is_transposed else tile.reshape(-1, width)

    def as_tile(self, matrix: torch.Tensor) -> torch.Tensor:
        """Undoes `as_matrix`."""
        return (matrix.T if self.is_transposed else matrix).reshape(self.target.shape)

    def times(self, errors: torch.Tensor) -> torch.Tensor:
        """Returns errors @ H, in the tile's shape."""
        return self.as_tile(self.metric.times(self.as_matrix(errors)))

    def cost(self, tile: QuantisedTile) -> float:
        """Returns the tile's error under the metric."""
        errors = tile.grid.decode(tile.codes).sub_(self.target)
        return self.times(errors).mul_(errors).sum().item()

    def importance(self) -> torch.Tensor:
        """Returns H's diagonal at each element of the tile."""
        return self.as_tile(self.metric.sizes.square().expand_as(self.as_matrix(self.target)))


def fitted_tile(problem: TileProblem, grid: ScaledGrid) -> QuantisedTile:
    """Returns a storable grid near this one, and codes, which have a low cost together.

    Rows whose target is on the grid already keep their scales. A scale that the whole tile shares
    stays as it is, since other tiles may have it too.
    """
    target, importance = problem.target, problem.importance()
    has_own_scales = grid.scales.numel() > 1
    codes = grid.nearest(target)
    values, carried = grid.decode(codes), torch.zeros_like(target)
    growth = (_LAST_PULL / _FIRST_PULL) ** (1 / (_ROUNDS - 1))
    for pull in (_FIRST_PULL * growth**number for number in range(_ROUNDS)):
        errors = problem.as_matrix((values - target).sub_(carried))
        free = problem.as_tile(problem.metric.shrunk(errors, pull)).add_(target)
        wanted = values.lerp_(free, _OVERSHOOT).add_(carried)
        codes = grid.nearest(wanted)
        values = grid.decode(codes)
        if has_own_scales:
            fit = _BlockFit(grid, codes, importance)
            grid = fit.moved(fit.solved(fit.sums((wanted - values).mul_(importance))))
            values = grid.decode(codes)
        carried = wanted.sub_(values).div_(growth)
    tile = QuantisedTile(grid, codes)
    if not has_own_scales:
        return tile
    # Coarse scales may lose more when they are rounded than the exact ones gain.
    polished = QuantisedTile(_with_best_scales(problem, _BlockFit(grid, codes, importance)), codes)
    return min(tile, polished, key=problem.cost)


class _BlockFit:
    """The weighted least squares of each block's scale and offset, for codes that are fixed.

    Changes and gradients are (1 or 2, blocks down, blocks across), with the scales' first.
    """

    def __init__(self, grid: ScaledGrid, codes: torch.Tensor, importance: torch.Tensor) -> None:
        self.grid, self.codes, self._levels = grid, codes, grid.unscaled(codes)
        moments = self.sums(self._levels * importance)
        self._spread = moments[0]
        if grid.offsets is not None:  # about its mean level, a block's scale and offset are apart
            self._mass = self._summed(importance)
            self._mean = moments[1] / self._mass
            self._spread = (moments[0] - moments[1] * self._mean).maximum(self._mass / 16)

    def sums(self, tile: torch.Tensor) -> torch.Tensor:
        """Returns each block's products of a tile with its levels, and with ones."""
        tiles = [tile * self._levels, *([] if self.grid.offsets is None else [tile])]
        return torch.stack([self._summed(own) for own in tiles])

    def solved(self, gradients: torch.Tensor) -> torch.Tensor:
        """Returns the best changes if every block is taken by itself."""
        if self.grid.offsets is None:
            return gradients / self._spread.clamp_min(_TINY)
        slopes = (gradients[0] - gradients[1] * self._mean) / self._spread
        return torch.stack([slopes, gradients[1] / self._mass - slopes * self._mean])

    def effect(self, changes: torch.Tensor) -> torch.Tensor:
        """Returns what those changes add to the tile's values."""
        blocks = self.grid.to_blocks(self._levels)
        blocks = blocks * per_block(changes[0], blocks)
        if self.grid.offsets is not None:
            blocks.add_(per_block(changes[1], blocks))
        return self.grid.from_blocks(blocks, self._levels.shape)

    def moved(self, changes: torch.Tensor) -> ScaledGrid:
        """Returns the storable grid that is nearest to the changed one, if that is finite."""
        grid, changes = self.grid, changes.cpu().nan_to_num(0.0, 0.0, 0.0)
        scales = grid.scales.float()
        limits = scales.abs() * _MOST_SCALE_CHANGE
        offsets = None if grid.offsets is None else grid.offsets.float() + changes[1]
        moved = grid.refitted(scales + changes[0].clamp(-limits, limits), offsets)
        return moved if moved.is_finite else grid

    def _summed(self, tile: torch.Tensor) -> torch.Tensor:
        blocks = self.grid.to_blocks(tile)
        if blocks.numel() > tile.numel():  # short blocks were filled up, which must not count
            places = torch.arange(blocks.numel(), device=tile.device)
            real = self.grid.from_blocks(places.view(blocks.shape), tile.shape).flatten()
            blocks = (
                tile.new_zeros(len(places)).index_copy_(0, real, tile.flatten()).view_as(blocks)
            )
        return blocks.sum((1, 3))


def _with_best_scales(problem: TileProblem, fit: _BlockFit) -> ScaledGrid:
    """Fits all scales and offsets together under the whole metric, by conjugate gradients."""
    residual = fit.sums(problem.times(problem.target - fit.grid.decode(fit.codes)))
    step = fit.solved(residual)
    changes, size = torch.zeros_like(step), (residual * step).sum()
    for _ in range(_SCALE_STEPS):
        response = fit.sums(problem.times(fit.effect(step)))
        length = size / (step * response).sum().clamp_min(_TINY)
        changes, residual = changes + length * step, residual - length * response
        ahead = fit.solved(residual)
        size, last = (residual * ahead).sum(), size
        step = ahead + step * (size / last.clamp_min(_TINY))
    return fit.moved(changes)
