"""Random matrices R of shape (new rank, old rank), scaled so that the mean RᵀR is the identity."""

from __future__ import annotations

from lorafold.deferred import torch


def gaussian(rows: int, columns: int, generator: torch.Generator) -> torch.Tensor:
    return torch.randn(rows, columns, generator=generator, dtype=torch.float64).div_(rows**0.5)


def sparse(rows: int, columns: int, density: float, generator: torch.Generator) -> torch.Tensor:
    """Random signs. A row that would be empty gets one entry, which the scale allows for."""
    chosen = torch.rand(rows, columns, generator=generator, dtype=torch.float32) < density
    spare = torch.randint(columns, (rows,), generator=generator)
    chosen[torch.arange(rows), spare] |= ~chosen.any(1)
    signs = torch.randint(2, (rows, columns), generator=generator, dtype=torch.float64) * 2 - 1
    share = density + (1 - density) ** columns / columns
    matrix: torch.Tensor = signs * chosen * (rows * share) ** -0.5
    return matrix
