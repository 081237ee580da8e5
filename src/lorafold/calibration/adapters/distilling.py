"""Trains low-rank pairs in a running model, until it answers as its reference does."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lorafold.calibration.adapters.sites import Site, SiteTable, times_inputs
from lorafold.calibration.causal.products import Product
from lorafold.calibration.causal.scores import ScoreSums
from lorafold.calibration.causal.whole import DifferentiableNetwork, LanguageHead, ProductHook
from lorafold.calibration.training import TrainingLength, TrainingTask, relative_rate, train
from lorafold.deferred import torch
from lorafold.linalg.factored import Factors

_RATE = 0.004  # of each factor's root mean square; chosen on validation text
_LEAST_STEPS = 16  # a longer text gets one step for each batch
_CHECKS = 2
_PREDICTIONS_AT_ONCE = 32


class Lesson(NamedTuple):
    """A batch of tokens, (windows, positions), with the reference's last states for it."""

    tokens: torch.Tensor
    states: torch.Tensor


@dataclass(frozen=True, kw_only=True)
class Teacher:
    """What is kept of the reference, so that it need not be in memory beside another model."""

    head: LanguageHead | None
    lessons: Sequence[Lesson]
    held_back: Sequence[Lesson]

    def held_back_loss(
        self, network: DifferentiableNetwork, hook: ProductHook | None = None
    ) -> float:
        """Returns a model's mean KL from the reference, or with no head its states' error.

        That error is the squared distance over the squared norm.
        """
        sums, norm = ScoreSums(), 0.0
        for tokens, states in self.held_back:
            ours = network.answers(tokens, hook).flatten(0, 1)
            theirs = network.answers_from(states, self.head).flatten(0, 1)
            if not self.head:
                sums.add_scores(theirs.cpu(), ours.cpu())
                norm += theirs.square().sum().item()
                continue
            for start in range(0, len(ours), _PREDICTIONS_AT_ONCE):
                rows = slice(start, start + _PREDICTIONS_AT_ONCE)
                sums.add_predictions(theirs[rows], ours[rows], None)
        return max(0.0, sums.kl / sums.answers) if self.head else sums.squared_difference / norm

    def teach(self, network: DifferentiableNetwork, lesson: Lesson, hook: ProductHook) -> None:
        """Computes the gradients of the loss on one lesson, for whatever the hook has added."""
        answers = network.answers(lesson.tokens, hook)
        with torch.no_grad():
            wanted = network.answers_from(lesson.states, self.head)
            gradient = (
                answers.softmax(-1).sub_(wanted.softmax(-1)) if self.head else answers - wanted
            )
        del wanted
        network.backward(answers, gradient.div_(lesson.tokens.numel()))


class TrainedPair:
    """A pair that is being trained, in a model whose weights hold it as it was at the start."""

    def __init__(self, start: Factors, scale: float, sites: Sequence[Site], device: str) -> None:
        self.best, self.sites, self._scale = start, sites, scale
        self._start = Factors(
            start.up.to(device, torch.float32), start.down.to(device, torch.float32)
        )
        self._up = self._start.up.clone().requires_grad_()
        self._down = self._start.down.clone().requires_grad_()

    def rates(self) -> dict[torch.Tensor, float]:
        """Returns the tensors to train, with their learning rates."""
        return {tensor: relative_rate(tensor, _RATE) for tensor in (self._up, self._down)}

    def change(self) -> Factors:
        """Returns what has to be added to the model's weight, which is nothing at the start."""
        ups = torch.cat([self._up, -self._start.up], 1) * self._scale
        return Factors(ups, torch.cat([self._down, self._start.down]))

    def keep(self) -> None:
        """Makes the present values the `best`."""
        up, down = (t.detach().to(self.best.up, copy=True) for t in (self._up, self._down))
        self.best = Factors(up, down)


def distil(
    network: DifferentiableNetwork,
    pairs: Sequence[TrainedPair],
    teacher: Teacher,
    advance: Callable[[str, int, int], None],
) -> tuple[float, int]:
    """Trains the pairs, and returns the held-back loss at the start and the step that was best.

    That step is 0 if nothing was gained. `advance` is told the progress.
    """
    steps, losses = max(_LEAST_STEPS, len(teacher.lessons)), []
    table = SiteTable({pair: pair.sites for pair in pairs})

    def with_changes(product: Product, output: torch.Tensor) -> torch.Tensor:
        for pair, site in table.met_by(product, output):
            first, second = site.as_met(pair.change(), product)
            output = output + (times_inputs(product, first) @ second.T).view_as(output)
        return output

    def backward(step: int) -> None:
        advance("Distilling", step, steps)
        teacher.teach(network, teacher.lessons[step % len(teacher.lessons)], with_changes)

    def held_back_loss() -> float:
        losses.append(teacher.held_back_loss(network, with_changes))
        return losses[-1]

    def keep() -> None:
        for pair in pairs:
            pair.keep()

    task = TrainingTask(
        rates={tensor: rate for pair in pairs for tensor, rate in pair.rates().items()},
        backward=backward,
        held_back_loss=held_back_loss,
        keep=keep,
    )
    best = train(task, TrainingLength(steps=steps, check_every=math.ceil(steps / _CHECKS)))
    advance("Distilling", steps, steps)
    return losses[0], best
