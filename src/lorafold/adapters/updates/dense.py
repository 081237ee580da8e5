"""An update that is stored whole, such as the change of a bias or a norm."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.adapters.matrices import Matrix
from lorafold.adapters.updates.base import Adder, Update
from lorafold.layouts.placement import Patch
from lorafold.linalg.arithmetic import Arithmetic


@dataclass(frozen=True)
class Dense(Update):
    kind = "dense"
    values: Matrix

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape

    def load(self, outs: range, ins: range, arithmetic: Arithmetic) -> Adder:
        values = self.values.cut(outs, ins).load(arithmetic)

        def add(patch: Patch, scale: float) -> None:
            patch.values.add_(values[patch.outs, patch.ins], alpha=scale)

        return add
