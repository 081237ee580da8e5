"""How the adapters' changes of one weight become one."""

from __future__ import annotations

from dataclasses import dataclass, replace

from lorafold.adapters.sums import Sum, Term
from lorafold.adapters.weight_updates import Change
from lorafold.call_log import took_effect
from lorafold.deferred import torch
from lorafold.errors import UsageError
from lorafold.linalg import mixing
from lorafold.linalg.precision import Arithmetic
from lorafold.methods.updates import Computed
from lorafold.quantisation.rounding import seeded

_DENSITY = 0.5


@dataclass(frozen=True)
class Mixer:
    method: str
    density: float | None
    seed: int

    def __post_init__(self) -> None:
        if self.method not in ("sum", "ties", "dare"):
            raise UsageError(f"--method is sum, ties or dare, not {self.method!r}")
        if self.density is not None and (self.method == "sum" or not 0 < self.density <= 1):
            raise UsageError("--density belongs to ties and dare, and is above 0 and at most 1")

    def __call__(self, change: Change) -> Change:
        """Biases and norms are always summed."""
        is_matrix = len(change.shape) > 1 and not change.parameter and not change.replaces
        if self.method == "sum" or not is_matrix or not any(t.strength for t in change.terms):
            return change
        took_effect("seed")
        return replace(change, terms=(Term.of(_Mixed(change, self)),))


@dataclass(frozen=True, eq=False)
class _Mixed(Computed):
    kind = "a mixture"
    change: Change
    mixer: Mixer

    @property
    def shape(self) -> tuple[int, int]:
        return self.change.matrix

    def whole(self, arithmetic: Arithmetic) -> torch.Tensor:
        groups: dict[int, list[Term]] = {}
        for term in filter(lambda term: term.strength, self.change.terms):
            groups.setdefault(term.origin, []).append(
                replace(term, scale=term.scale / term.strength)
            )
        updates = [Sum(tuple(terms), self.shape).whole(arithmetic) for terms in groups.values()]
        weights, density = [terms[0].strength for terms in groups.values()], self.mixer.density
        if self.mixer.method == "ties":
            return mixing.ties(updates, weights, density or _DENSITY)
        generator = seeded(self.mixer.seed, *self.change.address)
        return mixing.dare(updates, weights, density or _DENSITY, generator)
