"""Records which stored rows make up a parameter, so that nothing is loaded to find them."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace

from lorafold.placement import IndexMap


@dataclass(frozen=True, kw_only=True)
class Strip:
    """Some rows of a stored tensor, with every axis after the rows flattened."""

    tensor: str
    rows: range
    width: int
    expert: int | None = None  # the rows are this expert's, in a stored stack
    transposed: bool = False  # they are columns of the stored matrix


Strips = tuple[Strip, ...]  # one matrix, from top to bottom


@dataclass(frozen=True)
class StoredLayout:
    """The stored rows out of which transformers makes one parameter."""

    sources: tuple[str, ...]
    matrices: tuple[Strips, ...] = ()  # one for each expert of a stack; none if unknown
    is_stack: bool = False
    is_copy: bool = False  # it is its one source, at most under another name


def height_of(strips: Strips) -> int:
    """Returns the number of rows of a matrix."""
    return sum(len(strip.rows) for strip in strips)


def with_index_maps(strips: Strips) -> Iterator[tuple[Strip, IndexMap]]:
    """Yields each strip with the map from its rows in the parameter to its stored rows."""
    start = 0
    for strip in strips:
        yield strip, IndexMap(range(start, start + len(strip.rows)), strip.rows)
        start += len(strip.rows)


def take_rows(strips: Strips, rows: range) -> Strips:
    """Returns the strips that hold some rows of a matrix. The rows must be in rising order."""
    taken = []
    for strip, (own, _) in with_index_maps(strips):
        if inside := rows[bisect_left(rows, own.start) : bisect_left(rows, own.stop)]:
            cut = slice(inside[0] - own.start, inside[-1] - own.start + 1, inside.step)
            taken.append(replace(strip, rows=strip.rows[cut]))
    return tuple(taken)
