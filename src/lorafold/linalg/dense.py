"""The leading part of a matrix that has no thin factors."""

from __future__ import annotations

from lorafold.deferred import torch
from lorafold.linalg.factored import Factors, gram_of
from lorafold.linalg.fitting import top_directions

_SPARE_COLUMNS = 16
_ITERATIONS = 4


def singular_values(matrix: torch.Tensor) -> torch.Tensor:
    """All of them, falling."""
    tall = matrix if len(matrix) >= matrix.shape[1] else matrix.T
    squares: torch.Tensor = torch.linalg.eigvalsh(gram_of(tall))
    return squares.flip(0).clamp_min(0).sqrt()


def randomised_svd(matrix: torch.Tensor, rank: int, generator: torch.Generator) -> Factors:
    """Exact where the rank is much of the matrix's side, and else by a randomised SVD."""
    if len(matrix) < matrix.shape[1]:
        turned = randomised_svd(matrix.T, rank, generator)
        return Factors(turned.down.T, turned.up.T)
    width = rank + max(_SPARE_COLUMNS, rank // 4)
    if 4 * width > matrix.shape[1]:
        basis = _main_rows(matrix, rank)
        up = matrix @ basis
    else:
        basis = torch.randn(matrix.shape[1], width, generator=generator, dtype=torch.float32).to(
            matrix
        )
        for _ in range(_ITERATIONS):
            basis = torch.linalg.qr(matrix.T @ (matrix @ basis)).Q
        sketch = matrix @ basis
        turn = _main_rows(sketch, rank)
        up, basis = sketch @ turn, basis @ turn
    # Elements of one size in both factors, as in `Factors.truncated`.
    sizes = up.norm(dim=0).sqrt() * (matrix.shape[1] / len(matrix)) ** 0.25
    return Factors(up / sizes.masked_fill(sizes == 0, 1.0), (basis * sizes).T)


def _main_rows(tall: torch.Tensor, count: int) -> torch.Tensor:
    return top_directions(gram_of(tall), count).to(tall)


def squared_norm(matrix: torch.Tensor) -> float:
    return float(matrix.norm(dim=1).double().square().sum())
