"""Measures how well a model predicts each next token of a text, in separate windows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from lorafold.calibration.network import Network
from lorafold.deferred import torch
from lorafold.errors import UnsupportedError
from lorafold.storage.tensors import LazyTensor

_TOKENS_AT_ONCE = 512


@dataclass(frozen=True)
class Prediction:
    """A model's final states for a text, from which its logits, states·headᵀ, follow.

    The logits are formed a tile at a time, since all of them would take more memory than a block.
    """

    network: Network
    head: LazyTensor  # (vocabulary, hidden)
    states: torch.Tensor  # (tokens, hidden): what the final norm hands to the head
    targets: torch.Tensor  # (tokens,): the token that really came next

    def logits(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yields each tile of the (tokens, vocabulary) logits, after the slice of its tokens."""
        for _, tile in self.network.tiles(self.head):
            for start in range(0, len(self.states), _TOKENS_AT_ONCE):
                rows = slice(start, start + _TOKENS_AT_ONCE)
                yield rows, self.network.capped(self.states[rows] @ tile.T)

    @cached_property
    def log_totals(self) -> torch.Tensor:
        """The logarithm of softmax's divisor for each token, log Σ exp(logits): (tokens,)."""
        totals = torch.full_like(self.states[:, 0], -torch.inf)
        for rows, logits in self.logits():
            totals[rows] = totals[rows].logaddexp(logits.logsumexp(1))
        return totals


def predict(network: Network, windows: list[torch.Tensor], stage: str) -> Prediction:
    """Runs batches of windows through a model, and returns its prediction of each next token."""
    if not (head := network.head):
        raise UnsupportedError(
            "--evaluate needs a model with a language head, and this has none; leave out --evaluate"
        )
    batches = network.start(windows)
    for number, _ in network.each_block(stage):
        network.run(number, batches)
    states = torch.cat([network.final_norm()(b.stream[:, :-1]).flatten(0, 1) for b in batches])
    return Prediction(
        network, head, states, torch.cat([b.tokens[:, 1:].flatten() for b in batches])
    )


def perplexity(prediction: Prediction) -> float:
    """Returns exp(-mean(log p)), where p is the probability of each token that really came next."""
    states, targets, target_logits = prediction.states, prediction.targets, 0.0
    for start, tile in prediction.network.tiles(prediction.head):
        here = (targets >= start) & (targets < start + len(tile))
        logits = (states[here] * tile[targets[here] - start]).cpu().double().sum(1)
        target_logits += prediction.network.capped(logits).sum().item()
    return (
        ((prediction.log_totals.cpu().double().sum() - target_logits) / len(targets)).exp().item()
    )


def divergence(reference: Prediction, other: Prediction) -> float:
    """Returns the mean over tokens of KL(p ‖ q) in nats, for the reference p and the other q.

    With d = log q - log p, it sums p·(exp(d) - 1 - d) over the vocabulary. That equals the usual -Σ
    p·d, but its terms are never negative and so do not cancel.
    """
    total = 0.0
    for (rows, log_p), (_, log_q) in zip(reference.logits(), other.logits(), strict=True):
        log_p = log_p.sub_(reference.log_totals[rows, None])
        log_q = log_q.sub_(other.log_totals[rows, None])
        log_ratio = log_q.sub_(log_p).clamp_max_(80)
        total += log_ratio.expm1().sub_(log_ratio).mul_(log_p.exp_()).sum().item()
    return total / len(reference.targets)
