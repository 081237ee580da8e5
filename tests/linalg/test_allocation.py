"""The allocation of rank, against trying every one."""

from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorafold.linalg.allocation import Knapsack

GAINS = st.lists(st.integers(0, 50), max_size=4).map(lambda row: sorted(row, reverse=True))
OWNERS = st.lists(st.tuples(GAINS, st.integers(1, 40)), min_size=1, max_size=4)


def outcome(owners, counts):
    """The cost, and the gain forgone."""
    chosen = list(zip(owners, counts, strict=True))
    return sum(c * n for (_, c), n in chosen), sum(sum(row[n:]) for (row, _), n in chosen)


def outcomes(owners):
    return [outcome(owners, n) for n in product(*(range(len(row) + 1) for row, _ in owners))]


@pytest.mark.slow
@given(OWNERS, st.integers(0, 200))
def test_no_choice_within_the_budget_loses_less(owners, budget):
    cost, loss = outcome(owners, Knapsack(*zip(*owners, strict=True)).best_within(budget))
    assert cost <= budget
    assert loss == pytest.approx(min(lost for spent, lost in outcomes(owners) if spent <= budget))


@given(OWNERS, st.integers(0, 200))
def test_no_choice_within_the_loss_costs_less(owners, allowed):
    cost, loss = outcome(owners, Knapsack(*zip(*owners, strict=True)).cheapest_within(allowed))
    assert loss <= allowed
    assert cost == min(spent for spent, lost in outcomes(owners) if lost <= allowed)
