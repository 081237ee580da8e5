"""Compares a range of a quantised weight with what its own grid can hold of a merge."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

from lorafold.deferred import torch
from lorafold.linalg.precision import Precision
from lorafold.merging.recipes import Recipe
from lorafold.quantisation.base import PackableWeight, QuantisedWeight
from lorafold.quantisation.grid import Grid
from lorafold.storage.dtypes import DType
from lorafold.storage.tensors import LazyTensor, same_values

_OFF_THE_GRID = 0.5**0.5  # times this, the values of a grid fall anywhere between its levels
# The multiples of the updates that are tried, where the gaps suggest that another was merged.
OTHER_STRENGTHS = (-1.0, 0.0, *(2 ** (half / 2) for half in range(-7, 8) if half))
_LEANING = 0.3  # the net share of the gaps in one direction that suggests so


@dataclass(frozen=True, kw_only=True)
class GridSums:
    """The sums over a quantised weight's elements by which it is judged.

    A is the weight, B the base's, T the exact merge, and D_i are the updates. N(x) is x rounded to
    nearest under A's own scales, and G = A − N(T) is what such rounding does not explain.
    `gram` is (updates, updates), and the fields after it are (updates,).
    """

    rounding: torch.Tensor  # the squared error that rounding to this grid usually has
    missed: torch.Tensor  # <A − T, A − T>
    moved: torch.Tensor  # <A − B, A − B>
    gaps: torch.Tensor  # <G, G>
    other_gaps: torch.Tensor  # the same if T had each of `OTHER_STRENGTHS`
    gram: torch.Tensor  # <D_i, D_j>
    shown: torch.Tensor  # <A − B, D_i>
    visible: torch.Tensor  # <N(T) − N(B), D_i>, which is how much of an update the codes can show
    excess: torch.Tensor  # <G, D_i>
    swing: torch.Tensor  # <|G|, |D_i|>, which equals |excess| if all gaps have one direction
    excess_variance: torch.Tensor  # <G², D_i²>
    shown_variance: torch.Tensor  # <(A − B)², D_i²>

    @classmethod
    def of(cls, numbers: list[Any]) -> GridSums:
        """Returns the sums that `GridTask.run` made a list of."""
        totals = zip(fields(cls), numbers, strict=True)
        return cls(**{f.name: torch.tensor(total, dtype=torch.float64) for f, total in totals})

    def as_one(self) -> GridSums:
        """Returns the sums with all of the updates taken as a single one."""
        joined = {
            n: getattr(self, n).sum().view(1) for n in ("shown", "visible", "excess", "swing")
        }
        for name in ("excess_variance", "shown_variance"):
            joined[name] = getattr(self, name).sqrt().sum().square().view(1)
        return replace(self, gram=self.gram.sum().view(1, 1), **joined)

    def __add__(self, other: GridSums) -> GridSums:
        return GridSums(**{name: own + getattr(other, name) for name, own in vars(self).items()})


def is_copied(recipe: Recipe, actual: LazyTensor) -> bool:
    """Says whether a quantised weight that should not change has the base's very bytes."""
    source = recipe.source
    if recipe.edits or not isinstance(source, QuantisedWeight):
        return False
    if not isinstance(actual, QuantisedWeight) or source.scheme != actual.scheme:
        return False
    ours, theirs = actual.parts.values(), source.parts.values()
    return len(ours) == len(theirs) and all(
        (a.dtype, a.shape) == (b.dtype, b.shape) and same_values(a, b)
        for a, b in zip(ours, theirs, strict=True)
    )


def with_grid_of(actual: QuantisedWeight, recipe: Recipe) -> Recipe:
    """Returns the recipe in whose tiles a weight's own grid comes along, if lorafold has that."""
    own = actual.in_own_format()
    if not isinstance(own, PackableWeight) or own.output_specs()[0].dtype != own.stored_codes.dtype:
        return recipe
    return replace(recipe, packed=own)


@dataclass(frozen=True, kw_only=True)
class GridTask:
    """The comparison of a range of a quantised weight with a recipe from `with_grid_of`."""

    recipe: Recipe
    actual: QuantisedWeight
    elements: range
    device: str
    stored_first_as: DType | None = None  # the type that the merge had before it was quantised

    @property
    def size_bytes(self) -> int:
        """The number of the checkpoint's bytes that it reads, without scales stored apart."""
        return len(self.elements) * self.actual.stored_codes.size_bytes // self.actual.count

    def run(self) -> list[Any]:
        """Returns the fields of its `GridSums` as plain lists."""
        recipe, precision = self.recipe, Precision(False, self.device)
        prepared = (edit.prepare(self.elements, precision) for edit in recipe.updates)
        steps = {number: apply for number, apply in enumerate(prepared) if apply}
        step, found = recipe.tile_elements(self.device), []
        for tile in recipe.original.tiles(self.elements, precision, step):
            before, updates = tile.values.clone(), precision.empty(len(steps), len(tile.values))
            for apply, update in zip(steps.values(), updates, strict=True):
                update.copy_(tile.values)
                apply(tile.values, tile.start)
                torch.sub(tile.values, update, out=update)
            if self.stored_first_as:
                tile.values.copy_(tile.values.to(self.stored_first_as.native))
            if tile.quantised:
                grid, actual = tile.quantised.grid, tile.quantised.grid.decode(tile.quantised.codes)
            else:
                span = range(tile.start, tile.start + len(before))
                grid, (actual,) = None, self.actual.chunks(span, len(span))
            found.append(self._sums(before, tile.values, actual.to(before), grid, updates))
        total = sum(found[1:], found[0])
        return [
            own.tolist() if name == "other_gaps" else self._for_all(own, list(steps))
            for name, own in vars(total).items()
        ]

    def _sums(
        self,
        before: torch.Tensor,
        exact: torch.Tensor,
        actual: torch.Tensor,
        grid: Grid | None,
        updates: torch.Tensor,
    ) -> GridSums:
        """Returns the sums of one flat tile. `updates` is (updates, elements)."""

        def nearest(values: torch.Tensor) -> torch.Tensor:
            return grid.decode(grid.nearest(values.view(shape))).reshape(-1) if grid else values

        shape, actual = actual.shape, actual.reshape(-1)
        rounded, probe = nearest(exact), actual * _OFF_THE_GRID
        shown, gaps, squares = actual - before, actual - rounded, updates.square()
        change, other_gaps = exact - before, _square(gaps).repeat(len(OTHER_STRENGTHS))
        if grid and gaps.dot(change).abs() > _LEANING * gaps.abs().dot(change.abs()):
            others = (nearest(before.add(change, alpha=times)) for times in OTHER_STRENGTHS)
            other_gaps = torch.stack([_square(other.sub_(actual)) for other in others])
        bits = 8 * self.actual.stored_codes.size_bytes / self.actual.count
        sums = {
            "rounding": _square(nearest(probe) - probe)
            if grid
            else _square(exact) * 4 ** (1 - bits),
            "missed": _square(actual - exact),
            "moved": _square(shown),
            "gaps": _square(gaps),
            "other_gaps": other_gaps,
            "gram": updates @ updates.T,
            "shown": updates @ shown,
            "visible": updates @ (rounded - nearest(before) if len(updates) else rounded),
            "excess": updates @ gaps,
            "swing": updates.abs() @ gaps.abs(),
            "excess_variance": squares @ gaps.square(),
            "shown_variance": squares @ shown.square(),
        }
        return GridSums(**{name: total.cpu().double() for name, total in sums.items()})

    def _for_all(self, total: torch.Tensor, numbers: list[int]) -> Any:
        """Widens a sum over the updates with those numbers to all, of which the rest get zeros."""
        spread = torch.eye(len(self.recipe.updates), dtype=torch.float64)[numbers]
        for _ in range(total.ndim):
            total = (total @ spread).t()
        return total.tolist()


def _square(values: torch.Tensor) -> torch.Tensor:
    return values.dot(values)
