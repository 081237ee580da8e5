"""How well a model predicts each next token, over separate windows."""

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
    """Logits are formed a tile at a time, since all of them would outweigh a block."""

    network: Network
    head: LazyTensor
    states: torch.Tensor
    targets: torch.Tensor

    def logits(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """Each tile, with its tokens."""
        for _, tile in self.network.tiles(self.head):
            for start in range(0, len(self.states), _TOKENS_AT_ONCE):
                rows = slice(start, start + _TOKENS_AT_ONCE)
                yield rows, self.states[rows] @ tile.T

    @cached_property
    def log_totals(self) -> torch.Tensor:
        totals = torch.full_like(self.states[:, 0], -torch.inf)
        for rows, logits in self.logits():
            totals[rows] = totals[rows].logaddexp(logits.logsumexp(1))
        return totals


def predict(network: Network, windows: list[torch.Tensor], stage: str) -> Prediction:
    if not (head := network.head):
        raise UnsupportedError("--evaluate needs a model with a language head, and this has none")
    batches = network.start(windows)
    for number, _ in network.each_block(stage):
        network.run(number, batches)
    states = torch.cat([network.final_norm()(b.stream[:, :-1]).flatten(0, 1) for b in batches])
    return Prediction(
        network, head, states, torch.cat([b.tokens[:, 1:].flatten() for b in batches])
    )


def perplexity(prediction: Prediction) -> float:
    states, targets, hits = prediction.states, prediction.targets, 0.0
    for start, tile in prediction.network.tiles(prediction.head):
        here = (targets >= start) & (targets < start + len(tile))
        hits += (states[here] * tile[targets[here] - start]).cpu().double().sum().item()
    return ((prediction.log_totals.cpu().double().sum() - hits) / len(targets)).exp().item()


def divergence(reference: Prediction, other: Prediction) -> float:
    """The mean KL, in nats, as a sum of terms that are never negative and so do not cancel."""
    total = 0.0
    for (rows, ours), (_, theirs) in zip(reference.logits(), other.logits(), strict=True):
        ours = ours.sub_(reference.log_totals[rows, None])
        theirs = theirs.sub_(other.log_totals[rows, None])
        gap = theirs.sub_(ours).clamp_max_(80)
        total += gap.expm1().sub_(gap).mul_(ours.exp_()).sum().item()
    return total / len(reference.targets)
