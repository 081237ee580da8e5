"""Chooses whole heads, and channels within them, so that groups and sizes stay equal."""

from __future__ import annotations

from lorafold.architectures.core.widths import KeptIndices, Widths
from lorafold.deferred import torch


def best(scores: torch.Tensor, count: int) -> list[int]:
    """In rising order of position; of equal scores, the first."""
    return sorted(scores.argsort(descending=True, stable=True)[:count].tolist())


def best_heads(
    scores: torch.Tensor, old: Widths, new: Widths, pairing: torch.Tensor | None = None
) -> dict[str, KeptIndices]:
    """`scores` are of the value channels, and `pairing` of the query and key channels."""
    scores = scores.view(old.heads, old.head_dim)
    of_heads = scores.topk(new.head_dim).values.sum(1).view(old.kv_heads, -1)
    group, kept_group = old.heads // old.kv_heads, new.heads // new.kv_heads
    groups = best(of_heads.topk(kept_group).values.sum(1), new.kv_heads)
    heads = [g * group + head for g in groups for head in best(of_heads[g], kept_group)]

    def channels(of: torch.Tensor, chosen: list[int], count: int) -> KeptIndices:
        rows = of.view(-1, old.head_dim)
        kept = [h * old.head_dim + i for h in chosen for i in best(rows[h], new.head_dim)]
        return KeptIndices(count * old.head_dim, kept)

    return {
        "H": channels(scores, heads, old.heads),
        "Q": channels(scores if pairing is None else pairing, heads, old.heads),
        "KV": channels(scores, groups, old.kv_heads),
    }
