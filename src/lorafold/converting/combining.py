"""Combines what several adapters do to one weight, by a sum, by TIES or by DARE."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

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


@dataclass(frozen=True)
class CombineMethod:
    """The way to combine adapters that `--method` names, with its density and seed."""

    method: str
    density: float | None
    seed: int

    def __post_init__(self) -> None:
        if self.method not in ("sum", "ties", "dare"):
            raise UsageError(f"--method is sum, ties or dare, not {self.method!r}")
        if self.density is not None and (self.method == "sum" or not 0 < self.density <= 1):
            raise UsageError("--density belongs to ties and dare, and is above 0 and at most 1")

    def __call__(self, change: WeightUpdate) -> WeightUpdate:
        """Returns one weight's update with its terms combined. Biases and norms are summed."""
        is_matrix = len(change.shape) > 1 and not change.parameter and not change.replaces
        if self.method == "sum" or not is_matrix or not any(t.strength for t in change.terms):
            return change
        took_effect("seed")
        return replace(change, terms=(Term.of(_Mixed(change, self)),))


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
