"""Sums products over all the tokens of a text, as least squares needs them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

from lorafold.deferred import torch
from lorafold.linalg.factored import gram_of


def token_gram(rows: torch.Tensor, others: torch.Tensor | None = None) -> torch.Tensor:
    """Returns rowsᵀ·others, or rowsᵀ·rows, summed over all tokens, in float64 on the CPU."""
    tall = rows.flatten(0, -2)
    sums = gram_of(tall, widened=False) if others is None else tall.T @ others.flatten(0, -2)
    return sums.cpu().double()


def summed(grams: Iterable[torch.Tensor]) -> torch.Tensor:
    """Returns the sum of the matrices, which it forms in the first of them."""
    return reduce(torch.Tensor.add_, grams)
