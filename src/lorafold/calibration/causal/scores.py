"""Measures how far the predictions of some networks are from those of a reference."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import ExitStack

from lorafold.calibration.causal.network import CausalNetwork
from lorafold.deferred import torch

_TOKENS_AT_ONCE = 32
_LOGITS_AT_ONCE = 2**26


def divergences(
    reference: CausalNetwork, others: Mapping[str, CausalNetwork], windows: Iterable[torch.Tensor]
) -> list[float]:
    """Returns each network's mean KL(reference ‖ network) in nats a token, on batches of tokens.

    The keys of `others` are the stages under which their progress is reported. The last position
    of a window, which predicts nothing in the text, is left out.
    """
    vocabulary = reference.model.skeleton.parameters[reference.parts.head].shape[0]
    tokens = [
        part
        for batch in windows
        for part in batch.split(max(1, _LOGITS_AT_ONCE // (vocabulary * batch.shape[1])))
    ]
    totals, networks = [0.0] * len(others), {"Evaluating the exact model": reference, **others}
    with ExitStack() as stack:
        batches = [stack.enter_context(network.started(tokens)) for network in networks.values()]
        for stage, network in networks.items():
            for _ in network.each_block(stage):
                pass
        for first, *rest in zip(*batches, strict=True):
            exact = reference.logits(first)[:, :-1]
            for index, (network, batch) in enumerate(zip(others.values(), rest, strict=True)):
                totals[index] += _summed_divergence(exact, network.logits(batch)[:, :-1])
    return [total / sum(batch[:, 1:].numel() for batch in tokens) for total in totals]


def _summed_divergence(reference: torch.Tensor, other: torch.Tensor) -> float:
    """Sums p·(exp(d) - 1 - d) for d = log q - log p, whose terms never cancel, as -p·d's do."""
    total = 0.0
    for ours, theirs in zip(reference, other, strict=True):
        for p, q in zip(ours.split(_TOKENS_AT_ONCE), theirs.split(_TOKENS_AT_ONCE), strict=True):
            log_p = p.log_softmax(-1)
            log_ratio = q.log_softmax(-1).sub_(log_p).clamp_max_(80)
            total += log_ratio.expm1().sub_(log_ratio).mul_(log_p.exp_()).sum().item()
    return total
