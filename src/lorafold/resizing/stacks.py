"""Reduces a stack of dense updates one expert at a time, so that memory follows one expert."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.adapters.stacked import Stacked
from lorafold.adapters.sums import FactoredSum
from lorafold.deferred import torch
from lorafold.linalg import dense
from lorafold.linalg.factored import Pair
from lorafold.methods.updates import Computed, Update
from lorafold.quantisation.rounding import seeded
from lorafold.resizing.modules import Subject, WideSubject


@dataclass(frozen=True, eq=False, kw_only=True)
class StackSubject(WideSubject):
    """Gives all experts one rank, as PEFT requires. Its `update` is the first expert's."""

    experts: tuple[Update, ...]

    def leading(
        self, weight: torch.Tensor | None, rank: int, seed: int
    ) -> tuple[list[Pair], float]:
        pairs, rest = [], 0.0
        for index, expert in enumerate(self.experts):
            values = expert.whole(self.arithmetic)
            generator = seeded(seed, self.module.name, index)
            pairs.append(pair := dense.leading(values, min(rank, self.side), generator))
            rest += dense.squared_norm(values.addmm_(pair.up, pair.down, alpha=-1))
        return pairs, rest

    def spectrum(self) -> list[float]:
        spectra = [dense.singular_values(e.whole(self.arithmetic)) for e in self.experts]
        values: list[float] = torch.stack(spectra).square().sum(0).sqrt().tolist()
        return values


def by_expert(subject: Subject) -> Subject:
    """Returns a `StackSubject` for a stack of dense updates, and any other subject as it is."""
    terms = subject.update.terms if isinstance(subject.update, FactoredSum) else ()
    if len(terms) != 1 or terms[0].scale != 1 or not isinstance(stack := terms[0].update, Stacked):
        return subject
    experts = tuple(expert for expert in stack.experts if isinstance(expert, Computed))
    if len(experts) < len(stack.experts):
        return subject
    return StackSubject(subject.module, experts[0], subject.arithmetic, experts=experts)
