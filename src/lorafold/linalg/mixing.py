"""TIES and DARE, which join updates of one weight so that they interfere less than in their sum."""

from __future__ import annotations

from collections.abc import Sequence

from lorafold.deferred import torch


def ties(updates: Sequence[torch.Tensor], weights: Sequence[float], density: float) -> torch.Tensor:
    """Returns the TIES merge of full updates, which all have the shape of the result.

    Each update keeps only the share `density` of its elements that are largest. The sign of their
    sum is elected for each element, and the result is the mean of weight·update over the updates
    that have that sign. As in PEFT, the weights count only after the election.
    """
    trimmed = [_largest(update, density) for update in updates]
    elected = torch.where(sum(trimmed[1:], trimmed[0]) >= 0, 1, -1)
    total, count = torch.zeros_like(trimmed[0]), torch.zeros_like(trimmed[0])
    for update, weight in zip(trimmed, weights, strict=True):
        agrees = update.sign() == elected
        total.add_(update * agrees, alpha=weight)
        count += agrees
    return total.div_(count.clamp_min_(1))


def _largest(update: torch.Tensor, density: float) -> torch.Tensor:
    """Returns a copy that keeps the largest share of the elements by size, with zeros elsewhere."""
    flat = update.flatten()
    kept = flat.abs().topk(int(density * len(flat)), sorted=False).indices
    return torch.zeros_like(flat).index_copy_(0, kept, flat[kept]).view(update.shape)


def dare(
    updates: Sequence[torch.Tensor],
    weights: Sequence[float],
    density: float,
    generator: torch.Generator,
) -> torch.Tensor:
    """Returns the DARE merge of full updates: Σ weight·mask·update / density.

    Each mask keeps an element with the probability `density`, so that on average the result is the
    weighted sum.
    """
    total = torch.zeros_like(updates[0])
    for update, weight in zip(updates, weights, strict=True):
        kept = (
            torch.rand(update.shape, generator=generator, dtype=torch.float32).to(update.device)
            < density
        )
        total.add_(update * kept, alpha=weight / density)
    return total
