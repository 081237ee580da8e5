"""Presents what a recipe computes as a tensor, before any rounding."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from lorafold.deferred import torch
from lorafold.linalg.precision import Precision
from lorafold.merging.recipes import Recipe
from lorafold.storage.dtypes import FLOAT32
from lorafold.storage.tensors import CHUNK_ELEMENTS, LazyTensor


@dataclass(frozen=True, eq=False)
class ExactWeight(LazyTensor):
    """A weight with its edits applied, which is computed in float32 whenever it is read."""

    recipe: Recipe

    @staticmethod
    def of(name: str, recipe: Recipe) -> LazyTensor:
        """Returns the recipe's exact values, which with no edits are its source."""
        if not recipe.edits:
            return recipe.source
        plain = replace(recipe, packed=None)
        return ExactWeight(FLOAT32, recipe.spec.shape, name, recipe.source.origin, plain)

    @property
    def identity(self) -> Hashable:
        return id(self.recipe)

    def chunks(self, elements: range, step: int = CHUNK_ELEMENTS) -> Iterator[torch.Tensor]:
        row = self.recipe.row_elements
        for start in elements[::step]:
            stop = min(start + step, elements.stop)
            rows = range(start - start % row, min(stop + -stop % row, self.count))
            (tile,) = self.recipe.tiles(rows, Precision(), len(rows))
            yield tile.values[start - rows.start : stop - rows.start]
