"""Fits the codes and scales of one staged weight to its inputs, a matrix and a tile at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

from lorafold.calibration.causal.uses import StoredMatrix
from lorafold.deferred import torch
from lorafold.execution.runner import Runner
from lorafold.execution.sinks import Sink
from lorafold.execution.tasks import copies, spans
from lorafold.merging.exact import ExactWeight
from lorafold.merging.recipes import Recipe
from lorafold.merging.slice_writer import SliceWriter
from lorafold.operations.merge.staging import is_turned
from lorafold.quantisation.base import PackableWeight, QuantisedWeight
from lorafold.quantisation.fitting.inputs import LayerInputs
from lorafold.quantisation.fitting.metric import InputMetric
from lorafold.quantisation.fitting.solver import TileProblem, fitted_tile
from lorafold.quantisation.grid import QuantisedTile, codes_where
from lorafold.quantisation.scaled_grid import ScaledGrid
from lorafold.quantisation.slices import Slice
from lorafold.quantisation.transposed import TransposedStack
from lorafold.storage.tensors import LazyTensor

_TILE_ELEMENTS = {"cpu": 2**18}
_DEVICE_TILE_ELEMENTS = 2**24
_LEAST_TILE_ROWS = 128  # with fewer, the products wait for the metric to come from memory
_OLD_GRID_SLACK = 2.0  # the search starts on the base's grid unless it has so many times the error

_Slices = Sequence[Slice | None]


class MatrixInputs(NamedTuple):
    """The metric to fit a matrix under, and the held-back inputs that judge the result."""

    metric: InputMetric
    held_back: LayerInputs


class _Attempt(NamedTuple):
    """A fitted tile, packed, and what it and plain rounding add to the held-back outputs."""

    slices: _Slices | None  # None if plain rounding stays
    error: float
    plain_error: float


@dataclass(frozen=True)
class WeightFit:
    """A weight that stays quantised: its recipe, and its result under plain rounding."""

    recipe: Recipe
    plain: PackableWeight
    is_turned: bool  # both are the transpose of the weight that the network has
    device: str

    @staticmethod
    def of(recipe: Recipe, rounded: LazyTensor, device: str) -> WeightFit | None:
        """Returns the fit for a staged weight, or None if its format has no scaled grid."""
        turned = is_turned(rounded, recipe)
        if turned and isinstance(rounded, TransposedStack):
            rounded = rounded.stored
        plain = rounded.in_own_format() if isinstance(rounded, QuantisedWeight) else None
        if not isinstance(plain, PackableWeight) or not recipe.packed or not plain.count:
            return None
        is_scaled = isinstance(plain.read(plain.rows_around(range(1))).grid, ScaledGrid)
        return WeightFit(recipe, plain, turned, device) if is_scaled else None

    def write(
        self, inputs: Mapping[StoredMatrix, MatrixInputs], sink: Sink, runner: Runner
    ) -> bool:
        """Writes the weight with each matrix fitted, where that does better on held-back text.

        It returns whether any did. If none did, what it wrote is of no use.
        """
        plain, by_expert = self.plain, {matrix.expert: matrix for matrix in inputs}
        experts: list[int | None] = [None] if None in by_expert else [*range(plain.shape[0])]
        size, is_any_better = plain.count // len(experts), False
        if len(experts) > 1 and size % (plain.width * plain.tile_rows):
            return False  # some blocks lie in two experts
        keys, slices = self.recipe.outputs, list[Slice | None]()
        with ExitStack() as stack:
            specs = zip(keys, plain.output_specs(), strict=True)
            writers = [SliceWriter(sink, stack, *output) for output in specs]
            for index, expert in enumerate(experts):
                elements, matrix = range(index * size, (index + 1) * size), by_expert.get(expert)
                is_transposed = bool(matrix and matrix.is_transposed != self.is_turned)
                tiles = list(self._tiles(elements, matrix and inputs[matrix], is_transposed))
                fitted = matrix and self._fitted(inputs[matrix], is_transposed, tiles, runner)
                is_any_better |= bool(fitted)
                for tile, own in zip_longest(tiles, fitted or ()):
                    rows = plain.rows_around(tile)
                    slices = list(own or plain.pack(rows, *plain.read(rows)))
                    for writer, piece in zip(writers, slices, strict=True):
                        if piece is not None:
                            writer.write(piece, may_repeat=plain.has_tensor_scale)
            for writer in writers:
                writer.finish()
        for key, part, piece in zip(keys, plain.parts.values(), slices, strict=True):
            for task in copies(key, part) if piece is None else ():
                task.run(sink)
        return is_any_better

    def _tiles(
        self, elements: range, inputs: MatrixInputs | None, is_transposed: bool
    ) -> Iterator[range]:
        """Cuts a matrix into tiles, each of which has all the inputs of some outputs."""
        width = inputs.held_back.width if inputs else 1
        unit = math.lcm(width, self.plain.width * self.plain.tile_rows)
        wanted = _TILE_ELEMENTS.get(self.device, _DEVICE_TILE_ELEMENTS)
        count = max(1, round(len(elements) / max(wanted, _LEAST_TILE_ROWS * width)))
        step = len(elements) if is_transposed else math.ceil(len(elements) / count / unit) * unit
        return (elements[span.start : span.stop] for span in spans(len(elements), step))

    def _fitted(
        self, inputs: MatrixInputs, is_transposed: bool, tiles: list[range], runner: Runner
    ) -> list[_Slices | None]:
        """Returns a matrix's packed tiles, or nothing if no fit does better on held-back text."""
        metrics, width = [inputs.metric], inputs.held_back.width
        # New scales err at random. It is on old ones that the update itself gets lost.
        if self.recipe.updates and not self.recipe.has_new_scales:
            changes = (
                self._values(self.recipe, tile) - self._values(self.recipe.original, tile)
                for tile in tiles
            )
            update = (c.view(width, -1).T if is_transposed else c.view(-1, width) for c in changes)
            metrics.insert(0, inputs.metric.stressing(update))
        for metric in dict.fromkeys(metrics):
            attempt = partial(self._attempt, inputs._replace(metric=metric), is_transposed)
            attempts = runner.map(attempt, tiles, len)
            if sum(own.error for own in attempts) < sum(own.plain_error for own in attempts):
                return [own.slices for own in attempts]
        return []

    def _attempt(self, inputs: MatrixInputs, is_transposed: bool, elements: range) -> _Attempt:
        """Fits one tile, and measures it beside plain rounding on the held-back inputs."""
        rows = self.plain.rows_around(elements)
        plain = self._on_device(self.plain.read(rows))
        target = self._values(self.recipe, elements).view(len(rows), -1)
        problem, old = TileProblem(target, inputs.metric, is_transposed), _errors(plain, target)
        if not old.any():
            return _Attempt(None, 0.0, 0.0)
        plain_error = inputs.held_back.output_error(problem.as_matrix(old))
        grid, codes = fitted_tile(problem, self._first_grid(rows, target, plain))
        # A value that has not moved keeps its code, also where several codes stand for it.
        is_same = grid.decode(plain.codes) == grid.decode(codes)
        tile = QuantisedTile(grid, codes_where(is_same, plain.codes, codes))
        if not problem.cost(tile) < problem.cost(plain):
            return _Attempt(None, plain_error, plain_error)
        error = inputs.held_back.output_error(problem.as_matrix(_errors(tile, target)))
        return _Attempt(self.plain.pack(rows, grid, tile.codes.cpu()), error, plain_error)

    def _first_grid(self, rows: range, target: torch.Tensor, plain: QuantisedTile) -> ScaledGrid:
        """Returns the base's own grid, on which a small update leaves most values, if it serves."""
        base, grid = self.recipe.packed, plain.grid
        assert base and isinstance(grid, ScaledGrid)
        if self.recipe.has_new_scales or base.width != self.plain.width:
            return grid
        old = base.read(rows).grid
        if not isinstance(old, ScaledGrid) or old.name != grid.name:
            return grid
        if base.has_tensor_scale and old.sharing(grid) is not old:
            return grid
        if ((old.scales.float() == 0) & (grid.scales.float() != 0)).any():
            return grid
        error = _errors(QuantisedTile(old, old.nearest(target)), target).square_().sum()
        return old if error <= _OLD_GRID_SLACK * _errors(plain, target).square_().sum() else grid

    def _values(self, recipe: Recipe, elements: range) -> torch.Tensor:
        (values,) = ExactWeight.of(self.plain.name, recipe).chunks(elements, len(elements))
        return values.to(self.device, torch.float32)

    def _on_device(self, tile: QuantisedTile) -> QuantisedTile:
        return QuantisedTile(tile.grid, tile.codes.to(self.device))


def _errors(tile: QuantisedTile, target: torch.Tensor) -> torch.Tensor:
    return tile.grid.decode(tile.codes).view_as(target) - target
