"""Spends bytes on rank where they remove the most squared error.

This is a knapsack. Taking units of rank by gain per byte is right except near the point at which
the budget ends, so the units on both sides of that point are then chosen again, exactly.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from lorafold.deferred import torch

_TABLE_CELLS = 10**8  # bounds the time and memory of the exact step


class Unit(NamedTuple):
    owner: int
    gain: float
    cost: int


class Knapsack:
    def __init__(self, gains: Sequence[Sequence[float]], costs: Sequence[int]) -> None:
        """For each owner, the falling gains of its further units, and the cost of one."""
        self._owners = len(costs)
        units = (Unit(i, gain, costs[i]) for i, row in enumerate(gains) for gain in row if gain > 0)
        self._units = sorted(units, key=lambda unit: -unit.gain / unit.cost)

    def best_within(self, budget: int) -> list[int]:
        """How many units each owner gets, for the most gain at no more than that cost."""
        spent = count = 0
        for unit in self._units:
            if (spent := spent + unit.cost) > budget:
                break
            count += 1
        fixed, table = self._around(count)
        return self._counts(fixed + table.choice(budget - sum(unit.cost for unit in fixed)))

    def cheapest_within(self, loss: float) -> list[int]:
        """Likewise, for the least cost at which the gains forgone are no more than `loss`."""
        forgone, count = 0.0, len(self._units)
        for unit in reversed(self._units):
            if (forgone := forgone + unit.gain) > loss:
                break
            count -= 1
        fixed, table = self._around(count)
        open_gain = math.fsum(unit.gain for unit in _without(self._units, fixed))
        choice = table.choice(table.least_cost(open_gain - loss))
        enough = math.fsum(u.gain for u in _without(self._units, fixed + choice)) <= loss
        return self._counts(fixed + choice if enough else self._units[:count])

    def _around(self, count: int) -> tuple[list[Unit], _Table]:
        """Keeps the first `count` units, but for the last few of each cost, which stay open."""
        taken, left = self._units[:count], self._units[count:]
        for reach in (64, 16, 4, 1, 0):
            undecided = _first_of_each_cost(taken[::-1], reach) + _first_of_each_cost(left, reach)
            if _Table.cells(undecided) <= _TABLE_CELLS:
                break
        return _without(taken, undecided), _Table(undecided)

    def _counts(self, units: list[Unit]) -> list[int]:
        counts = Counter(unit.owner for unit in units)
        return [counts[owner] for owner in range(self._owners)]


def _first_of_each_cost(units: list[Unit], count: int) -> list[Unit]:
    seen = Counter[int]()
    chosen = []
    for unit in units:
        seen[unit.cost] += 1
        if seen[unit.cost] <= count:
            chosen.append(unit)
    return chosen


def _without(units: list[Unit], others: list[Unit]) -> list[Unit]:
    identities = set(map(id, others))  # an owner may have several equal units
    return [unit for unit in units if id(unit) not in identities]


class _Table:
    """The most gain that some of the units give, for every budget."""

    @staticmethod
    def cells(units: list[Unit]) -> int:
        costs = [unit.cost for unit in units]
        return len(costs) * sum(costs) // (math.gcd(*costs) or 1)

    def __init__(self, units: list[Unit]) -> None:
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
        return int((self._best < gain).sum()) * self._step

    def choice(self, budget: int) -> list[Unit]:
        at, chosen = max(0, min(budget // self._step, len(self._best) - 1)), []
        for index in reversed(range(len(self._units))):
            if self._took[index, at]:
                chosen.append(self._units[index])
                at -= self._units[index].cost // self._step
        return chosen
