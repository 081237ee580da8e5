"""Heals the whole model at once, by distilling the original's predictions into it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from lorafold.calibration.network import Network
from lorafold.calibration.training import TrainingLength, TrainingTask, relative_rate, train
from lorafold.calibration.whole_network import WholeNetwork
from lorafold.deferred import torch
from lorafold.shrinking.healing.texts import HealingText
from lorafold.shrinking.healing.whitening import MEASURED_BATCHES, GradientWhitener

_RATE = 8e-4  # of each tensor's root mean square
_TOKENS_AT_ONCE = 256  # whose logits are in memory


def heal_by_model(
    original: Network,
    narrow: Network,
    text: HealingText,
    length: TrainingLength,
    save: Callable[[str, torch.Tensor], None],
) -> int:
    """Trains all but the embedding and the head on the KL divergence from the original.

    It saves the trained tensors, and returns the step at which they were best, or 0 for none.
    """
    teacher = WholeNetwork(original, holds_blocks=True)
    student = WholeNetwork(narrow, holds_blocks=True)
    trained = {
        n: p for n, p in student.model.named_parameters() if p is not student.embedding.weight
    }
    for tensor in trained.values():
        tensor.data = tensor.data.clone()  # it may still be a part of the caller's state dict
        tensor.requires_grad_()
    held_back = [(tokens, teacher.states(tokens)) for tokens in text.held_back]
    measured = text.steps[:MEASURED_BATCHES]
    whitener = GradientWhitener(student.model, lambda: [student.states(t) for t in measured])

    def divergences(wanted: torch.Tensor, states: torch.Tensor) -> Iterator[torch.Tensor]:
        for theirs, ours in zip(*(s.split(_TOKENS_AT_ONCE) for s in (wanted, states)), strict=True):
            log_p, log_q = (
                teacher.logits(theirs).log_softmax(1),
                student.logits(ours).log_softmax(1),
            )
            yield (log_p.exp() * (log_p - log_q)).sum() / len(states)

    def backward(step: int) -> None:
        narrow.advance("Healing", step, length.steps)
        states = student.states(text.steps[step])
        cut_off = states.detach().requires_grad_()
        for part in divergences(teacher.states(text.steps[step]), cut_off):
            part.backward()
        states.backward(cut_off.grad)
        whitener.apply()

    def held_back_loss() -> float:
        parts = (divergences(wanted, student.states(tokens)) for tokens, wanted in held_back)
        return sum(part.item() for own in parts for part in own)

    def keep() -> None:
        for name, tensor in trained.items():
            save(name, tensor)

    rates = {tensor: relative_rate(tensor, _RATE) for tensor in trained.values()}
    task = TrainingTask(rates=rates, backward=backward, held_back_loss=held_back_loss, keep=keep)
    return train(task, length)
