"""Combines what several adapters do to one weight, by a sum, by TIES or by DARE."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean

from lorafold.adapters.sums import FullRankSum, Term
from lorafold.adapters.weight_updates import WeightUpdate
from lorafold.call_log import took_effect
from lorafold.deferred import torch
from lorafold.errors import UsageError
from lorafold.linalg import mixing
from lorafold.linalg.precision import Precision
from lorafold.methods.updates import FullRankUpdate
from lorafold.quantisation.rounding import seeded

_DENSITY = 0.5
_FULL_STRENGTH = 0.95  # a mean strength from which the loss of size is not worth a warning


@dataclass(frozen=True)
class CombineMethod:
    """The way to combine adapters that `--method` names, with its density and seed."""

    method: str
    density: float | None
    seed: int
    # For each weight that several adapters change, their strengths on it.
    _shared: list[list[float]] = field(default_factory=list, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.method not in ("sum", "ties", "dare"):
            raise UsageError(f"--method is sum, ties or dare, not {self.method!r}")
        if self.density is not None and (self.method == "sum" or not 0 < self.density <= 1):
            raise UsageError(
                "--density belongs to --method ties and dare, and must be above 0 and at most 1"
            )

    def __call__(self, change: WeightUpdate) -> WeightUpdate:
        """Returns one weight's update with its terms combined. Biases and norms are summed."""
        is_matrix = len(change.shape) > 1 and not change.parameter and not change.replaces
        if self.method == "sum" or not is_matrix or not any(t.strength for t in change.terms):
            return change
        took_effect("seed")
        strengths = {term.origin: term.strength for term in change.terms if term.strength}
        if len(strengths) > 1:
            self._shared.append(list(strengths.values()))
        return replace(change, terms=(Term.of(_Mixed(change, self)),))

    def warnings(self) -> Iterator[str]:
        """Says where strengths did not act on the combined weights as they do in a sum.

        That concerns only TIES. DARE adds the updates, and makes up for the elements that it drops.
        """
        if self.method != "ties" or not self._shared:
            return
        mean = max(fmean(map(abs, strengths)) for strengths in self._shared)
        if mean < _FULL_STRENGTH:
            yield (
                "--method ties averages the adapters and does not add them, so these strengths "
                f"give about {mean:.2g} times the update where the adapters agree. For its full "
                f"size, multiply each strength by {1 / mean:.3g}, or use --method sum or dare"
            )
        if any(min(strengths) < 0 < max(strengths) for strengths in self._shared):
            yield (
                "--method ties chooses each sign before it applies the strengths, so a negative "
                "strength does not subtract its adapter from the others; --method sum and dare do"
            )


@dataclass(frozen=True, eq=False)
class _Mixed(FullRankUpdate):
    """The result of TIES or DARE on one weight's terms, computed when it is needed."""

    kind = "a mixture"
    change: WeightUpdate
    mixer: CombineMethod

    @property
    def shape(self) -> tuple[int, int]:
        return self.change.matrix

    def to_dense(self, precision: Precision) -> torch.Tensor:
        groups: dict[int, list[Term]] = {}
        for term in filter(lambda term: term.strength, self.change.terms):
            groups.setdefault(term.origin, []).append(
                replace(term, scale=term.scale / term.strength)
            )
        updates = [
            partial(FullRankSum(tuple(terms), self.shape).to_dense, precision)
            for terms in groups.values()
        ]
        weights, density = [terms[0].strength for terms in groups.values()], self.mixer.density
        if self.mixer.method == "ties":
            return mixing.ties(updates, weights, density or _DENSITY)
        generator = seeded(self.mixer.seed, *self.change.module_path)
        return mixing.dare(updates, weights, density or _DENSITY, generator)
