"""Measures a model's KL divergence from the original, and gives the gradients that lower it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache

from lorafold.calibration.network import Network
from lorafold.calibration.whole_network import WholeNetwork
from lorafold.deferred import torch

_TOKENS_AT_ONCE = 256  # whose logits are in memory
_REMEMBERED_BATCHES = 64  # generated text is used twice


class HealingTeacher:
    """The original model, whole in memory. It remembers its last states for recent batches."""

    def __init__(self, original: Network, held_back: Sequence[torch.Tensor]) -> None:
        self._whole = WholeNetwork(original, holds_blocks=True)
        self._held_back = [(tokens, self._whole.states(tokens)) for tokens in held_back]
        self._states = lru_cache(_REMEMBERED_BATCHES)(self._whole.states)

    def add_gradients(self, student: WholeNetwork, tokens: torch.Tensor) -> None:
        """Backpropagates a student's mean divergence on a batch."""
        wanted, states = self._states(tokens), student.states(tokens)
        cut_off = states.detach().requires_grad_()
        for theirs, ours in _in_parts(wanted, cut_off):
            logits = student.logits(ours)
            # The divergence's gradient for the logits is the difference of the probabilities.
            difference = logits.detach().softmax(1).sub_(self._whole.logits(theirs).softmax(1))
            logits.backward(difference.div_(len(states)))
        states.backward(cut_off.grad)

    def held_back_loss(self, student: WholeNetwork) -> float:
        """Returns the sum of the student's mean divergences on the held-back batches."""
        loss = 0.0
        for tokens, wanted in self._held_back:
            for theirs, ours in _in_parts(wanted, student.states(tokens)):
                log_p = self._whole.logits(theirs).log_softmax(1)
                log_q = student.logits(ours).log_softmax(1)
                loss += (log_p.exp() * (log_p - log_q)).sum().item() / len(wanted)
        return loss


def _in_parts(*states: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    return zip(*(own.split(_TOKENS_AT_ONCE) for own in states), strict=True)
