"""What a module does to its weight, where that depends on the weight."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.adapters.adapter import BaseInit, Module
from lorafold.deferred import torch
from lorafold.linalg.precision import Precision
from lorafold.merging.base_weights import WeightLoader
from lorafold.methods.pissa import Pissa
from lorafold.methods.updates import FullRankUpdate, LowRankUpdate, Update
from lorafold.placement import as_slice


def without_initial(module: Module, scale: float, weight: WeightLoader) -> Update:
    """The update, less the part that training first took out of the weight; not scaled."""
    update = module.update
    if not module.initial or not isinstance(update, LowRankUpdate):
        return update
    return Pissa(update, _InitialPart(module.initial, update, scale, weight))


@dataclass(frozen=True, eq=False)
class _InitialPart(LowRankUpdate):
    initial: BaseInit
    trained: LowRankUpdate
    scale: float
    weight: WeightLoader

    @property
    def shape(self) -> tuple[int, int]:
        return self.trained.shape

    @property
    def rank(self) -> int:
        return min(self.trained.rank, *self.shape)

    def factors(
        self, outs: range, ins: range, precision: Precision
    ) -> tuple[torch.Tensor, torch.Tensor]:
        part = self.initial.factors(self.weight(), self.trained.rank, self.scale, precision)
        return part.up[as_slice(outs)], part.down[:, as_slice(ins)]


@dataclass(frozen=True, eq=False)
class Rescaled(FullRankUpdate):
    """DoRA's whole effect: m · V / |V| − W, with V the sum of W and the scaled update."""

    kind = "dora"
    module: Module
    update: Update
    scale: float
    weight: WeightLoader

    @property
    def shape(self) -> tuple[int, int]:
        return self.update.shape

    def to_dense(self, precision: Precision) -> torch.Tensor:
        magnitude, weight = self.module.magnitude, precision.take(self.weight())
        assert magnitude
        values = self.update.to_dense(precision).mul_(self.scale).add_(weight)
        norms = values.norm(dim=1 - magnitude.axis).view(-1, magnitude.group).norm(dim=1)
        factors = (magnitude.values.load(precision).flatten() / norms).masked_fill_(norms == 0, 0)
        factors = factors.repeat_interleave(magnitude.group).unsqueeze(1 - magnitude.axis)
        return values.mul_(factors).sub_(weight)
