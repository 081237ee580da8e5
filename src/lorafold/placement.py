"""Where an update lands. Fused projections, transposed storage and experts are all placements."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from lorafold.deferred import torch


class IndexMap(NamedTuple):
    """Indices along one axis of an update, and the indices of the target that they go to."""

    source: range
    target: range

    @staticmethod
    def of(length: int, source_start: int = 0, target_start: int = 0) -> IndexMap:
        return IndexMap(
            range(source_start, source_start + length), range(target_start, target_start + length)
        )


@dataclass(frozen=True)
class Placement:
    target: str
    shape: tuple[int, int]  # of the target, or of one expert in it, as a stored matrix
    rows: tuple[IndexMap, ...]  # along the update's output axis
    columns: tuple[IndexMap, ...]  # along its input axis
    transposed: bool = False  # the target is stored (in, out)
    expert: int | None = None

    def windows(self, elements: range | None = None) -> Iterator[Window]:
        """The rectangles that it covers, cut to the stored rows that hold `elements`."""
        height, width = self.shape
        shift = height * (self.expert or 0)
        down, across = (self.columns, self.rows) if self.transposed else (self.rows, self.columns)
        for source, target in down:
            rows = IndexMap(source, range(target.start + shift, target.stop + shift, target.step))
            for columns in across:
                window = Window(width, rows, columns, self.transposed)
                if elements is not None:
                    cut = window.overlap(elements.start, elements.stop)
                    window = replace(window, rows=IndexMap(rows.source[cut], rows.target[cut]))
                if window.rows.source:
                    yield window


@dataclass(frozen=True)
class Window:
    """A rectangle of a stored matrix."""

    width: int
    rows: IndexMap
    columns: IndexMap
    transposed: bool

    @property
    def outs(self) -> range:
        """The rows of the update that land here."""
        return (self.columns if self.transposed else self.rows).source

    @property
    def ins(self) -> range:
        return (self.rows if self.transposed else self.columns).source

    def overlap(self, start: int, stop: int) -> slice:
        rows = self.rows.target
        return slice(bisect_left(rows, start // self.width), bisect_left(rows, stop // self.width))

    def within(self, tile: torch.Tensor, start: int) -> Patch | None:
        """Its part of `tile`: flat, whole rows of the target from element `start` on."""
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
    values: torch.Tensor  # a view of the tile, oriented (out, in)
    outs: slice  # of the window's `outs`
    ins: slice


def as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)
