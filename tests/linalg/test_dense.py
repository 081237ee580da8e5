"""The randomised SVD, on matrices of low rank that it must recover."""

import pytest
import torch

from lorafold.linalg import dense
from tests.support import plain


@pytest.mark.parametrize("shape", [(500, 300), (300, 500), (40, 30)])
def test_a_low_rank_matrix_is_recovered_however_its_values_fall(shape):
    up, down = plain.noise(shape[0], 8) * torch.logspace(0, -5, 8), plain.noise(8, shape[1], seed=1)
    factors = dense.randomised_svd(up @ down, 8, torch.Generator().manual_seed(0))
    assert (factors.up @ factors.down - up @ down).norm() < 2e-6 * (up @ down).norm()
