"""Trains the units that an MLP keeps to put out what all of its units did.

Least squares can only mix the kept units as they are, while training also changes what they respond
to. An MLP treats each token alone and no other layer adds noise to its error, so it takes shuffled
tokens and steps ten times as large as those of a whole model. On SmolLM2's validation text, that
removed about a fifth of the squared error that least squares left.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lorafold.architectures.core.widths import KeptIndices
from lorafold.calibration.module_training import train_module
from lorafold.calibration.training import TrainingLength
from lorafold.deferred import torch
from lorafold.linalg import fitting
from lorafold.linalg.factored import gram_of
from lorafold.quantisation.rounding import seeded
from lorafold.shrinking.sublayers import LoadedSublayer

_RATE = 1e-2  # of each tensor's root mean square
_RIDGE = 0.5  # of the least squares that training starts from
_TOKENS_PER_STEP = 512
_MOST_USES = 2  # of each token, after which it learns them by heart
_HELD_BACK_SHARE = 1 / 16
LEAST_TOKENS = 4 * _TOKENS_PER_STEP  # fewer teach an MLP nothing that holds for other text


@dataclass(frozen=True, kw_only=True)
class MlpTraining:
    """How long each MLP is trained, and which of its errors matter."""

    most_steps: int
    # What `stream_sensitivities` gives, if the whole model could be run with gradients.
    sensitivities: Sequence[torch.Tensor] = ()

    def weighting(self, block: int, basis: torch.Tensor | None) -> torch.Tensor | None:
        """Returns L, for which ‖e·L‖² tells how much an error e in a block's output matters.

        With a `basis`, the error is one in the rotated stream.
        """
        if not self.sensitivities:
            return None
        fisher = self.sensitivities[block]
        root: torch.Tensor = torch.linalg.cholesky(
            fisher if basis is None else basis.T @ fisher @ basis
        )
        return root


@dataclass(frozen=True, kw_only=True)
class MlpExamples:
    """What an MLP is given and should put out, with a row for each token."""

    inputs: torch.Tensor
    outputs: torch.Tensor
    scales: torch.Tensor  # (tokens, 1), by which each token's error is multiplied
    weighting: torch.Tensor | None  # see `MlpTraining.weighting`

    def error(self, mlp: Any, rows: torch.Tensor) -> torch.Tensor:
        """Returns the mean squared error of an MLP on those tokens."""
        found: torch.Tensor = mlp(self.inputs[rows][None])[0]
        errors = (found - self.outputs[rows]) * self.scales[rows]
        return (errors if self.weighting is None else errors @ self.weighting).square().mean()


def token_rows(batches: Iterable[torch.Tensor]) -> torch.Tensor:
    """Joins batches, each (windows, positions, channels), into one (tokens, channels) tensor."""
    return torch.cat([batch.flatten(0, 1) for batch in batches])


def train_kept_units(
    sublayer: LoadedSublayer,
    kept: Mapping[str, KeptIndices],
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    examples: MlpExamples,
    units: list[torch.Tensor],
    most_steps: int,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Trains the readers of a sublayer's kept units, and returns their writer's weight and bias.

    `weight` and `units` are those of all units. `units` is updated, to what the readers now give.
    """
    columns, lengths = list(kept["M"].positions), [len(z.flatten(0, 1)) for z in units]
    squares = torch.zeros((weight.shape[1],) * 2, dtype=torch.float64)
    for values, scales in zip(units, examples.scales.split(lengths), strict=True):
        squares += gram_of(values.flatten(0, 1) * scales, widened=False).cpu()
    dropped = weight.cpu().double().index_fill(1, torch.tensor(columns), 0)
    made_up = fitting.ridge(squares[columns][:, columns], dropped @ squares[:, columns], _RIDGE)

    mlp = sublayer.cut_copy(kept, weight[:, columns] + made_up.to(weight), bias)
    _train(mlp, examples, most_steps)
    sublayer.take_readers_of(mlp, kept)
    for index, inputs in enumerate(examples.inputs.split(lengths)):
        units[index] = sublayer.units(inputs, {}).view_as(units[index])
    writer = mlp.get_submodule(sublayer.names.writer)
    return writer.weight.data, None if bias is None else writer.bias.data


def _train(mlp: Any, examples: MlpExamples, most_steps: int) -> None:
    """Trains an MLP in place, and leaves it as it was unless it gains on held-back tokens."""
    generator, count = seeded(0, "MLP"), len(examples.inputs)
    held = math.ceil(count * _HELD_BACK_SHARE)
    held_back, used = torch.arange(count).split([held, count - held])
    passes = [used[torch.randperm(len(used), generator=generator)] for _ in range(_MOST_USES)]
    batches = torch.cat(passes).split(_TOKENS_PER_STEP)[:most_steps]

    train_module(
        mlp,
        error=lambda step: examples.error(mlp, batches[step % len(batches)]),
        held_back_error=lambda: examples.error(mlp, held_back).item(),
        rate=_RATE,
        length=TrainingLength(steps=len(batches), check_every=len(batches)),
    )
