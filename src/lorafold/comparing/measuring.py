"""Measures the inner products and the distances of several updates, in float64.

Low-rank updates are never formed: the inner product of `U₁D₁` and `U₂D₂` is the sum of the elements
of `(U₁ᵀU₂) ∘ (D₁D₂ᵀ)`. Any other update is read in tiles.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

from lorafold.comparing.weights import ComparedWeight, WeightChange
from lorafold.deferred import torch
from lorafold.linalg.factored import Factors
from lorafold.linalg.precision import Precision, all_finite
from lorafold.merging.edits import ApplyModule
from lorafold.merging.recipes import Edit
from lorafold.methods.matrices import not_finite
from lorafold.methods.updates import FullRankUpdate, LowRankUpdate
from lorafold.placement import as_slice

_EXACT = Precision(double=True)
_BATCH_RANK = 256  # the factors of two batches of inputs are in memory at a time
_TILE_ELEMENTS = 2**18  # for each input
_WHOLE_TILES_ELEMENTS = 2**24  # for all inputs together, where each tile costs a whole pass
# |A|² + |B|² − 2<A, B> has lost half of its digits once it is this small a share of its terms.
_CANCELLED = 1e-9

_EditsByInput = Mapping[int, Sequence[ApplyModule]]


@dataclass(frozen=True)
class PairSums:
    """The inner product and the squared distance of each pair of inputs, over some weights."""

    products: torch.Tensor  # (inputs, inputs)
    squared_distances: torch.Tensor

    @staticmethod
    def total(parts: Iterable[PairSums], inputs: int) -> PairSums:
        """Returns the sums over all the weights of several parts."""
        products, squares = _EXACT.zeros(2, inputs, inputs)
        for part in parts:
            products += part.products
            squares += part.squared_distances
        return PairSums(products, squares)


def measure(weight: ComparedWeight) -> PairSums:
    """Returns the sums for one weight, in which an input that does not change it counts as zero."""
    inputs = len(weight.changes)
    changes = {index: change for index, change in enumerate(weight.changes) if change}
    edits = {index: change.low_rank_edits or [] for index, change in changes.items()}
    views = {(e.placement.shape, e.placement.expert is None) for own in edits.values() for e in own}
    if not all(edits.values()) or len(views) > 1:
        return PairSums.total(_of_tiles(weight), inputs)
    by_expert: dict[int | None, dict[int, list[ApplyModule]]] = defaultdict(dict)
    for index, own in edits.items():
        for edit in own:
            by_expert[edit.placement.expert].setdefault(index, []).append(edit)
    return PairSums.total((_of_factors(own, inputs) for own in by_expert.values()), inputs)


def _of_factors(edits: _EditsByInput, inputs: int) -> PairSums:
    """Measures the low-rank updates of one matrix."""
    products, batches = _EXACT.zeros(inputs, inputs), list(_batches(edits))
    for first, second in combinations_with_replacement(batches, 2):
        if first is second:  # which is the first pair of each `first`
            ours = _stacked(first, inputs)
        theirs = ours if first is second else _stacked(second, inputs)
        (left, left_owners), (right, right_owners) = ours, theirs
        part = left_owners.T @ (left.up.T @ right.up).mul_(left.down @ right.down.T) @ right_owners
        products += (part + part.T) / (2 if first is second else 1)
    products.diagonal().clamp_(min=0)
    sizes = products.diagonal()[:, None] + products.diagonal()
    squares = sizes - 2 * products
    for i, j in (squares < _CANCELLED * sizes).triu(1).nonzero().tolist():
        squares[i, j] = squares[j, i] = _squared_distance(_factors(edits[i]), _factors(edits[j]))
    return PairSums(products, squares)


def _batches(edits: _EditsByInput) -> Iterator[_EditsByInput]:
    batch: dict[int, Sequence[ApplyModule]] = {}
    rank = 0
    for index, own in edits.items():
        batch[index] = own
        rank += sum(edit.operands.update.rank or 0 for edit in own)
        if rank >= _BATCH_RANK:
            yield batch
            batch, rank = {}, 0
    if batch:
        yield batch


def _stacked(edits: _EditsByInput, inputs: int) -> tuple[Factors, torch.Tensor]:
    """Returns some inputs' factors side by side, and a (rank, inputs) mask of their owners."""
    pairs = {index: _factors(own) for index, own in edits.items()}
    owners = [index for index, pair in pairs.items() for _ in range(len(pair.down))]
    return _joined(list(pairs.values())), torch.eye(inputs, dtype=_EXACT.dtype)[owners]


def _factors(edits: Sequence[ApplyModule]) -> Factors:
    """Returns one pair whose product is all that some edits add to their stored matrix."""
    pairs = []
    for edit in edits:
        update, placement = edit.operands.update, edit.placement
        assert isinstance(update, LowRankUpdate)
        up, down = update.all_factors(_EXACT)
        outs, ins = placement.shape[::-1] if placement.transposed else placement.shape
        left, right = _EXACT.zeros(outs, len(down)), _EXACT.zeros(len(down), ins)
        for source, target in placement.rows:
            left[as_slice(target)] += up[as_slice(source)]
        for source, target in placement.columns:
            right[:, as_slice(target)] += down[:, as_slice(source)]
        left *= edit.operands.scale * edit.strength
        pairs.append(Factors(right.T, left.T) if placement.transposed else Factors(left, right))
    return _joined(pairs)


def _joined(pairs: Sequence[Factors]) -> Factors:
    return Factors(torch.cat([p.up for p in pairs], 1), torch.cat([p.down for p in pairs]))


def _squared_distance(first: Factors, second: Factors) -> float:
    """Returns the squared distance of two updates that nearly agree, and 0 for equal factors.

    The difference is taken before anything is squared, in an orthonormal basis of the rows of both.
    """
    if torch.equal(first.up, second.up) and torch.equal(first.down, second.down):
        return 0.0
    both = _joined([first, Factors(-second.up, second.down)])
    coordinates = torch.linalg.qr(both.down.T, mode="r").R
    return float((both.up @ coordinates.T).square_().sum())


def _of_tiles(weight: ComparedWeight) -> Iterator[PairSums]:
    """Yields the sums for each tile of a weight, of which all inputs' are in memory together."""
    recipes = [change.recipe for change in weight.changes if change]
    row, inputs = math.lcm(*(recipe.row_elements for recipe in recipes)), len(weight.changes)
    size = _TILE_ELEMENTS
    if any(_costs_a_whole_pass(edit) for recipe in recipes for edit in recipe.edits):
        size = max(size, _WHOLE_TILES_ELEMENTS // inputs)
    step = max(1, size // row) * row
    upper = tuple(torch.triu_indices(inputs, inputs, 1))
    for start in range(0, weight.count, step):
        tiles = _EXACT.zeros(inputs, min(step, weight.count - start))
        for tile, change in zip(tiles, weight.changes, strict=True):
            if change:
                _fill(tile, change, start)
        squares = _EXACT.zeros(inputs, inputs).index_put_(upper, torch.pdist(tiles).square_())
        yield PairSums(tiles @ tiles.T, squares + squares.T)


def _costs_a_whole_pass(edit: Edit) -> bool:
    is_formed = isinstance(edit, ApplyModule) and isinstance(edit.operands.update, FullRankUpdate)
    return edit.needs_whole or is_formed


def _fill(tile: torch.Tensor, change: WeightChange, start: int) -> None:
    """Puts a change's elements from `start` on into a tile of zeros."""
    recipe, before, count = change.recipe, change.before, min(len(tile), change.count - start)
    if count <= 0:
        return
    elements = range(change.offset + start, change.offset + start + count)
    (computed,) = recipe.tiles(elements, _EXACT, count)
    tile[:count] = computed.values
    if before:
        (old,) = before.chunks(elements, count)
        tile[:count] -= _EXACT.take(old)
    if not all_finite(tile):
        raise not_finite(before if before and not all_finite(_EXACT.take(old)) else recipe.source)
