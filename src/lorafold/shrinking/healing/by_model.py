"""Heals the whole model at once, by distilling the original's predictions into it."""

from __future__ import annotations

import statistics
from collections.abc import Callable

from lorafold.calibration.network import Network
from lorafold.calibration.training import TrainingLength, TrainingTask, relative_rate, train
from lorafold.calibration.whitening import MEASURED_BATCHES, MOMENTUM, GradientWhitener
from lorafold.calibration.whole_network import WholeNetwork
from lorafold.deferred import torch
from lorafold.shrinking.healing.teacher import HealingTeacher
from lorafold.shrinking.healing.texts import HealingText

_RATE = 1e-3  # of the root mean square of a tensor whose gradient has the usual size
_MOST_RATE_FACTOR = 4
_BATCHES_FOR_RATES = 2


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
    teacher = HealingTeacher(original, text.held_back)
    student = WholeNetwork(narrow, holds_blocks=True)
    trained = {
        n: p for n, p in student.model.named_parameters() if p is not student.embedding.weight
    }
    for tensor in trained.values():
        tensor.data = tensor.data.clone()  # it may still be a part of the caller's state dict
        tensor.requires_grad_()
    measured = text.steps[:MEASURED_BATCHES]
    whitener = GradientWhitener(student.model, lambda: [student.states(t) for t in measured])

    def backward(step: int) -> None:
        narrow.advance("Healing", step, length.steps)
        teacher.add_gradients(student, text.steps[step])
        whitener.apply()

    def keep() -> None:
        for name, tensor in trained.items():
            save(name, tensor)

    with torch.enable_grad():
        for tokens in text.steps[:_BATCHES_FOR_RATES]:
            teacher.add_gradients(student, tokens)
    rates = _balanced_rates(list(trained.values()))
    student.model.zero_grad()
    task = TrainingTask(
        rates=rates,
        momentum=MOMENTUM,
        backward=backward,
        held_back_loss=lambda: teacher.held_back_loss(student),
        keep=keep,
    )
    return train(task, length)


def _balanced_rates(tensors: list[torch.Tensor]) -> dict[torch.Tensor, float]:
    """Returns rates at which a step on any matrix changes the loss about as much as on another.

    The last blocks' MLPs are many times as sensitive as the rest, and would else limit every rate.
    The tensors' gradients tell how sensitive they are.
    """
    rates = {tensor: relative_rate(tensor, _RATE) for tensor in tensors}
    effects = {
        tensor: effect
        for tensor, rate in rates.items()
        if tensor.ndim == 2 and tensor.grad is not None
        if (effect := rate * tensor.grad.norm().item()) > 0
    }
    usual = statistics.median(effects.values() or [0.0])
    return rates | {t: rates[t] * min(_MOST_RATE_FACTOR, usual / e) for t, e in effects.items()}
