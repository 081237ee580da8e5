"""Shares a budget of bytes among modules, as rank where it removes the most squared error.

This is a knapsack problem. Taking units of rank in the order of their gain per byte is right except
near the point at which the budget ends, so the units on both sides of that point are then chosen
again, exactly.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lorafold.deferred import numpy

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

    _Array = NDArray[Any]

_TABLE_CELLS = 10**8  # bounds the time and memory of the exact step


class Knapsack:
    """The choice of how many units of rank each module gets, under a bound on cost or on error.

    `gains[i]` holds the squared error that each further unit of module i removes, in falling order,
    and `costs[i]` is the cost of one unit of it. A unit without gain is never taken.

    An extraction has millions of units, so they are held in arrays, by falling gain per byte.
    """

    def __init__(self, gains: Sequence[ArrayLike], costs: Sequence[int]) -> None:
        rows = [row[row > 0] for row in (numpy.asarray(row, float) for row in gains)]
        owners = numpy.arange(len(rows), dtype=numpy.int32).repeat(list(map(len, rows)))
        self._owner_costs, values = numpy.array(costs), numpy.concatenate(rows)
        order = numpy.argsort(-values / self._owner_costs[owners], kind="stable")
        self._owners, self._gains = owners[order], values[order]
        self._costs = self._owner_costs[self._owners]

    def best_within(self, budget: int) -> list[int]:
        """Returns each module's number of units, for the most gain at a cost within `budget`."""
        taken, undecided = self._split_near(int((self._costs.cumsum() <= budget).sum()))
        solver = _ExactSolver(self._gains[undecided], self._costs[undecided].tolist())
        taken[undecided[solver.choice(budget - int(self._costs[taken].sum()))]] = True
        return self._counts(taken)

    def cheapest_within(self, loss: float) -> list[int]:
        """Returns each module's number of units, for the least cost within a bound on error.

        The gains of the units that are not taken sum to no more than `loss`.
        """
        count = int((self._gains[::-1].cumsum() > loss).sum())
        taken, undecided = self._split_near(count)
        solver = _ExactSolver(self._gains[undecided], self._costs[undecided].tolist())
        open_gain = math.fsum(self._gains[~taken])
        taken[undecided[solver.choice(solver.least_cost(open_gain - loss))]] = True
        return self._counts(taken if math.fsum(self._gains[~taken]) <= loss else slice(count))

    def _split_near(self, count: int) -> tuple[_Array, _Array]:
        """Returns a mask of the units that are surely taken, and the indexes of those near the cut.

        The greedy choice is the first `count` units. Of each cost, the last few before that cut and
        the first few after it are left to the solver, as many as its table allows.
        """
        before, after = self._costs[:count][::-1], self._costs[count:]
        for margin in (64, 16, 4, 1, 0):
            last, first = (self._first_of_each_cost(side, margin) for side in (before, after))
            undecided = numpy.concatenate([count - 1 - last, count + first])
            if _ExactSolver.cells(self._costs[undecided].tolist()) <= _TABLE_CELLS:
                break
        taken = numpy.zeros(len(self._costs), bool)
        taken[:count], taken[undecided] = True, False
        return taken, undecided

    def _first_of_each_cost(self, costs: _Array, count: int) -> _Array:
        """Returns the indexes of the first `count` entries of each value, rising."""
        distinct = set(self._owner_costs.tolist())
        firsts = [numpy.flatnonzero(costs == cost)[:count].copy() for cost in distinct]
        return numpy.sort(numpy.concatenate(firsts))

    def _counts(self, units: _Array | slice) -> list[int]:
        counts = numpy.bincount(self._owners[units], minlength=len(self._owner_costs))
        return list(map(int, counts))


class _ExactSolver:
    """The 0/1 knapsack over a few units, solved for every budget by dynamic programming.

    Unit by unit, best[b] = max(best[b], best[b - cost] + gain). Budgets are counted in steps of the
    costs' greatest common divisor.
    """

    @staticmethod
    def cells(costs: Sequence[int]) -> int:
        """Returns the size of the table that units of these costs would need."""
        return len(costs) * sum(costs) // (math.gcd(*costs) or 1)

    def __init__(self, gains: _Array, costs: Sequence[int]) -> None:
        self._step = math.gcd(*costs) or 1
        self._costs = [cost // self._step for cost in costs]
        self._best = numpy.zeros(sum(self._costs) + 1)
        self._took = []  # for each unit, one bit for each budget from its cost up
        for gain, cost in zip(gains, self._costs, strict=True):
            with_it, without = self._best[:-cost] + gain, self._best[cost:]
            self._took.append(numpy.packbits(with_it > without, bitorder="little"))
            numpy.maximum(without, with_it, out=without)

    def least_cost(self, gain: float) -> int:
        """Returns the smallest budget that reaches that gain."""
        return int((self._best < gain).sum()) * self._step

    def choice(self, budget: int) -> list[int]:
        """Returns the indexes of the units that give the most gain within that budget."""
        at, chosen = max(0, min(budget // self._step, len(self._best) - 1)), []
        for index in reversed(range(len(self._costs))):
            rest = at - self._costs[index]
            if rest >= 0 and (self._took[index][rest // 8] >> (rest % 8)) & 1:
                chosen.append(index)
                at = rest
        return chosen
