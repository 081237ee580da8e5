"""Solves least-squares problems from Gram matrices, in float64.

X: (tokens, in) holds a layer's inputs, `gram` is XᵀX: (in, in), and `weight` is W: (out, in). A fit
is damped, which pulls it toward no change in the directions where the data is thin.
"""

from __future__ import annotations

from lorafold.deferred import torch

_DROPPED_AT_ONCE = 32  # the most inputs that one step of `greedy_columns` drops
_NOISE = 3e-4  # the largest relative error of a Gram matrix that was summed in float32


def damped(gram: torch.Tensor, strength: float) -> torch.Tensor:
    """Returns gram + λ·I, where λ is `strength` times the median of the positive diagonal.

    Unlike the mean, the median is not moved by a few huge channels. The diagonal also grows by its
    own rounding error, which keeps the result positive definite.
    """
    diagonal = gram.diagonal()
    positive = diagonal[diagonal > 0]
    median = positive.median().item() if len(positive) else 1.0
    result = gram.clone()
    result.diagonal().mul_(1 + _NOISE).add_(strength * median)
    return result


def ridge(gram: torch.Tensor, cross: torch.Tensor, strength: float) -> torch.Tensor:
    """Returns the change D: (out, in) of a weight that best explains its errors, E ≈ X·Dᵀ.

    This is the ridge regression D = EᵀX·(XᵀX + λ·I)⁻¹, where `cross` is EᵀX: (out, in) and λ is as
    in `damped`.
    """
    return torch.cholesky_solve(cross.T, torch.linalg.cholesky(damped(gram, strength))).T


def top_directions(gram: torch.Tensor, count: int) -> torch.Tensor:
    """Returns the eigenvectors of the largest eigenvalues, largest first: (in, count)."""
    vectors: torch.Tensor = torch.linalg.eigh(gram).eigenvectors
    return vectors[:, -count:].flip(1)


def symmetric_solve(left: torch.Tensor, right: torch.Tensor, sum_: torch.Tensor) -> torch.Tensor:
    """Returns the symmetric S for which left·S·right + right·S·left = sum_.

    All are (n, n). `left` and `right` must be positive definite, and `sum_` symmetric.
    """
    whiten = torch.linalg.inv(torch.linalg.cholesky(left)).T
    values, vectors = torch.linalg.eigh(whiten.T @ right @ whiten)
    basis = whiten @ vectors  # makes `left` the identity and `right` diagonal
    solution: torch.Tensor = basis @ (basis.T @ sum_ @ basis / (values + values[:, None])) @ basis.T
    return solution


def greedy_columns(weight: torch.Tensor, gram: torch.Tensor, count: int) -> list[int]:
    """Returns the `count` inputs of W to keep, in rising order.

    As in Optimal Brain Surgeon, it drops the inputs that the others can best make up for. With H =
    XᵀX, dropping input j costs ‖W[:, j]‖² / H⁻¹[j, j]. A few of the cheapest go at a time, after
    which W and H⁻¹ are updated.
    """
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(damped(gram, 0.01)))
    weight, kept = weight.clone(), torch.ones(len(gram), dtype=torch.bool)
    at_once = max(1, min(_DROPPED_AT_ONCE, len(gram) // 48))
    for surplus in range(len(gram) - count, 0, -at_once):
        costs = torch.where(kept, weight.square().sum(0) / inverse.diagonal(), torch.inf)
        dropped = costs.argsort(stable=True)[: min(at_once, surplus)]
        compensation = torch.linalg.solve(inverse[dropped][:, dropped], inverse[dropped])
        weight.addmm_(weight[:, dropped], compensation, alpha=-1)
        inverse.addmm_(inverse[:, dropped], compensation, alpha=-1)
        kept[dropped] = False
    return kept.nonzero()[:, 0].tolist()


def group_costs(weight: torch.Tensor, gram: torch.Tensor, size: int) -> torch.Tensor:
    """Returns the squared size of what each group of inputs adds to the output: (in / size,).

    A group g is `size` consecutive inputs, such as one head's, and its cost is ‖X[:, g]·W[:, g]ᵀ‖².
    """
    runs = [slice(start, start + size) for start in range(0, len(gram), size)]
    return torch.stack([(weight[:, r] @ gram[r, r] * weight[:, r]).sum() for r in runs])
