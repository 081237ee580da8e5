"""Index math that says where in a stored weight the elements of an update land.

An update is a matrix of shape (out, in). Its weight may be a few rows of a fused projection, be
stored transposed, or be one of a stack of experts, and a `Placement` describes all of these. A
placement consists of rectangles (`Window`), and a window's part in one tile is a `Patch`.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple

from lorafold.deferred import torch


class IndexMap(NamedTuple):
    """A range of indices along one axis of an update, and the target's indices that they go to."""

    source: range
    target: range

    @staticmethod
    def of(length: int, source_start: int = 0, target_start: int = 0) -> IndexMap:
        """Returns the map of `length` consecutive indices, from the given start on each side."""
        return IndexMap(
            range(source_start, source_start + length), range(target_start, target_start + length)
        )


@dataclass(frozen=True)
class Placement:
    """The elements of one stored tensor that an update's rows and columns are added to."""

    target: str  # the name of the stored tensor
    shape: tuple[int, int]  # of the target, or of one expert in it, as a stored matrix
    _: KW_ONLY
    rows: tuple[IndexMap, ...]  # along the update's output axis
    columns: tuple[IndexMap, ...]  # along its input axis
    transposed: bool = False  # the target is stored (in, out)
    expert: int | None = None  # its number, if the target is a stack of experts

    def windows(self, elements: range | None = None) -> Iterator[Window]:
        """Yields the rectangles that it covers, one for each pair of a row map and a column map.

        Given `elements`, a range of the flat target made of whole rows, it cuts them to those rows.
        """
        height, width = self.shape
        shift = height * (self.expert or 0)
        row_maps, column_maps = (
            (self.columns, self.rows) if self.transposed else (self.rows, self.columns)
        )
        for source, target in row_maps:
            rows = IndexMap(source, range(target.start + shift, target.stop + shift, target.step))
            for columns in column_maps:
                window = Window(width, rows, columns, self.transposed)
                if elements is not None:
                    cut = window.overlap(elements.start, elements.stop)
                    window = replace(window, rows=IndexMap(rows.source[cut], rows.target[cut]))
                if window.rows.source:
                    yield window


@dataclass(frozen=True)
class Window:
    """A rectangle of a stored matrix, with the part of an update that lands in it."""

    width: int  # of the whole stored matrix
    rows: IndexMap  # the stored rows, and the indices of the update that go to them
    columns: IndexMap  # likewise, the stored columns
    transposed: bool  # the matrix is stored (in, out), so its rows take the update's inputs

    @property
    def outs(self) -> range:
        """The rows of the update that land here."""
        return (self.columns if self.transposed else self.rows).source

    @property
    def ins(self) -> range:
        """The columns of the update that land here."""
        return (self.rows if self.transposed else self.columns).source

    def overlap(self, start: int, stop: int) -> slice:
        """Returns which of its rows lie between two elements of the flat target, as a slice."""
        rows = self.rows.target
        return slice(bisect_left(rows, start // self.width), bisect_left(rows, stop // self.width))

    def within(self, tile: torch.Tensor, start: int) -> Patch | None:
        """Returns its part of a tile as a view, or None if they have no row in common.

        `tile` is flat, and holds whole rows of the target from element `start` on.
        """
        cut = self.overlap(start, start + len(tile))
        rows, columns = self.rows.target[cut], self.columns.target
        if not rows:
            return None
        first = tile.storage_offset() + rows.start * self.width + columns.start - start
        shape, strides = (len(rows), len(columns)), (rows.step * self.width, columns.step)
        if self.transposed:
            return Patch(tile.as_strided(shape[::-1], strides[::-1], first), slice(None), cut)
        return Patch(tile.as_strided(shape, strides, first), cut, slice(None))


class Patch(NamedTuple):
    """A view of the part of a tile that an update changes, within one `Window` of the weight.

    Changing `values` changes the tile.
    """

    values: torch.Tensor  # a view of the tile, oriented (out, in)
    outs: slice  # which of the window's `outs` its rows are
    ins: slice  # which of the window's `ins` its columns are


def composed(first: Sequence[IndexMap], second: Sequence[IndexMap]) -> tuple[IndexMap, ...]:
    """Returns the maps that do `first` and then `second`, whose sources must be consecutive.

    Indices that `second` does not take are dropped.
    """
    maps = []
    for source, middle in first:
        for old, new in second:
            cut = slice(bisect_left(middle, old.start), bisect_left(middle, old.stop))
            if kept := middle[cut]:
                places = slice(kept.start - old.start, kept.stop - old.start, kept.step)
                maps.append(IndexMap(source[cut], new[places]))
    return tuple(maps)


def as_slice(indices: range) -> slice:
    """Returns the slice that selects the same indices as a range."""
    return slice(indices.start, indices.stop, indices.step)
