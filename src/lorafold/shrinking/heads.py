"""Chooses attention heads, and channels in them, so that heads and groups stay equal in size."""

from __future__ import annotations

from lorafold.architectures.core.widths import KeptIndices, Widths
from lorafold.deferred import torch


def top_indices(scores: torch.Tensor, count: int) -> list[int]:
    """Returns the positions of the `count` highest scores, in rising order.

    Of equals, the first.
    """
    return sorted(scores.argsort(descending=True, stable=True)[:count].tolist())


def best_heads(
    scores: torch.Tensor, old: Widths, new: Widths, query_key_scores: torch.Tensor | None = None
) -> dict[str, KeptIndices]:
    """Returns the channels that the roles "H", "Q" and "KV" keep in one block.

    `scores` rates the value channels and `query_key_scores` the query and key channels, which by
    default follow the values. Both are (heads · head_dim,). A head counts by the best channels that
    it would keep, and a key-value group by the best heads that it would keep.
    """
    scores = scores.view(old.heads, old.head_dim)
    head_scores = scores.topk(new.head_dim).values.sum(1).view(old.kv_heads, -1)
    group_size, kept_group_size = old.heads // old.kv_heads, new.heads // new.kv_heads
    groups = top_indices(head_scores.topk(kept_group_size).values.sum(1), new.kv_heads)
    heads = [
        g * group_size + head
        for g in groups
        for head in top_indices(head_scores[g], kept_group_size)
    ]

    def channels(channel_scores: torch.Tensor, chosen: list[int], count: int) -> KeptIndices:
        rows = channel_scores.view(-1, old.head_dim)
        kept = [h * old.head_dim + i for h in chosen for i in top_indices(rows[h], new.head_dim)]
        return KeptIndices(count * old.head_dim, kept)

    return {
        "H": channels(scores, heads, old.heads),
        "Q": channels(scores if query_key_scores is None else query_key_scores, heads, old.heads),
        "KV": channels(scores, groups, old.kv_heads),
    }
