"""The SVD of a product, against the dense SVD in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lorafold.linalg.factored import Factors
from tests.support.plain import noise
from tests.support.single_files import truncated

SIDES = st.integers(1, 30)


@given(SIDES, SIDES, st.integers(1, 12), st.integers(1, 12), st.integers(0, 5), st.integers(0, 99))
def test_truncation_is_optimal_however_the_factors_are_scaled(out, width, rank, kept, skew, seed):
    lengths = 10 ** (skew * noise(rank, seed=seed).double())
    up, down = noise(out, rank, seed=seed + 1) * lengths, noise(rank, width, seed=seed + 2)
    factors = Factors(up, down / lengths[:, None])
    product, best = factors.up @ factors.down, factors.truncated(kept)
    torch.testing.assert_close(best.up @ best.down, truncated(product, kept), atol=1e-5, rtol=0)
    distance = (product - best.up @ best.down).norm().item()
    assert factors.squared_distance(best) ** 0.5 == pytest.approx(distance, abs=1e-5)
    values = torch.linalg.svdvals(product)[:rank]
    torch.testing.assert_close(factors.singular_values()[: len(values)], values, atol=1e-5, rtol=0)


def test_a_high_rank_has_the_dense_singular_values():
    factors = Factors(noise(2500, 150, seed=1), noise(150, 160, seed=2))
    expected = torch.linalg.svdvals(factors.up.double() @ factors.down.double())[:150]
    torch.testing.assert_close(factors.singular_values(), expected)
    lost = factors.squared_distance(factors.truncated(70))
    assert lost == pytest.approx(expected[70:].square().sum().item())


def test_a_small_difference_of_large_products_is_resolved():
    up, down = noise(40, 4, seed=1).double(), noise(4, 30, seed=2).double()
    factors = Factors(up + 1e-3 * noise(40, 4, seed=3), down + 1e-3 * noise(4, 30, seed=4))
    factors += Factors(-up, down)
    best, product = factors.truncated(3), factors.up @ factors.down
    assert (best.up @ best.down - truncated(product, 3)).norm() < 1e-6 * product.norm()
