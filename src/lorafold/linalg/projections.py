"""Random projections that lower a rank: up·down becomes (up·Rᵀ)·(R·down).

R has the shape (new rank, old rank), is float64, and is scaled so that RᵀR is the identity on
average.
"""

from __future__ import annotations

from lorafold.deferred import torch


def gaussian(rows: int, columns: int, generator: torch.Generator) -> torch.Tensor:
    """Returns an R whose elements are normally distributed, with the variance 1 / rows."""
    return torch.randn(rows, columns, generator=generator, dtype=torch.float64).div_(rows**0.5)


def sparse(rows: int, columns: int, density: float, generator: torch.Generator) -> torch.Tensor:
    """Returns an R with random signs in the share `density` of its elements, and zeros elsewhere.

    A row that would be empty gets one element, which the scale allows for.
    """
    chosen = torch.rand(rows, columns, generator=generator, dtype=torch.float32) < density
    spare = torch.randint(columns, (rows,), generator=generator)
    chosen[torch.arange(rows), spare] |= ~chosen.any(1)
    signs = torch.randint(2, (rows, columns), generator=generator, dtype=torch.float64) * 2 - 1
    share = density + (1 - density) ** columns / columns
    matrix: torch.Tensor = signs * chosen * (rows * share) ** -0.5
    return matrix
