"""Reads and packs ComfyUI's int8, with a scale for the tensor or for each row.

With `convrot`, each group of a row's inputs was multiplied by a Hadamard matrix before it was
rounded. That matrix is its own inverse, so the same product gives the weight back.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from lorafold.deferred import torch
from lorafold.quantisation.base import PackableWeight
from lorafold.quantisation.grid import Grid, GridSteps, QuantisedTile
from lorafold.quantisation.levels import IntegerLevels
from lorafold.quantisation.scaled_grid import ScaledGrid
from lorafold.quantisation.slices import Slice, read_slice
from lorafold.storage.tensors import LazyTensor

_GROUP_SIZES = tuple(4**power for power in range(1, 7))
_ROTATION_ERROR_STEPS = 1e-3  # more than float32 loses in rotating a value there and back


@dataclass(frozen=True, eq=False, kw_only=True)
class ComfyInt8Weight(PackableWeight):
    """A matrix of int8 codes. Its parts are the codes and the scales."""

    rotation: int  # the number of inputs that are rotated together, or 0

    @property
    def has_tensor_scale(self) -> bool:
        return self._stored_scales.count == 1

    @property
    def type_name(self) -> str:
        return "int8"

    def read(self, rows: range) -> QuantisedTile:
        scales = read_slice(self._stored_scales, self._scale_span(rows), axis=None).view(-1, 1)
        grid = ScaledGrid(levels=IntegerLevels(-128, 127), scales=scales)
        codes = read_slice(self.stored_codes, rows)
        return QuantisedTile(RotatedGrid(grid, self.rotation) if self.rotation else grid, codes)

    def pack(self, rows: range, grid: Grid, codes: torch.Tensor) -> Sequence[Slice]:
        grid = grid.rotated if isinstance(grid, RotatedGrid) else grid
        assert isinstance(grid, ScaledGrid)
        scales = Slice(grid.scales, self._scale_span(rows).start, axis=None)
        return [Slice(codes, rows.start), scales]

    @property
    def _stored_scales(self) -> LazyTensor:
        return list(self.parts.values())[1]

    def _scale_span(self, rows: range) -> range:
        return range(1) if self.has_tensor_scale else rows


@dataclass(frozen=True, eq=False)
class RotatedGrid(Grid):
    """A grid whose codes stand for rotated values, so that each code affects a group of values."""

    rotated: Grid  # the grid of the rotated values
    group_size: int

    @property
    def name(self) -> str:
        return self.rotated.name

    @property
    def is_finite(self) -> bool:
        return self.rotated.is_finite

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return self._rotate(self.rotated.decode(codes))

    def nearest(self, target: torch.Tensor) -> torch.Tensor:
        return self.rotated.nearest(self._rotate(target))

    def steps(self, target: torch.Tensor) -> GridSteps | None:
        if not (steps := self.rotated.steps(self._rotate(target))):
            return None
        whole = steps.counts.round()
        is_unmoved = (steps.counts - whole).abs_() < _ROTATION_ERROR_STEPS
        return GridSteps(
            torch.where(is_unmoved, whole, steps.counts),
            lambda counts: QuantisedTile(self, steps.settle(counts).codes),
        )

    def fitted_to(self, target: torch.Tensor) -> Grid:
        """Returns a new grid in any case, since a value may stay put while its own code moves."""
        return replace(self, rotated=self.rotated.fitted_to(self._rotate(target)))

    def afresh(self, target: torch.Tensor, peak: float | None) -> Grid:
        return replace(self, rotated=self.rotated.afresh(self._rotate(target), None))

    def _rotate(self, tile: torch.Tensor) -> torch.Tensor:
        matrix = _hadamard(self.group_size).to(tile)
        return (tile.reshape(-1, self.group_size) @ matrix).view(tile.shape)


@cache
def _hadamard(size: int) -> torch.Tensor:
    """Returns the regular Hadamard matrix of that size, a power of 4, scaled to keep lengths."""
    smallest = 0.5 - torch.eye(4, dtype=torch.float32).flip(0)
    return smallest if size == 4 else torch.kron(_hadamard(size // 4), smallest)


def int8_weight(
    name: str, parts: Mapping[str, LazyTensor], rotation: object
) -> ComfyInt8Weight | None:
    """Returns the weight, or None if its scales or its marker's size of rotation do not fit it."""
    codes, scales = parts.values()
    height, width = codes.shape
    is_by_row = scales.shape == (height, 1) and (height > 1 or rotation is None)
    if not scales.dtype.holds_weights or not (
        is_by_row or (scales.count == 1 and rotation is None)
    ):
        return None
    size = next((size for size in _GROUP_SIZES if size == rotation and not width % size), 0)
    if rotation is not None and not size:
        return None
    scheme = "ComfyUI int8"
    return ComfyInt8Weight(name=name, shape=codes.shape, scheme=scheme, parts=parts, rotation=size)
