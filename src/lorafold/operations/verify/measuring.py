"""Runs the comparison of every paired tensor, and gathers the sums of its ranges."""

from __future__ import annotations

from collections.abc import Iterator
from operator import methodcaller
from typing import Any

from lorafold.call_log import took_effect
from lorafold.execution.runner import Runner
from lorafold.operations.verify.comparing import CompareTask, LeastSquaresSums
from lorafold.operations.verify.pairing import Pairing
from lorafold.operations.verify.quantised import GridSums, GridTask, is_copied, with_grid_of
from lorafold.quantisation.base import QuantisedWeight


def compare_all(pairing: Pairing, adapters: int, device: str, runner: Runner) -> dict[str, Any]:
    """Compares each paired tensor with what so many adapters make of it, and returns sums by name.

    A quantised weight gets `GridSums`, unless it is a true copy. Another edited tensor gets
    `LeastSquaresSums`, and any other the number of elements that differ.
    """
    took_effect("device")
    named = list(_tasks(pairing, 1 + adapters // 2, device))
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
