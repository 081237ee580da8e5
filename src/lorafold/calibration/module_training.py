"""Trains one part of a model by itself, such as a block or an MLP."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lorafold.calibration.training import TrainingLength, TrainingTask, relative_rate, train
from lorafold.calibration.whitening import MEASURED_BATCHES, MOMENTUM, GradientWhitener
from lorafold.deferred import torch


def train_module(
    module: Any,
    *,
    error: Callable[[int], torch.Tensor],
    held_back_error: Callable[[], float],
    rate: float,
    length: TrainingLength,
) -> int:
    """Leaves a module at the best weights that training finds, and returns their step, or 0.

    `error` runs the module on the batch of a step. `rate` is the learning rate, as a share of each
    tensor's root mean square.
    """
    tensors = list(module.requires_grad_().parameters())
    best = [tensor.data for tensor in tensors]
    for tensor in tensors:
        tensor.data = tensor.data.clone()
    whitener = GradientWhitener(module, lambda: [error(i) for i in range(MEASURED_BATCHES)])

    def backward(step: int) -> None:
        error(step).backward()
        whitener.apply()

    def keep() -> None:
        best[:] = [tensor.detach().clone() for tensor in tensors]

    task = TrainingTask(
        rates={tensor: relative_rate(tensor, rate) for tensor in tensors},
        momentum=MOMENTUM,
        backward=backward,
        held_back_loss=held_back_error,
        keep=keep,
    )
    steps = train(task, length)
    for tensor, values in zip(tensors, best, strict=True):
        tensor.data, tensor.grad = values, None
    module.requires_grad_(False)
    return steps
