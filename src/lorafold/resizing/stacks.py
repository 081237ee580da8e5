"""Reduces a stack of dense updates one expert at a time, so that memory follows one expert."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.adapters.stacked import StackedExperts
from lorafold.adapters.sums import LowRankSum
from lorafold.deferred import torch
from lorafold.linalg import dense
from lorafold.linalg.factored import Factors
from lorafold.methods.updates import FullRankUpdate, Update
from lorafold.quantisation.rounding import seeded
from lorafold.resizing.modules import FullRankModule, ResizeModule


@dataclass(frozen=True, eq=False, kw_only=True)
class ExpertStackModule(FullRankModule):
    """A stack of experts with dense updates, which all get one rank, as PEFT requires.

    Its `update` is the first expert's.
    """

    experts: tuple[Update, ...]

    def leading(
        self, weight: torch.Tensor | None, rank: int, seed: int
    ) -> tuple[list[Factors], float]:
        pairs, rest = [], 0.0
        for index, expert in enumerate(self.experts):
            values = expert.to_dense(self.precision)
            generator = seeded(seed, self.module.name, index)
            pairs.append(pair := dense.randomised_svd(values, min(rank, self.max_rank), generator))
            rest += dense.squared_norm(values.addmm_(pair.up, pair.down, alpha=-1))
        return pairs, rest

    def spectrum(self) -> list[float]:
        spectra = [dense.singular_values(e.to_dense(self.precision)) for e in self.experts]
        values: list[float] = torch.stack(spectra).square().sum(0).sqrt().tolist()
        return values


def by_expert(resizable: ResizeModule) -> ResizeModule:
    """Returns an `ExpertStackModule` for a stack of dense updates, and any other as it is."""
    terms = resizable.update.terms if isinstance(resizable.update, LowRankSum) else ()
    if (
        len(terms) != 1
        or terms[0].scale != 1
        or not isinstance(stack := terms[0].update, StackedExperts)
    ):
        return resizable
    experts = tuple(expert for expert in stack.experts if isinstance(expert, FullRankUpdate))
    if len(experts) < len(stack.experts):
        return resizable
    return ExpertStackModule(resizable.module, experts[0], resizable.precision, experts=experts)
