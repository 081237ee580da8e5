"""The two things that an adapter does to a part of a weight: overwrite it, or apply a module."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.linalg.precision import Precision
from lorafold.merging.recipes import Edit, Recipe, Step
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.transforms import (
    Operands,
    Transform,
)
from lorafold.methods.updates import LowRankUpdate
from lorafold.placement import Patch, Placement, Window, as_slice

WeightParts = tuple[tuple[Placement, Recipe], ...]  # each tensor that holds a part of a weight


@dataclass(frozen=True, eq=False)
class Overwrite(Edit):
    """An edit that puts an adapter's trained values in the place of some of a tensor's."""

    placement: Placement
    values: LazyMatrix

    def prepare(self, elements: range, precision: Precision) -> Step | None:
        windows = self.placement.windows(elements)
        loaded = [(w, self.values.cut(w.outs, w.ins).load(precision)) for w in windows]

        def apply(tile: torch.Tensor, start: int) -> None:
            for window, values in loaded:
                if patch := window.within(tile, start):
                    patch.values.copy_(values[patch.outs, patch.ins])

        return apply if loaded else None


@dataclass(frozen=True, eq=False)
class ApplyModule(Edit):
    """An edit that turns W into W + strength · (W′ − W), where a module's transform gives W′."""

    placement: Placement
    transform: Transform
    operands: Operands
    strength: float

    @property
    def needs_whole(self) -> bool:
        return self.transform.needs_whole_weight(self.operands)

    @property
    def product_rank(self) -> int:
        update = self.operands.update
        return update.rank if isinstance(update, LowRankUpdate) else 0

    def prepare(self, elements: range, precision: Precision) -> Step | None:
        if not (windows := list(self.placement.windows(elements))):
            return None
        load = self.transform.prepare(self.operands, precision)
        steps = [(window, load(window)) for window in windows]

        def apply(tile: torch.Tensor, start: int) -> None:
            for window, step in steps:
                if patch := window.within(tile, start):
                    step(patch, self.strength)

        return apply


@dataclass(frozen=True, eq=False)
class RecipeWeight:
    """The `BaseWeight` of a module, read through the recipes of the tensors that hold it."""

    shape: tuple[int, int]  # (out, in)
    parts: WeightParts

    def original(self, precision: Precision) -> torch.Tensor:
        """Returns the whole weight as (out, in), before the update of any adapter."""
        parts = tuple((placement, recipe.original) for placement, recipe in self.parts)
        return RecipeWeight(self.shape, parts).current(precision)

    def current(self, precision: Precision) -> torch.Tensor:
        """Returns the whole weight as (out, in), with the updates that its recipes have."""
        weight = precision.zeros(*self.shape)
        for window, patch in self.patches(precision):
            outs, ins = window.outs[patch.outs], window.ins[patch.ins]
            weight[as_slice(outs), as_slice(ins)] = patch.values
        return weight

    def patches(self, precision: Precision) -> Iterator[tuple[Window, Patch]]:
        """Yields the current weight tile by tile. Each patch is valid until the next is taken."""
        for placement, recipe in self.parts:
            windows = list(placement.windows())
            step = recipe.tile_elements(precision.device, placement.shape[1])
            for tile in recipe.tiles(range(recipe.spec.count), precision, step):
                for window in windows:
                    if patch := window.within(tile.values, tile.start):
                        yield window, patch
