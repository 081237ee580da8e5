"""Shares a budget of bytes among modules, as rank where it removes the most squared error.

This is a knapsack problem. Taking units of rank in the order of their gain per byte is right except
near the point at which the budget ends, so the units on both sides of that point are then chosen
again, exactly.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from lorafold.deferred import torch

_TABLE_CELLS = 10**8  # bounds the time and memory of the exact step


class _RankUnit(NamedTuple):
    """One more rank for the module `owner`, with the squared error it removes and its bytes."""

    owner: int
    gain: float
    cost: int


class Knapsack:
    """The choice of how many units of rank each module gets, under a bound on cost or on error.

    `gains[i]` holds the squared error that each further unit of module i removes, in falling order,
    and `costs[i]` is the cost of one unit of it. A unit without gain is never taken.
    """

    def __init__(self, gains: Sequence[Sequence[float]], costs: Sequence[int]) -> None:
        self._owners = len(costs)
        units = (
            _RankUnit(i, gain, costs[i]) for i, row in enumerate(gains) for gain in row if gain > 0
        )
        self._units = sorted(units, key=lambda unit: -unit.gain / unit.cost)

    def best_within(self, budget: int) -> list[int]:
        """Returns each module's number of units, for the most gain at a cost within `budget`."""
        spent = count = 0
        for unit in self._units:
            if (spent := spent + unit.cost) > budget:
                break
            count += 1
        fixed, solver = self._split_near(count)
        return self._counts(fixed + solver.choice(budget - sum(unit.cost for unit in fixed)))

    def cheapest_within(self, loss: float) -> list[int]:
        """Returns each module's number of units, for the least cost within a bound on error.

        The gains of the units that are not taken sum to no more than `loss`.
        """
        forgone, count = 0.0, len(self._units)
        for unit in reversed(self._units):
            if (forgone := forgone + unit.gain) > loss:
                break
            count -= 1
        fixed, solver = self._split_near(count)
        open_gain = math.fsum(unit.gain for unit in _without(self._units, fixed))
        choice = solver.choice(solver.least_cost(open_gain - loss))
        enough = math.fsum(u.gain for u in _without(self._units, fixed + choice)) <= loss
        return self._counts(fixed + choice if enough else self._units[:count])

    def _split_near(self, count: int) -> tuple[list[_RankUnit], _ExactSolver]:
        """Returns the units that are surely taken, and a solver for those near the cut.

        The greedy choice is the first `count` units. Of each cost, the last few before that cut and
        the first few after it are left to the solver, as many as its table allows.
        """
        taken, left = self._units[:count], self._units[count:]
        for margin in (64, 16, 4, 1, 0):
            undecided = _first_of_each_cost(taken[::-1], margin) + _first_of_each_cost(left, margin)
            if _ExactSolver.cells(undecided) <= _TABLE_CELLS:
                break
        return _without(taken, undecided), _ExactSolver(undecided)

    def _counts(self, units: list[_RankUnit]) -> list[int]:
        counts = Counter(unit.owner for unit in units)
        return [counts[owner] for owner in range(self._owners)]


def _first_of_each_cost(units: list[_RankUnit], count: int) -> list[_RankUnit]:
    seen = Counter[int]()
    chosen = []
    for unit in units:
        seen[unit.cost] += 1
        if seen[unit.cost] <= count:
            chosen.append(unit)
    return chosen


def _without(units: list[_RankUnit], others: list[_RankUnit]) -> list[_RankUnit]:
    identities = set(map(id, others))  # an owner may have several equal units
    return [unit for unit in units if id(unit) not in identities]


class _ExactSolver:
    """The 0/1 knapsack over a few units, solved for every budget by dynamic programming.

    Unit by unit, best[b] = max(best[b], best[b - cost] + gain). Budgets are counted in steps of the
    costs' greatest common divisor.
    """

    @staticmethod
    def cells(units: list[_RankUnit]) -> int:
        """Returns the size of the table that these units would need."""
        costs = [unit.cost for unit in units]
        return len(costs) * sum(costs) // (math.gcd(*costs) or 1)

    def __init__(self, units: list[_RankUnit]) -> None:
        self._units, self._step = units, math.gcd(*(unit.cost for unit in units)) or 1
        width = sum(unit.cost for unit in units) // self._step + 1
        self._best = torch.zeros(width, dtype=torch.float64)
        self._took = torch.zeros(len(units), width, dtype=torch.bool)
        for unit, took in zip(units, self._took, strict=True):
            cost = unit.cost // self._step
            with_it = self._best[:-cost] + unit.gain
            torch.gt(with_it, self._best[cost:], out=took[cost:])
            self._best[cost:].clamp_(min=with_it)

    def least_cost(self, gain: float) -> int:
        """Returns the smallest budget that reaches that gain."""
        return int((self._best < gain).sum()) * self._step

    def choice(self, budget: int) -> list[_RankUnit]:
        """Returns the units that give the most gain within that budget."""
        at, chosen = max(0, min(budget // self._step, len(self._best) - 1)), []
        for index in reversed(range(len(self._units))):
            if self._took[index, at]:
                chosen.append(self._units[index])
                at -= self._units[index].cost // self._step
        return chosen
