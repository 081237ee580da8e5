"""Least squares from Gram matrices, in float64, pulled toward a prior where data is thin."""

from __future__ import annotations

from lorafold.deferred import torch

_DROPPED_AT_ONCE = 32
_NOISE = 3e-4  # of a sum that was formed in float32, at most


def damped(gram: torch.Tensor, strength: float) -> torch.Tensor:
    """Adds to the diagonal in proportion to its median, which a few huge channels do not move."""
    diagonal = gram.diagonal()
    alive = diagonal[diagonal > 0]
    usual = alive.median().item() if len(alive) else 1.0
    result = gram.clone()
    result.diagonal().mul_(1 + _NOISE).add_(strength * usual)
    return result


def ridge(gram: torch.Tensor, cross: torch.Tensor, strength: float) -> torch.Tensor:
    """The change D of a map that best explains its errors E ≈ X·Dᵀ, from XᵀX and EᵀX."""
    return torch.cholesky_solve(cross.T, torch.linalg.cholesky(damped(gram, strength))).T


def top_directions(gram: torch.Tensor, count: int) -> torch.Tensor:
    vectors: torch.Tensor = torch.linalg.eigh(gram).eigenvectors
    return vectors[:, -count:].flip(1)


def symmetric_solve(left: torch.Tensor, right: torch.Tensor, sum_: torch.Tensor) -> torch.Tensor:
    """The symmetric S with left·S·right + right·S·left = sum_; left and right positive definite."""
    whiten = torch.linalg.inv(torch.linalg.cholesky(left)).T
    values, vectors = torch.linalg.eigh(whiten.T @ right @ whiten)
    basis = whiten @ vectors  # makes `left` the identity and `right` diagonal
    solution: torch.Tensor = basis @ (basis.T @ sum_ @ basis / (values + values[:, None])) @ basis.T
    return solution


def greedy_columns(weight: torch.Tensor, gram: torch.Tensor, count: int) -> list[int]:
    """The `count` inputs to keep, dropping those that the rest can best stand in for."""
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(damped(gram, 0.01)))
    weight, kept = weight.clone(), torch.ones(len(gram), dtype=torch.bool)
    at_once = max(1, min(_DROPPED_AT_ONCE, len(gram) // 48))
    for surplus in range(len(gram) - count, 0, -at_once):
        costs = torch.where(kept, weight.square().sum(0) / inverse.diagonal(), torch.inf)
        dropped = costs.argsort(stable=True)[: min(at_once, surplus)]
        share = torch.linalg.solve(inverse[dropped][:, dropped], inverse[dropped])
        weight.addmm_(weight[:, dropped], share, alpha=-1)
        inverse.addmm_(inverse[:, dropped], share, alpha=-1)
        kept[dropped] = False
    return kept.nonzero()[:, 0].tolist()


def group_costs(weight: torch.Tensor, gram: torch.Tensor, size: int) -> torch.Tensor:
    """The squared size of what each run of `size` inputs adds to the output."""
    runs = [slice(start, start + size) for start in range(0, len(gram), size)]
    return torch.stack([(weight[:, r] @ gram[r, r] * weight[:, r]).sum() for r in runs])
