"""The orders in which llama.cpp's converter stores the rows or columns of a parameter."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

from lorafold.placement import IndexMap

Settings = Mapping[str, Any]  # a language model's config, in transformers' words
IndexMaps = tuple[IndexMap, ...]


class UnknownOrderError(Exception):
    """A config lacks a size on which an order depends, or has one that does not fit the tensor."""


@dataclass(frozen=True)
class AxisOrder:
    """The indices that a GGUF tensor takes from one axis of a parameter, and where it puts them."""

    maps: Callable[[Settings, int], IndexMaps]  # given the length of the parameter's axis
    share: Callable[[Settings], Fraction] = lambda _: Fraction(1)  # of that axis that is taken


def size_in(settings: Settings, *keys: str) -> int:
    """Returns the first of some settings that is stated, and requires it to be a positive count."""
    value = next((settings[key] for key in keys if settings.get(key) is not None), None)
    if type(value) is not int or value < 1:
        raise UnknownOrderError(keys[0])
    return value


def divided(length: int, by: int | Fraction, setting: str = "size") -> int:
    """Returns an exact, positive quotient. Otherwise `setting` does not fit the tensor."""
    quotient, rest = divmod(length, by)
    if rest or quotient < 1:
        raise UnknownOrderError(setting)
    return int(quotient)


def in_sequence(runs: Iterable[range]) -> IndexMaps:
    """Returns the maps that store some runs of indices one after the other."""
    maps, start = [], 0
    for run in filter(None, runs):
        maps.append(IndexMap(run, range(start, start + len(run))))
        start += len(run)
    return tuple(maps)


def by_kind(groups: int, sizes: tuple[int, ...], kinds: Iterable[int]) -> Iterator[range]:
    """Yields the runs of an axis that repeats parts of some sizes, with each kind of part together.

    Such an axis is that of a fused weight which has Q, K and V for one head after the other.
    """
    for kind in kinds:
        for start in range(sum(sizes[:kind]), groups * sum(sizes), sum(sizes)):
            yield range(start, start + sizes[kind])


def head_count(settings: Settings) -> int:
    """Returns the number of query heads."""
    return size_in(settings, "num_attention_heads", "n_head")


def head_size(settings: Settings, length: int, is_key: bool) -> int:
    """Returns the number of rows that each head has in Q or K, which has `length` rows in all."""
    if not is_key:
        return divided(length, head_count(settings), "num_attention_heads")
    if settings.get("num_key_value_heads") is not None:
        return divided(length, size_in(settings, "num_key_value_heads"), "num_key_value_heads")
    size = settings.get("head_dim") or divided(
        size_in(settings, "hidden_size"), head_count(settings)
    )
    return length // divided(length, size_in({"head_dim": size}, "head_dim"), "head_dim")


def _paired(is_key: bool, settings: Settings, length: int) -> IndexMaps:
    size = head_size(settings, length, is_key)
    half = divided(size, 2, "number of heads")
    return tuple(
        IndexMap(range(start + i * half, start + (i + 1) * half), range(start + i, start + size, 2))
        for start in range(0, length, size)
        for i in (0, 1)
    )


def _one_of_two(run: Callable[[int], range]) -> AxisOrder:
    return AxisOrder(lambda _, n: in_sequence([run(divided(n, 2))]), lambda _: Fraction(1, 2))


UNCHANGED = AxisOrder(lambda _, length: (IndexMap.of(length),))
# RoPE rotates a head's channels in pairs. transformers pairs the head's two halves, and for some
# architectures llama.cpp pairs neighbours.
PAIRED_Q, PAIRED_K = AxisOrder(partial(_paired, False)), AxisOrder(partial(_paired, True))
FIRST_HALF, SECOND_HALF = _one_of_two(range), _one_of_two(lambda half: range(half, 2 * half))
EVEN = _one_of_two(lambda half: range(0, 2 * half, 2))
ODD = _one_of_two(lambda half: range(1, 2 * half, 2))
