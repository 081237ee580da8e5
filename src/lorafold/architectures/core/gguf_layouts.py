"""Relates all the tensors of one GGUF file to transformers' parameters, in both directions."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from lorafold.architectures.core.gguf_mappings import GgufMapping, GgufPart
from lorafold.architectures.core.gguf_orders import IndexMaps, Settings, UnknownOrderError
from lorafold.architectures.core.gguf_sources import Shape
from lorafold.placement import IndexMap, Placement


@dataclass(frozen=True)
class GgufLayout:
    """The parts that make up each parameter, and each tensor, of a model in llama.cpp's form.

    A tensor that the converter computes from the config, or whose order is unknown, is in neither.
    """

    mapping: GgufMapping
    by_parameter: dict[str, list[GgufPart]]
    by_key: dict[str, list[GgufPart]]

    @staticmethod
    def of(mapping: GgufMapping, shapes: Mapping[str, Shape], settings: Settings) -> GgufLayout:
        """Returns the layout of tensors with those keys and shapes."""
        by_key: dict[str, list[GgufPart]] = {}
        for key, shape in shapes.items():
            with suppress(UnknownOrderError):
                by_key[key] = mapping.parts(key, shape, settings)
        while True:  # a tensor that is left out may have held a part of another parameter
            by_parameter = defaultdict(list)
            for part in (part for parts in by_key.values() for part in parts):
                by_parameter[part.source.name].append(part)
            lost = {p.key for own in by_parameter.values() if not _is_complete(own) for p in own}
            by_key = {key: parts for key, parts in by_key.items() if parts and key not in lost}
            if not lost:
                return GgufLayout(mapping, dict(by_parameter), by_key)

    @property
    def has_stacks(self) -> bool:
        """Whether any of the tensors stacks several matrices, as those of experts do."""
        return any(parts[0].source.stacking for parts in self.by_key.values())

    def stored(self, placement: Placement) -> Iterator[tuple[GgufPart, Placement]]:
        """Yields the places in the file for a placement in a parameter, each with its part."""
        flip = -1 if placement.transposed else 1
        for part in self.by_parameter[placement.target]:
            for own in part.placements:
                outs, ins = (own.rows, own.columns)[::flip]
                rows, columns = chained(placement.rows, outs), chained(placement.columns, ins)
                if rows and columns:
                    moved = Placement(
                        own.target,
                        own.shape,
                        rows=rows,
                        columns=columns,
                        transposed=own.transposed != placement.transposed,
                        expert=placement.expert if part.is_stack else own.expert,
                    )
                    yield part, moved


def inverse(maps: Iterable[IndexMap]) -> IndexMaps:
    """Returns the maps that lead back from the targets of some maps to their sources."""
    return tuple(IndexMap(target, source) for source, target in maps)


def chained(first: IndexMaps, second: IndexMaps) -> IndexMaps:
    """Returns the maps that follow `first` and then `second`, for the indices that both take."""
    if _keeps(first, [run.source for run in second]):
        return second
    if _keeps(second, [run.target for run in first]):
        return first
    return tuple(
        IndexMap(_at(source, middle, shared), _at(target, taken, shared))
        for source, middle in first
        for taken, target in second
        if middle.start < taken.stop and taken.start < middle.stop
        if (shared := _intersection(middle, taken))
    )


def _keeps(maps: IndexMaps, runs: list[range]) -> bool:
    """Says whether some maps are one that leaves all indices of the runs where they are."""
    if len(maps) != 1:
        return False
    source, target = maps[0]
    return source == target == range(len(source)) and all(r and r[-1] < len(source) for r in runs)


def _intersection(first: range, second: range) -> range:
    if first == second:
        return first
    first = first[bisect_left(first, second.start) : bisect_left(first, second.stop)]
    stride = second.step // math.gcd(first.step, second.step)
    start = next((n for n, index in enumerate(first[:stride]) if index in second), len(first))
    return first[start::stride]


def _at(values: range, keys: range, wanted: range) -> range:
    """Returns the values that belong to some of the keys, where the two are paired in order."""
    if wanted == keys:
        return values
    return values[keys.index(wanted[0]) : keys.index(wanted[-1]) + 1 : wanted.step // keys.step]


def _is_complete(parts: list[GgufPart]) -> bool:
    """Says whether some parts agree on their parameter's shape, and hold all of it."""
    held = sum(
        sum(len(run.source) for run in p.rows) * sum(len(run.source) for run in p.columns)
        for part in parts
        for p in part.placements
    )
    return len({part.shape for part in parts}) == 1 and held >= math.prod(parts[0].matrix)
