"""Heals one block after another, so that memory holds only one block and the text's streams.

A narrow block is given the stream that the healed blocks before it produce. It learns to put out
what the original has at that depth, so it also makes up for the errors of those before it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lorafold.calibration.module_training import train_module
from lorafold.calibration.network import Batch, Network
from lorafold.calibration.training import TrainingLength
from lorafold.deferred import torch
from lorafold.shrinking.healing.texts import HealingText

_RATE = 2e-3  # of each tensor's root mean square
MOST_BATCHES = 64  # whose streams are in memory; further steps go through them again


def heal_by_block(
    original: Network,
    narrow: Network,
    text: HealingText,
    length: TrainingLength,
    *,
    narrowed: Callable[[torch.Tensor], torch.Tensor],
    save: Callable[[str, torch.Tensor], None],
) -> int:
    """Trains each block on its squared error, and saves it. Returns the most steps that one kept.

    `narrowed` takes the original's stream into the channels of the narrow model's.
    """
    windows, held = [*text.held_back, *text.steps[:MOST_BATCHES]], len(text.held_back)
    wide, batches, most_steps = original.start(windows), narrow.start(windows), 0
    for (number, _), (_, block) in zip(
        original.each_block("Healing"), narrow.each_block("Healing"), strict=True
    ):
        original.run(number, wide)

        def error(index: int, number: int = number, block: Any = block) -> torch.Tensor:
            return _error(block, number, batches[index], narrowed(wide[index].stream))

        most_steps = max(
            most_steps, _train_block(block, error, held, range(held, len(windows)), length)
        )
        for name, tensor in block.named_parameters():
            save(f"{narrow.language.blocks}.{number}.{name}", tensor)
        narrow.run(number, batches)
    return most_steps


def _train_block(
    block: Any,
    error: Callable[[int], torch.Tensor],
    held: int,
    trained: Sequence[int],
    length: TrainingLength,
) -> int:
    """Trains a block on the batches of those numbers. The first `held` batches are held back."""
    return train_module(
        block,
        error=lambda step: error(trained[step % len(trained)]),
        held_back_error=lambda: sum(error(index).item() for index in range(held)),
        rate=_RATE,
        length=length,
    )


def _error(block: Any, number: int, batch: Batch, wanted: torch.Tensor) -> torch.Tensor:
    rest, options = batch.calls[number]
    return relative_error(block(batch.stream, *rest, **options), wanted)


def relative_error(stream: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Returns the mean over tokens of ‖stream - wanted‖² / ‖wanted‖², in which all weigh alike."""
    sizes = wanted.square().sum(-1).clamp_min(1e-30)
    return ((stream - wanted).square().sum(-1) / sizes).mean()
