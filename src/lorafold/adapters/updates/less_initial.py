"""PiSSA and its kin: the trained product less the initial one."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.adapters.updates.base import Factored
from lorafold.deferred import torch
from lorafold.linalg.arithmetic import Arithmetic


@dataclass(frozen=True)
class LessInitial(Factored):
    kind = "pissa"
    trained: Factored
    initial: Factored

    @property
    def shape(self) -> tuple[int, int]:
        return self.trained.shape

    @property
    def rank(self) -> int:
        return self.trained.rank + self.initial.rank

    def factors(
        self, outs: range, ins: range, arithmetic: Arithmetic
    ) -> tuple[torch.Tensor, torch.Tensor]:
        up, down = self.trained.factors(outs, ins, arithmetic)
        first_up, first_down = self.initial.factors(outs, ins, arithmetic)
        return torch.cat([up, -first_up], 1), torch.cat([down, first_down])
