"""Compares a range of a checkpoint's tensor with what a merge would have made of it."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

from lorafold.deferred import torch
from lorafold.linalg.precision import Precision
from lorafold.merging.recipes import Recipe
from lorafold.quantisation.rounding import spacing
from lorafold.storage.tensors import LazyTensor

# Other tools may form the update from 16-bit factors, with errors of about this share of it.
SLACK = 0.02
_MEAN_SQUARE = 1 / 3  # of errors that are spread evenly up to their limit, in units of that


@dataclass(frozen=True, kw_only=True)
class LeastSquaresSums:
    """The sums over a weight's elements from which the applied share of each update is fitted.

    S is the change from the base that the checkpoint shows, and D_i are the expected updates.
    `gram` is (updates, updates); `shown`, `nearest` and `variance` are (updates,).

    `weighed` is the Gram matrix of the D_i and then S, each element in units of the error that it
    may have. It covers only the tiles with outliers, since the others match the expected merge.
    """

    outliers: torch.Tensor  # elements further from their value than rounding explains
    moved: torch.Tensor  # <S, S>
    allowance: torch.Tensor  # the largest <S, S> that rounding alone can cause
    gram: torch.Tensor  # <D_i, D_j>
    shown: torch.Tensor  # <S, D_i>
    nearest: torch.Tensor  # what `shown` is after a merge that rounds to nearest
    variance: torch.Tensor  # of `shown`, after a merge that rounds stochastically
    weighed: torch.Tensor
    weighed_count: torch.Tensor  # the elements in `weighed`

    @classmethod
    def of(cls, numbers: list[Any]) -> LeastSquaresSums:
        """Returns the statistics that `numbers` made a list of."""
        totals = zip(fields(cls), numbers, strict=True)
        return cls(**{f.name: torch.tensor(total, dtype=torch.float64) for f, total in totals})

    def numbers(self) -> list[Any]:
        """Returns the sums as plain lists, which is how they should be kept.

        A small tensor that outlives large ones would stop their memory from being reused.
        """
        return [getattr(self, f.name).tolist() for f in fields(self)]

    @property
    def is_multiple(self) -> bool:
        """Whether some multiples of the updates explain the change, up to each element's error.

        A small foreign change hides in the rounding of the large weights, which dominates the plain
        sums. It shows in the small weights, whose steps are fine.
        """
        gram, shown, moved = self.weighed[:-1, :-1], self.weighed[:-1, -1], self.weighed[-1, -1]
        explained = shown @ torch.linalg.pinv(gram, rtol=1e-9, hermitian=True) @ shown
        return bool(moved - explained <= _MEAN_SQUARE * self.weighed_count)

    def as_one(self) -> LeastSquaresSums:
        """Returns the statistics with the sum of the updates taken as a single update."""
        return replace(
            self,
            gram=self.gram.sum().view(1, 1),
            shown=self.shown.sum().view(1),
            nearest=self.nearest.sum().view(1),
            variance=self.variance.sqrt().sum().square().view(1),
        )

    def __add__(self, other: LeastSquaresSums) -> LeastSquaresSums:
        return LeastSquaresSums(
            **{name: own + getattr(other, name) for name, own in vars(self).items()}
        )


@dataclass(frozen=True, kw_only=True)
class CompareTask:
    """The comparison of a range of a checkpoint's tensor with what a recipe makes of the base's."""

    recipe: Recipe
    actual: LazyTensor
    elements: range
    roundings: int  # how many times over the merging tool may have rounded
    device: str

    @property
    def size_bytes(self) -> int:
        """The number of the checkpoint's bytes that it reads."""
        return len(self.elements) * self.actual.dtype.size_bytes

    def run(self) -> list[Any] | int:
        """Returns `LeastSquaresSums.numbers`, or with no edits how many elements differ."""
        recipe, actual = self.recipe, self.actual
        if not recipe.edits:
            chunks = zip(
                actual.chunks(self.elements), recipe.source.chunks(self.elements), strict=True
            )
            return sum(_count_differing(ours, theirs, recipe) for ours, theirs in chunks)
        is_double = "float64" in (actual.dtype.name, recipe.source.dtype.name)
        precision = Precision(is_double, self.device)
        steps = [edit.prepare(self.elements, precision) for edit in recipe.updates]
        step, found = recipe.tile_elements(self.device), []
        tiles = recipe.original.tiles(self.elements, precision, step)
        for tile, stored in zip(tiles, actual.chunks(self.elements, step), strict=True):
            before, updates = tile.values.clone(), precision.empty(len(steps), len(stored))
            for apply, update in zip(steps, updates, strict=True):
                update.copy_(tile.values)
                if apply:
                    apply(tile.values, tile.start)
                torch.sub(tile.values, update, out=update)
            found.append(self._tile_stats(before, tile.values, stored, updates))
        return sum(found[1:], found[0]).numbers()

    def _tile_stats(
        self, before: torch.Tensor, exact: torch.Tensor, stored: torch.Tensor, updates: torch.Tensor
    ) -> LeastSquaresSums:
        """Returns the sums of one flat tile, given the base's, the exact and the stored values.

        `updates` is (updates, elements).
        """
        kind, actual, change = stored.dtype, stored.to(exact), (exact - before).abs_()
        sizes, narrow = torch.maximum(exact.abs(), before.abs()), self.recipe.spec.dtype.native
        step = spacing(sizes, torch.finfo(kind))
        is_finer = torch.finfo(kind).eps < torch.finfo(narrow).eps
        # It may have been merged in the base's type, and widened afterwards.
        if is_finer and torch.equal(stored.to(narrow).to(kind), stored):
            kind, step = narrow, step.add_(spacing(sizes, torch.finfo(narrow)))
        typical = change.norm() / change.count_nonzero().clamp_min(1).sqrt()
        limit = change.add(typical).mul_(SLACK * change.bool()).add_(step, alpha=self.roundings)
        outliers = ((actual - exact).abs_() <= limit).logical_not_().sum()
        start = before.to(kind).to(exact)
        shown, nearest = (actual - start).nan_to_num_(0, 0, 0), exact.to(kind).to(exact) - start
        weighed = torch.zeros(len(updates) + 1, 0)
        if outliers:
            usual = typical + shown.norm() / shown.count_nonzero().clamp_min(1).sqrt()
            error = torch.maximum(step, spacing(actual.abs(), torch.finfo(kind)))
            error.mul_(self.roundings).add_(shown.abs().add_(usual), alpha=SLACK)
            weighed = torch.cat([updates, shown[None]]).div_(error).nan_to_num_(0, 0, 0)
        weighed = weighed.cpu().double()
        sums = {
            "outliers": outliers,
            "moved": shown.dot(shown),
            "allowance": step.dot(step) * self.roundings,
            "gram": updates @ updates.T,
            "shown": updates @ shown,
            "nearest": updates @ nearest,
            "variance": updates.square() @ torch.minimum(change, step / 4).mul_(step),
            "weighed": weighed @ weighed.T,
            "weighed_count": torch.tensor(weighed.shape[1]),
        }
        return LeastSquaresSums(**{name: total.cpu().double() for name, total in sums.items()})


def _count_differing(actual: torch.Tensor, expected: torch.Tensor, recipe: Recipe) -> int:
    """Counts the elements that differ by more than a change of type explains.

    A cast may have gone through the base's type, and may round either way.
    """
    if actual.dtype == expected.dtype and torch.equal(actual, expected):
        return 0
    ours, theirs = actual.double(), expected.double()
    limit: torch.Tensor | float = 0.0
    for kind in {actual.dtype, recipe.spec.dtype.native} - {expected.dtype}:
        if kind.is_floating_point and kind.itemsize <= expected.itemsize:
            limit = limit + spacing(theirs, torch.finfo(kind))
    is_alike = (ours == theirs) | ((ours - theirs).abs() < limit) | (ours.isnan() & theirs.isnan())
    return int(is_alike.logical_not().sum())
