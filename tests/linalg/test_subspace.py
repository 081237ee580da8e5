"""The leading directions of a long sum, against the dense SVD in float64."""

import pytest
import torch

from lorafold.linalg import subspace
from lorafold.linalg.factored import Factors
from tests.support.plain import noise

RANK, TERMS = 6, 160
SHAPES = {"by Gram matrices": (420, 300), "by the factors": (90, 140)}


def independent(up, down):
    return up, down


def falling(up, down):
    return up * 0.9 ** torch.arange(TERMS), down


def one_large(up, down):
    return up * torch.tensor([1.0] * (TERMS - 1) + [3.0]), down


def skewed(up, down):
    lengths = 10 ** (3 * noise(TERMS, seed=7))
    return up * lengths, down / lengths[:, None]


def checkpoints(up, down, drift=0.02):
    return up[:, :4].repeat(1, 40) + drift * up, down[:4].repeat(40, 1) + drift * down


def far_checkpoints(up, down):
    return checkpoints(up, down, 0.2)


def cancelling(up, down):
    first = up[:, :80]
    return torch.cat([first, 1e-3 * up[:, 80:] - first], 1), down[:80].repeat(2, 1)


def half_untrained(up, down):
    return up * (torch.arange(TERMS) % 2), down


def tiny(up, down):
    return up * 1e-25, down


def huge(up, down):
    return up * 1e20, down


KINDS = [independent, falling, one_large, skewed, checkpoints, far_checkpoints, cancelling]


def factors(shape):
    return noise(shape[0], TERMS, seed=1), noise(TERMS, shape[1], seed=2)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("kind", [*KINDS, half_untrained, tiny, huge])
def test_the_error_is_nearly_the_least_and_is_known(kind, shape):
    pair = Factors(*kind(*factors(shape)))
    assert subspace.is_quicker(pair, RANK)
    found, rest = subspace.leading(pair, RANK, torch.Generator().manual_seed(0))
    best, exact = found.truncated(RANK), pair.up.double() @ pair.down.double()
    error = (exact - best.up.double() @ best.down.double()).norm().item()
    assert error <= 1.002 * torch.linalg.svdvals(exact)[RANK:].norm()
    assert (rest + found.squared_distance(best)) ** 0.5 / error == pytest.approx(1, rel=1e-3)
    assert (rest + found.squared_norm) ** 0.5 / exact.norm() == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_terms_that_cancel_leave_exactly_nothing(shape):
    up, down = factors(shape)
    pair = Factors(up, down) + Factors(-up, down)
    found, rest = subspace.leading(pair, RANK, torch.Generator().manual_seed(0))
    assert rest == found.squared_norm == 0
