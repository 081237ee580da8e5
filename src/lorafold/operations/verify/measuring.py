"""Runs the comparison of every paired tensor, and gathers the sums of its ranges."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from operator import methodcaller
from typing import Any

from lorafold.call_log import took_effect
from lorafold.execution.runner import Runner
from lorafold.operations.verify.comparing import CompareTask, LeastSquaresSums
from lorafold.operations.verify.pairing import Pairing
from lorafold.operations.verify.quantised import GridSums, GridTask, is_copied, with_grid_of
from lorafold.quantisation.base import QuantisedWeight
from lorafold.storage.dtypes import DTYPES, DType

_PROBED = 4  # the number of weights on which a type is tried
_EXPLAINED = 0.5  # the share of their gaps that may be left by a type which explains them


def compare_all(pairing: Pairing, adapters: int, device: str, runner: Runner) -> dict[str, Any]:
    """Compares each paired tensor with what so many adapters make of it, and returns sums by name.

    A quantised weight gets `GridSums`, unless it is a true copy. Another edited tensor gets
    `LeastSquaresSums`, and any other the number of elements that differ.
    """
    took_effect("device")
    return _sums(list(_tasks(pairing, 1 + adapters // 2, device)), runner)


def compare_as_rounded_first(
    pairing: Pairing, sums: Mapping[str, Any], device: str, runner: Runner
) -> dict[str, Any]:
    """Compares the adapted, quantised weights again, with a merge that was saved in 16 bits.

    Most are made that way, and so lack what that rounding took. It returns their new sums, or none
    unless such a merge explains their codes far better than the exact one, whose `sums` are given.
    """
    adapted = [name for name, own in sums.items() if isinstance(own, GridSums) and len(own.gram)]
    probed = sorted(adapted, key=lambda name: -sums[name].gaps)[:_PROBED]

    def compared(names: Iterable[str], dtype: DType) -> dict[str, Any]:
        tasks = _tasks(Pairing({name: pairing.pairs[name] for name in names}), 1, device)
        grids = ((name, task) for name, task in tasks if isinstance(task, GridTask))
        return _sums([(name, replace(task, stored_first_as=dtype)) for name, task in grids], runner)

    for dtype in (DTYPES["bfloat16"], DTYPES["float16"]) if probed else ():
        gaps = sum(own.gaps for own in compared(probed, dtype).values())
        if gaps < _EXPLAINED * sum(sums[name].gaps for name in probed):
            return compared(adapted, dtype)
    return {}


def _sums(named: list[tuple[str, CompareTask | GridTask]], runner: Runner) -> dict[str, Any]:
    tasks = [task for _, task in named]
    results = runner.map(methodcaller("run"), tasks, lambda task: task.size_bytes)
    sums: dict[str, Any] = {}
    for (name, task), result in zip(named, results, strict=True):
        kind = GridSums if isinstance(task, GridTask) else LeastSquaresSums
        found = result if isinstance(result, int) else kind.of(result)
        sums[name] = sums[name] + found if name in sums else found
    return sums


def _tasks(
    pairing: Pairing, roundings: int, device: str
) -> Iterator[tuple[str, CompareTask | GridTask]]:
    for name, (recipe, actual) in pairing.pairs.items():
        if not isinstance(actual, QuantisedWeight):
            for span in recipe.spans(device):
                yield (
                    name,
                    CompareTask(
                        recipe=recipe,
                        actual=actual,
                        elements=span,
                        roundings=roundings,
                        device=device,
                    ),
                )
        elif not is_copied(recipe, actual):
            own = with_grid_of(actual, recipe)
            for span in own.spans(device):
                yield name, GridTask(recipe=own, actual=actual, elements=span, device=device)
