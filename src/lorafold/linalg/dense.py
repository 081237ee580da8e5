"""Singular values and low-rank approximations of a full matrix, which has no thin factors."""

from __future__ import annotations

from lorafold.deferred import torch
from lorafold.linalg.factored import Factors, gram_of
from lorafold.linalg.fitting import top_directions

_OVERSAMPLING = 16  # the least by which the sketch is wider than the rank
_ITERATIONS = 4  # of the power method


def singular_values(matrix: torch.Tensor) -> torch.Tensor:
    """Returns all singular values of a matrix M, in falling order and in float64.

    They are the roots of the eigenvalues of MᵀM or MMᵀ, whichever is smaller.
    """
    tall = matrix if len(matrix) >= matrix.shape[1] else matrix.T
    squares: torch.Tensor = torch.linalg.eigvalsh(gram_of(tall))
    return squares.flip(0).clamp_min(0).sqrt()


def sketch_width(rank: int) -> int:
    """Returns the number of directions that a random sketch follows, for a result of that rank."""
    return rank + max(_OVERSAMPLING, rank // 4)


def randomised_svd(matrix: torch.Tensor, rank: int, generator: torch.Generator) -> Factors:
    """Returns factors whose product is close to the best approximation of M at that rank.

    For a tall M: (out, in), the product is M·V·Vᵀ, where V: (in, rank) holds the leading right
    singular vectors. They are exact if the rank is about a quarter of `in` or more. Otherwise they
    come from a random sketch, refined by the power method. A wide M is transposed first.
    """
    if len(matrix) < matrix.shape[1]:
        transposed = randomised_svd(matrix.T, rank, generator)
        return Factors(transposed.down.T, transposed.up.T)
    width = sketch_width(rank)
    if 4 * width > matrix.shape[1]:
        basis = _right_singular_vectors(matrix, rank)
        up = matrix @ basis
    else:
        basis = torch.randn(matrix.shape[1], width, generator=generator, dtype=torch.float32).to(
            matrix
        )
        for _ in range(_ITERATIONS):
            basis = torch.linalg.qr(matrix.T @ (matrix @ basis)).Q
        sketch = matrix @ basis
        directions = _right_singular_vectors(sketch, rank)
        up, basis = sketch @ directions, basis @ directions
    # Gives the elements of both factors the same typical size, as `Factors.truncated` does.
    sizes = up.norm(dim=0).sqrt() * (matrix.shape[1] / len(matrix)) ** 0.25
    return Factors(up / sizes.masked_fill(sizes == 0, 1.0), (basis * sizes).T)


def _right_singular_vectors(tall: torch.Tensor, count: int) -> torch.Tensor:
    """Returns the leading right singular vectors of (rows, n), as an (n, count) matrix."""
    return top_directions(gram_of(tall), count).to(tall)


def squared_norm(matrix: torch.Tensor) -> float:
    """Returns ‖M‖², the sum of a matrix's squared elements. Rows are added up in float64."""
    return float(matrix.norm(dim=1).double().square().sum())
