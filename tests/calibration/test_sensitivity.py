"""The order of a pair's directions, against dense float64 arithmetic."""

import pytest
import torch

from lorafold.calibration.adapters import sensitivity
from lorafold.linalg.factored import Factors


def root(matrix):
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.clamp_min(0).sqrt() @ vectors.T


@pytest.mark.parametrize("seed", range(3))
def test_the_first_directions_lose_the_least_and_the_values_say_how_much(seed, monkeypatch):
    """Every input meets every gradient, so that the two-sided measure is exact."""
    monkeypatch.setattr(sensitivity, "_RIDGE", 0.0)
    torch.manual_seed(seed)
    up, down = torch.randn(9, 5).double(), torch.randn(5, 7).double()
    inputs = torch.randn(400, 7).double() * torch.logspace(0, -1, 7)
    gradients = torch.randn(300, 9).double() * torch.logspace(-1, 0, 9)
    own = sensitivity.Sensitivity(Factors(up, down))
    for gradient in gradients:
        own.add(inputs @ own.pair.down.T, (gradient @ own.pair.up).expand(len(inputs), -1))
    pair, values = own.ordered(len(inputs) * len(gradients))

    left, right = (root(side.T @ side / len(side)) for side in (gradients, inputs))
    best = torch.linalg.svdvals(left @ up @ down @ right)[:5]
    torch.testing.assert_close(values, best, rtol=1e-2, atol=0)
    torch.testing.assert_close(pair.up @ pair.down, up @ down)
    for rank in range(1, 5):
        lost = left @ (up @ down - pair.up[:, :rank] @ pair.down[:rank]) @ right
        assert lost.norm().item() == pytest.approx(best[rank:].norm().item(), rel=1e-3)
