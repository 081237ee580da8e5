"""The part of a weight that an initialisation moves out of the base and into the factors."""

from __future__ import annotations

from lorafold.deferred import torch


def principal_part(weight: torch.Tensor, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """PiSSA: the factors of the best approximation of that rank."""
    left, values, right = torch.linalg.svd(weight, full_matrices=False)
    return left[:, :rank] * values[:rank], right[:rank].clone()


def leading_qr_part(weight: torch.Tensor, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """OLoRA: Q[:, :rank] and R[:rank], of which Q depends only on the first columns."""
    basis = torch.linalg.qr(weight[:, :rank]).Q
    return basis, basis.T @ weight
