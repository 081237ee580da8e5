"""Turns recipes into tasks, each of which computes, rounds and writes a range of one tensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache

from lorafold.deferred import torch
from lorafold.errors import OutputError
from lorafold.execution.sinks import Sink
from lorafold.execution.tasks import Measured, Task, copies
from lorafold.linalg.precision import Precision
from lorafold.merging.recipes import Recipe, Tile, tile_limit
from lorafold.merging.rounding_loss import RoundingStats
from lorafold.merging.slice_writer import SliceWriter
from lorafold.methods.matrices import not_finite
from lorafold.quantisation.grid import Grid, QuantisedTile
from lorafold.quantisation.rounding import (
    FloatGrid,
    NotFiniteError,
    Rounding,
    TileOverflowError,
    require_finite,
    round_tile,
    seeded,
)
from lorafold.quantisation.slices import Slice
from lorafold.storage.buffers import new_buffer
from lorafold.storage.dtypes import DTYPES
from lorafold.storage.tensors import LazyTensor

_MEASURED_ELEMENTS = 2**25  # in a larger merge, rounding is measured on a sample of about this many


class MergeTasks:
    """The maker of a merge's tasks, which returns those for an output tensor given its key."""

    def __init__(self, recipes: Mapping[str, Recipe], rounding: Rounding, device: str) -> None:
        self.recipes, self.rounding, self.device = recipes, rounding, device
        updated = sum(recipe.spec.count for recipe in recipes.values() if recipe.updates)
        self.sample_share = _MEASURED_ELEMENTS / max(updated, 1)

    def __call__(self, name: str) -> list[Task]:
        recipe = self.recipes[name]
        if recipe.written_by:
            return []
        if recipe.is_copy:
            return copies(name, recipe.source)
        return [
            MergeTask(
                name=name,
                recipe=recipe,
                elements=span,
                rounding=self.rounding,
                device=self.device,
                sample_share=self.sample_share,
            )
            for span in recipe.spans(self.device)
        ]


class _TensorScaleGrewError(Exception):
    """A tile needs more than the scale that all tiles share. `grid` has a scale that holds it."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid


@dataclass(frozen=True, kw_only=True)
class MergeTask:
    """A task that computes a range of one weight tile by tile, rounds it once, and writes it."""

    name: str  # the key of the output tensor, which for a packed weight is that of its codes
    recipe: Recipe
    elements: range
    rounding: Rounding
    device: str
    sample_share: float  # the share of the tiles on which the loss to rounding is measured

    @property
    def outputs(self) -> Sequence[str]:
        """The keys of the tensors that the task writes to."""
        return self.recipe.outputs or (self.name,)

    @property
    def source(self) -> LazyTensor:
        """The weight before its edits."""
        return self.recipe.source

    @property
    def size_bytes(self) -> int:
        """The number of bytes that the task writes, without scales that are stored apart."""
        return len(self.elements) * self.recipe.stored.size_bytes // self.recipe.spec.count

    def run(self, sink: Sink) -> Measured:
        """Writes the range, and returns the fields of its `RoundingStats`."""
        grown = None
        keep_freed_memory()
        while True:  # try the old scale of the whole tensor, and start again if it is too small
            try:
                return self._write(sink, grown).numbers
            except _TensorScaleGrewError as error:
                grown = error.grid
            except NotFiniteError:
                raise not_finite(self.recipe.source) from None
            except TileOverflowError as error:
                name = self.recipe.packed.name if self.recipe.packed else self.name
                raise OutputError(f"{name} {error}") from None

    def _write(self, sink: Sink, grown: Grid | None) -> RoundingStats:
        """Makes one pass over the range. `grown` has the tensor's scale, if that had to grow."""
        recipe, weight, stats = self.recipe, self.recipe.packed, RoundingStats()
        is_double = not weight and DTYPES["float64"] in (recipe.spec.dtype, recipe.source.dtype)
        precision, step = Precision(is_double, self.device), self._tile_elements()
        sampled, stands_for = self._sample(step)
        floats = None if weight else self._float_grid(step)
        specs = weight.output_specs() if weight else [recipe.spec]
        peak = self._peak(precision, step)
        with ExitStack() as stack:
            writers = [SliceWriter(sink, stack, *o) for o in zip(self.outputs, specs, strict=True)]
            for tile in recipe.tiles(self.elements, precision, step, sampled.__contains__):
                if floats:
                    place = self.name, tile.start
                    rounded = round_tile(tile.values, floats, tile.stored, self.rounding, place)
                elif recipe.has_new_scales:
                    rounded = self._quantise(tile, peak)
                else:
                    rounded = self._round_packed(tile, grown)
                if tile.before is not None:
                    after = self._decoded(rounded)
                    stats += RoundingStats.of_sample(
                        tile.before, tile.values, after, self.sample_share, step, stands_for
                    )
                slices = self._slices(tile, rounded)
                for writer, piece in zip(writers, slices, strict=True):
                    if piece is not None:
                        writer.write(piece, may_repeat=bool(weight and weight.has_tensor_scale))
            for writer in writers:
                writer.finish()
        self._copy_constant_parts(sink, slices)
        return stats

    def _tile_elements(self) -> int:
        """Returns the size of a tile, which is fixed where new scales or random draws follow it."""
        recipe, is_nearest = self.recipe, self.rounding.mode == "nearest"
        if is_nearest and not recipe.packed:
            return recipe.tall_tile_elements(self.device)
        tile = recipe.tile_elements(self.device)
        # Threads wait for Python's lock between a quick tile's steps, so fewer tiles are faster.
        is_doubled = is_nearest and recipe.is_quick and self.device == "cpu"
        return 2 * tile if is_doubled and tile <= tile_limit(self.device) else tile

    def _float_grid(self, step: int) -> FloatGrid:
        length, dtype = min(step, len(self.elements)), self.recipe.spec.dtype.native
        buffer = new_buffer(length, dtype, self.device)
        return FloatGrid(buffer, keeps_infinities=not self.recipe.is_replaced)

    def _peak(self, precision: Precision, step: int) -> float | None:
        """Returns the weight's largest magnitude, if it gets one new scale for all of it."""
        recipe = self.recipe
        if not (recipe.has_new_scales and recipe.packed and recipe.packed.has_tensor_scale):
            return None
        tiles = replace(recipe, packed=None).tiles(self.elements, precision, step)
        peaks = torch.stack([tile.values.abs_().amax() for tile in tiles])
        require_finite(peaks)
        return peaks.amax().item()

    def _quantise(self, tile: Tile, peak: float | None) -> QuantisedTile:
        """Rounds a tile to a grid that is made for it."""
        assert self.recipe.packed and tile.quantised
        grid, target = tile.quantised.grid, tile.values.view(-1, self.recipe.packed.width)
        require_finite(target)
        place = self.name, tile.start
        return round_tile(target, grid, None, self.rounding, place, grid.afresh(target, peak))

    def _round_packed(self, tile: Tile, grown: Grid | None) -> QuantisedTile:
        """Rounds a tile from its old grid, or raises if the tensor's scale has to grow for it."""
        weight, place = self.recipe.packed, (self.name, tile.start)
        assert weight and tile.quantised
        old_grid, old_codes = tile.quantised
        grid = old_grid.sharing(grown) if grown else old_grid
        target = tile.values.view(-1, weight.width)
        rounded = round_tile(
            target, grid, old_codes if grid is old_grid else None, self.rounding, place
        )
        if weight.has_tensor_scale and grid.sharing(rounded.grid) is not grid:
            raise _TensorScaleGrewError(rounded.grid)
        if self.rounding.mode == "nearest" and not weight.has_tensor_scale:
            closer = rounded.grid.closer_to(target, rounded.codes)
            if closer is not rounded.grid:
                rounded = QuantisedTile(closer, closer.nearest(target))
        if self.recipe.is_replaced and not weight.has_tensor_scale:
            # Old scales never shrink, so they may be far too coarse for an adapter's own tensor.
            fresh = self._quantise(tile, None)
            old, new = ((t.grid.decode(t.codes) - target).norm() for t in (rounded, fresh))
            return fresh if 1.5 * new < old else rounded
        return rounded

    def _decoded(self, rounded: QuantisedTile) -> torch.Tensor:
        """Returns a rounded tile's values, flat. A quick format needs no temporaries for that."""
        grid, codes = rounded
        if not (self.recipe.is_quick and codes.is_cpu):
            return grid.decode(codes).reshape(-1)
        grid.decode_into(codes, values := new_buffer(codes.numel(), torch.float32))
        return values

    def _slices(self, tile: Tile, rounded: QuantisedTile) -> Sequence[Slice | None]:
        """Returns what a rounded tile writes to each of the outputs."""
        if not (weight := self.recipe.packed):
            return [Slice(rounded.codes, tile.start, axis=None)]
        rows = weight.rows_around(range(tile.start, tile.start + len(tile.values)))
        return weight.pack(rows, rounded.grid, rounded.codes.cpu())

    def _copy_constant_parts(self, sink: Sink, slices: Sequence[Slice | None]) -> None:
        """Copies the parts for which `pack` gives no slice, in the weight's first task."""
        if (weight := self.recipe.packed) and not self.elements.start:
            for key, part, piece in zip(self.outputs, weight.parts.values(), slices, strict=True):
                for task in copies(key, part) if piece is None else ():
                    task.run(sink)

    def _sample(self, step: int) -> tuple[set[int], float]:
        """Returns the numbers of the tiles to measure, and how many tiles each one stands for."""
        first = self.elements.start // step
        numbers = range(first, first + len(self.elements[::step]))
        if self.sample_share >= 1 or not self.recipe.updates:
            return set(numbers), 1.0
        count = max(1, round(len(numbers) * self.sample_share))
        order = torch.randperm(len(numbers), generator=seeded(0, self.name, numbers.start))
        return {numbers[index] for index in order[:count].tolist()}, len(numbers) / count


@cache
def keep_freed_memory() -> None:
    """Stops glibc from giving each tile's temporaries back to the system, only to fault them in.

    It keeps up to twice the size of the largest block that was ever freed. This one is not touched.
    """
    torch.empty(2**24, dtype=torch.uint8)
