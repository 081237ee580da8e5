"""Makes the recipe of one tensor out of the recipes of others, whose elements it holds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from lorafold.architectures.core.gguf_layouts import chained
from lorafold.architectures.core.gguf_sources import ValueChange
from lorafold.deferred import torch
from lorafold.errors import UnsupportedError
from lorafold.linalg.precision import Precision
from lorafold.merging.edits import ApplyModule, Overwrite
from lorafold.merging.recipes import Edit, Recipe
from lorafold.methods.matrices import LazyMatrix
from lorafold.placement import Placement
from lorafold.storage.dtypes import FLOAT32
from lorafold.storage.sources import in_memory
from lorafold.storage.tensors import CHUNK_ELEMENTS, FileTensor, LazyTensor, TensorSpec

_BATCH_ELEMENTS = 2**22  # even a few rows may lie all over a source, so many are gathered at once


class Link(NamedTuple):
    """A matrix of a source tensor, and the place in another tensor where its elements go."""

    source: str
    matrix: tuple[int, int]  # the shape of the source, or of one expert in it
    expert: int | None
    placement: Placement  # its rows and columns lead from that matrix to the other tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class RearrangedTensor(LazyTensor):
    """A tensor that is put together from pieces of others, and is zero where it has no piece."""

    pieces: tuple[Overwrite, ...]

    @property
    def anchor(self) -> FileTensor | None:
        return self.pieces[0].values.stored.anchor

    @property
    def identity(self) -> Hashable:
        return tuple((p.placement, p.values.stored.identity, p.values.rows) for p in self.pieces)

    def chunks(self, elements: range, step: int = CHUNK_ELEMENTS) -> Iterator[torch.Tensor]:
        width, batch = self.pieces[0].placement.shape[1], step * max(1, _BATCH_ELEMENTS // step)
        for start in elements[::batch]:
            stop = min(start + batch, elements.stop)
            rows = range(start - start % width, stop + -stop % width)
            values = torch.zeros(len(rows), dtype=torch.float32)
            for piece in self.pieces:
                if apply := piece.prepare(rows, Precision()):
                    apply(values, rows.start)
            yield from values[start - rows.start : stop - rows.start].split(step)


def renamed_recipe(recipe: Recipe, name: str, spec: TensorSpec) -> Recipe:
    """Returns the recipe for a tensor that has the same elements in the same order."""
    overwrites, updates = (
        tuple(_placed(edit, replace(edit.placement, target=name)) for edit in edits)
        for edits in (recipe.overwrites, recipe.updates)
    )
    own = TensorSpec(spec.dtype, spec.shape)
    return replace(recipe, spec=own, overwrites=overwrites, updates=updates)


def rearranged_recipe(
    links: Sequence[Link], recipes: Mapping[str, Recipe], spec: TensorSpec
) -> Recipe:
    """Returns the recipe for the tensor that some links lead to, with their sources' edits."""
    by_matrix = defaultdict[tuple[str, int | None], list[Link]](list)
    for link in links:
        by_matrix[link.source, link.expert].append(link)
    matrices = {link.source: (link.matrix, link.expert is None) for link in links}
    overwrites: list[Edit] = []
    updates: list[Edit] = []
    for name, matrix in matrices.items():
        recipe = recipes[name]
        for moved, edits in ((overwrites, recipe.overwrites), (updates, recipe.updates)):
            for edit in edits:
                if (edit.placement.shape, edit.placement.expert is None) != matrix:
                    raise UnsupportedError(
                        f"the adapter reshapes {name}, and {links[0].placement.target} in the "
                        "--like model cannot take the new shape; merge without --like, then "
                        "quantise the result"
                    )
                moved += _moved(edit, by_matrix[name, edit.placement.expert])
    pieces = tuple(_piece(link, recipes[link.source].source) for link in links)
    first = pieces[0].values.stored
    return Recipe(
        RearrangedTensor(FLOAT32, spec.shape, first.name, first.origin, pieces=pieces),
        TensorSpec(spec.dtype, spec.shape),
        is_replaced=any(recipes[name].is_replaced for name in matrices),
        overwrites=tuple(overwrites),
        updates=tuple(updates),
    )


def changed_recipe(recipe: Recipe, change: ValueChange) -> Recipe:
    """Returns the recipe for a function of each value, which is computed here and now.

    Only norms and the like have their values changed, so the tensor is small.
    """
    tiles = recipe.tiles(range(recipe.spec.count), Precision())
    values = change.applied(torch.cat([tile.values.clone() for tile in tiles]))
    source = in_memory(recipe.source.name, values, recipe.source.origin)
    return Recipe(source, recipe.spec, is_replaced=recipe.is_replaced or bool(recipe.edits))


def _piece(link: Link, source: LazyTensor) -> Overwrite:
    (height, width), expert = link.matrix, link.expert or 0
    rows = range(expert * height, (expert + 1) * height)
    return Overwrite(link.placement, LazyMatrix.of(source, width).cut(rows))


def _moved(edit: Edit, links: Iterable[Link]) -> Iterator[Edit]:
    """Yields an edit of one matrix as edits of the places that the matrix is linked to."""
    old = edit.placement
    for own in (link.placement for link in links):
        outs, ins = (own.columns, own.rows) if old.transposed else (own.rows, own.columns)
        rows, columns = chained(old.rows, outs), chained(old.columns, ins)
        if rows and columns:
            transposed = own.transposed != old.transposed
            yield _placed(edit, replace(own, rows=rows, columns=columns, transposed=transposed))


def _placed(edit: Edit, placement: Placement) -> Edit:
    assert isinstance(edit, ApplyModule | Overwrite)
    if isinstance(edit, Overwrite):
        return Overwrite(placement, edit.values)
    return replace(edit, placement=placement, operands=replace(edit.operands, placement=placement))
