"""Describes what each input of a comparison does to one weight, without reading any values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from lorafold.adapters.sums import Term
from lorafold.merging.edits import ApplyModule, RecipeWeight
from lorafold.merging.formats.templates import ZeroTensor
from lorafold.merging.recipes import Recipe
from lorafold.methods.transforms import ADDITION, Operands
from lorafold.methods.updates import LowRankUpdate
from lorafold.placement import IndexMap, Placement
from lorafold.storage.dtypes import FLOAT32
from lorafold.storage.tensors import LazyTensor
from lorafold.wording import shape_text


@dataclass(frozen=True)
class WeightChange:
    """One input's update of one weight: what a recipe computes, less the tensor `before`.

    If a table has gained or lost rows, the update covers those that it has before and after.
    """

    recipe: Recipe
    before: LazyTensor | None = None
    offset: int = 0  # the recipe's first element that counts, as for the rows added to a table

    @staticmethod
    def between(before: LazyTensor, recipe: Recipe) -> WeightChange | None:
        """Returns the change from a base's weight to a recipe's result, or None if there is none.

        Where the recipe only adds updates, the base's values cancel, and so are never read.
        """
        if recipe.source is not before or recipe.overwrites:
            return WeightChange(recipe, before)
        if not recipe.updates:
            return None
        if any(isinstance(e, ApplyModule) and e.transform.needs_base for e in recipe.updates):
            return WeightChange(recipe, before)
        return WeightChange(replace(recipe, source=_zeros(recipe.source.name, recipe.spec.shape)))

    @staticmethod
    def of_terms(name: str, shape: tuple[int, int], terms: Sequence[Term]) -> WeightChange:
        """Returns the change that is the sum of some terms, in a weight of that (out, in)."""
        edits = []
        for term in terms:
            placement = Placement(name, shape, rows=term.rows, columns=(IndexMap.of(shape[1]),))
            operands = Operands(term.update, term.scale, RecipeWeight(shape, ()), placement)
            edits.append(ApplyModule(placement, ADDITION, operands, 1.0))
        zeros = _zeros(name, shape)
        return WeightChange(Recipe(zeros, zeros, updates=tuple(edits)))

    @property
    def low_rank_edits(self) -> list[ApplyModule] | None:
        """The edits that the change consists of, or None unless all of them have thin factors."""
        edits = [
            edit
            for edit in self.recipe.updates
            if isinstance(edit, ApplyModule) and isinstance(edit.operands.update, LowRankUpdate)
        ]
        is_all = isinstance(self.recipe.source, ZeroTensor) and len(edits) == len(self.recipe.edits)
        return edits if is_all else None

    @property
    def count(self) -> int:
        """The number of elements that it covers."""
        count = self.recipe.spec.count - self.offset
        return min(count, self.before.count) if self.before else count


def _zeros(name: str, shape: tuple[int, ...]) -> LazyTensor:
    return ZeroTensor(FLOAT32, shape, name, "")


@dataclass(frozen=True)
class ComparedWeight:
    """One weight, with each input's change of it. An input that leaves it alone has None."""

    name: str
    changes: tuple[WeightChange | None, ...]

    @property
    def count(self) -> int:
        """The number of elements that the largest change covers."""
        return max((change.count for change in self.changes if change), default=0)


def by_shape(weight: ComparedWeight) -> list[ComparedWeight]:
    """Splits a saved tensor into one for each shape that it has, as a head has for each task."""
    shapes = [change.recipe.spec.shape if change else None for change in weight.changes]
    if len(found := dict.fromkeys(shape for shape in shapes if shape is not None)) < 2:
        return [weight]
    return [
        ComparedWeight(
            f"{weight.name} ({shape_text(shape)})",
            tuple(
                c if own == shape else None for c, own in zip(weight.changes, shapes, strict=True)
            ),
        )
        for shape in found
    ]


@dataclass(frozen=True, kw_only=True)
class Lineup:
    """The weights that a comparison measures, and what came up while they were lined up."""

    weights: list[ComparedWeight]
    # Tensors that inputs hold whole, and for which no base gives the value before training.
    saved: list[ComparedWeight] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
