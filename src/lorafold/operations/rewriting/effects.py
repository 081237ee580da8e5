"""What a module does to its weight, where that depends on the weight."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.adapters.adapter import Module
from lorafold.adapters.updates.base import Computed, Factored, Update
from lorafold.deferred import torch
from lorafold.layouts.placement import as_slice
from lorafold.linalg.arithmetic import Arithmetic
from lorafold.operations.bases import WeightLoader


def without_initial(module: Module, scale: float, weight: WeightLoader) -> Update:
    """The update, less the part that training first took out of the weight; not scaled."""
    if not module.initial or not isinstance(module.update, Factored):
        return module.update
    return _LessInitial(module, module.update, scale, weight)


@dataclass(frozen=True, eq=False)
class _LessInitial(Factored):
    kind = "pissa"
    module: Module
    trained: Factored
    scale: float
    weight: WeightLoader

    @property
    def shape(self) -> tuple[int, int]:
        return self.trained.shape

    @property
    def rank(self) -> int:
        return self.trained.rank + min(self.trained.rank, *self.shape)

    def factors(
        self, outs: range, ins: range, arithmetic: Arithmetic
    ) -> tuple[torch.Tensor, torch.Tensor]:
        initial = self.module.initial
        assert initial
        up, down = self.trained.factors(outs, ins, arithmetic)
        left, right = map(arithmetic.take, initial.part(self.weight(), self.trained.rank))
        left = left[as_slice(outs)] * (-1 if initial.scaled else -1 / (self.scale or 1))
        return torch.cat([up, left], 1), torch.cat([down, right[:, as_slice(ins)]])


@dataclass(frozen=True, eq=False)
class Rescaled(Computed):
    """DoRA's whole effect: m · V / |V| − W, with V the sum of W and the scaled update."""

    kind = "dora"
    module: Module
    update: Update
    scale: float
    weight: WeightLoader

    @property
    def shape(self) -> tuple[int, int]:
        return self.update.shape

    def whole(self, arithmetic: Arithmetic) -> torch.Tensor:
        magnitude, weight = self.module.magnitude, arithmetic.take(self.weight())
        assert magnitude
        values = self.update.whole(arithmetic).mul_(self.scale).add_(weight)
        norms = values.norm(dim=1 - magnitude.axis).view(-1, magnitude.group).norm(dim=1)
        factors = (magnitude.values.load(arithmetic).flatten() / norms).masked_fill_(norms == 0, 0)
        factors = factors.repeat_interleave(magnitude.group).unsqueeze(1 - magnitude.axis)
        return values.mul_(factors).sub_(weight)
