"""Estimates for a dry run what quantisation would keep of an update, from a sample of it."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple, replace
from itertools import accumulate

from lorafold.deferred import torch
from lorafold.execution.sinks import ByteWriter, Sink
from lorafold.execution.tasks import Measured
from lorafold.merging.recipes import Recipe
from lorafold.merging.rounding_loss import RoundingStats
from lorafold.merging.tasks import MergeTask
from lorafold.quantisation.rounding import Rounding, seeded

_RUNS, _RUN_ELEMENTS = 48, 2**16


class _Nowhere(Sink, ByteWriter):
    """A sink that keeps nothing."""

    def open(self, name: str, start_bytes: int) -> AbstractContextManager[ByteWriter]:
        return nullcontext(self)

    def write(self, data: memoryview) -> None:
        pass


def sampled_rounding(
    recipes: Mapping[str, Recipe], rounding: Rounding, device: str
) -> list[Measured]:
    """Rounds some rows of the adapted weights as a merge would, and returns what it measures.

    It reads nothing unless some of those weights are written quantised.
    """
    updated = {name: recipe for name, recipe in recipes.items() if recipe.updates}
    if not any(recipe.packed for recipe in updated.values()):
        return []
    measured: list[Measured] = []
    for name, elements, stands_for in _sample(updated):
        task = MergeTask(
            name=name,
            recipe=updated[name],
            elements=elements,
            rounding=rounding,
            device=device,
            sample_share=1.0,
        )
        stats = RoundingStats.from_numbers(task.run(_Nowhere()) or ())
        scaled = RoundingStats.from_numbers(stands_for * total for total in astuple(stats))
        measured.append(astuple(replace(scaled, sampled=stats.sampled)))
    return measured


def _sample(recipes: Mapping[str, Recipe]) -> Iterator[tuple[str, range, float]]:
    """Yields runs of whole rows, each with its weight and with how many such runs it stands for.

    There is one from each equal share of all elements. A small merge is taken whole.
    """
    names, ends = list(recipes), list(accumulate(r.spec.count for r in recipes.values()))
    if ends[-1] <= _RUNS * _RUN_ELEMENTS:
        yield from ((name, range(recipe.spec.count), 1.0) for name, recipe in recipes.items())
        return
    share = ends[-1] // _RUNS
    for number, offset in enumerate(torch.randint(share, [_RUNS], generator=seeded(0)).tolist()):
        index = bisect_right(ends, place := number * share + offset)
        recipe = recipes[names[index]]
        length = recipe.row_elements * math.ceil(_RUN_ELEMENTS / recipe.row_elements)
        start = (place - ends[index] + recipe.spec.count) // length * length
        elements = range(start, min(start + length, recipe.spec.count))
        yield names[index], elements, share / len(elements)
