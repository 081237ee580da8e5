"""Cuts recipes into tasks, which round once, refuse overflow, and measure what rounding cost."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import astuple, dataclass

from lorafold.deferred import torch
from lorafold.errors import OutputError
from lorafold.execution.sinks import Sink
from lorafold.execution.tasks import Measured, Task, copies
from lorafold.linalg.precision import Precision, all_finite
from lorafold.merging.recipes import Recipe, Tile
from lorafold.methods.matrices import not_finite
from lorafold.quantisation.base import ScaleTooSmallError
from lorafold.quantisation.rounding import Rounding, RoundingStats, measure_survival, seeded
from lorafold.storage.dtypes import DTYPES
from lorafold.storage.tensors import bytes_of

_MEASURED_ELEMENTS = 2**25  # of a larger job, about this many are sampled


@dataclass(frozen=True)
class Compute:
    name: str
    recipe: Recipe
    elements: range
    rounding: Rounding
    device: str
    sample_share: float

    @property
    def outputs(self) -> Sequence[str]:
        return self.recipe.outputs or (self.name,)

    @property
    def size_bytes(self) -> int:
        return len(self.elements) * self.recipe.spec.dtype.size_bytes

    def run(self, sink: Sink) -> Measured:
        recipe, dtype, survival = self.recipe, self.recipe.spec.dtype, RoundingStats()
        precision = Precision(DTYPES["float64"] in (dtype, recipe.source.dtype), self.device)
        step = recipe.tile_elements(self.device)
        sampled, weight = self._sample(step)
        buffer = torch.empty(min(step, len(self.elements)), dtype=dtype.native, device=self.device)
        limit = torch.finfo(dtype.native).max
        with sink.open(self.name, self.elements.start * dtype.size_bytes) as writer:
            for tile in recipe.tiles(self.elements, precision, step, sampled.__contains__):
                out = buffer[: len(tile.values)]
                self.rounding.narrow(tile.values, out, self.name, tile.start)
                if not math.sqrt(tile.values.dot(tile.values)) < limit:  # bounds every value
                    self._check(tile, out)
                if tile.before is not None:
                    survival += measure_survival(tile.before, tile.values, out, weight)
                writer.write(bytes_of(out.cpu()))
        return astuple(survival)

    def _sample(self, step: int) -> tuple[set[int], float]:
        """The numbers of the tiles to measure, and how many tiles each of them stands for."""
        numbers = range(self.elements.start // step, -(-self.elements.stop // step))
        if self.sample_share >= 1 or not self.recipe.updates:
            return set(numbers), 1.0
        count = max(1, round(len(numbers) * self.sample_share))
        order = torch.randperm(len(numbers), generator=seeded(0, self.name, numbers.start))
        return {numbers[index] for index in order[:count].tolist()}, len(numbers) / count

    def _check(self, tile: Tile, out: torch.Tensor) -> None:
        """A base's own infinities, such as a mask's, are passed on. New ones are an error."""
        recipe, finite = self.recipe, tile.stored.isfinite().to(out.device)
        if recipe.is_replaced and not finite.all():
            raise not_finite(recipe.source)
        out.copy_(torch.where(finite, out, tile.values.to(out.dtype)))
        lost = finite & ~out.isfinite()
        if lost.any():
            worst = tile.values[lost].abs().max().item()
            wider = "--dtype bfloat16 or float32" if worst < 1e38 else "a lower strength"
            raise OutputError(
                f"{self.name} overflows {recipe.spec.dtype.name}, at {worst:.3g}; use {wider}"
            )


class Encode(Compute):
    """For a weight that goes back into codes and scales."""

    @property
    def size_bytes(self) -> int:
        return len(self.elements) * self.recipe.stored.size_bytes // self.recipe.spec.count

    def run(self, sink: Sink) -> Measured:
        doublings = 0
        while True:  # one scale for a whole tensor seldom has to grow, so it is tried as it is
            try:
                return self._encode(sink, doublings)
            except ScaleTooSmallError as error:
                doublings += error.args[0]

    def _encode(self, sink: Sink, doublings: int) -> Measured:
        recipe, encoder, survival = self.recipe, self.recipe.encoder, RoundingStats()
        assert encoder
        step, precision = recipe.tile_elements(self.device), Precision(device=self.device)
        (sampled, weight), starts = self._sample(step), encoder.offsets(self.elements.start)
        with ExitStack() as stack:
            writers = [
                stack.enter_context(sink.open(*place))
                for place in zip(recipe.outputs, starts, strict=True)
            ]
            for tile in recipe.tiles(self.elements, precision, step, sampled.__contains__):
                if not all_finite(tile.values):
                    raise not_finite(recipe.source)
                generator = self.rounding.generator(self.name, tile.start)
                encoded = encoder.encode(
                    tile.values, tile.start, generator, tile.before is not None, doublings
                )
                if tile.before is not None and encoded.values is not None:
                    survival += measure_survival(tile.before, tile.values, encoded.values, weight)
                for writer, stored in zip(writers, encoded.stored, strict=True):
                    if stored is not None:
                        writer.write(bytes_of(stored.cpu()))
        return astuple(survival)


class MergeTasks:
    def __init__(self, recipes: Mapping[str, Recipe], rounding: Rounding, device: str) -> None:
        self._recipes, self._rounding, self._device = recipes, rounding, device
        updated = sum(recipe.spec.count for recipe in recipes.values() if recipe.updates)
        self._sample_share = _MEASURED_ELEMENTS / max(updated, 1)

    def __call__(self, name: str) -> list[Task]:
        recipe = self._recipes[name]
        if recipe.follows:
            return []
        if recipe.is_copy:
            return copies(name, recipe.source)
        kind = Encode if recipe.encoder else Compute
        return [
            kind(name, recipe, span, self._rounding, self._device, self._sample_share)
            for span in recipe.spans(self._device)
        ]
