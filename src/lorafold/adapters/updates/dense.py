"""An update that is stored whole, such as the change of a bias or a norm."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.adapters.matrices import Matrix
from lorafold.adapters.updates.base import Adder, Update, dense_adder
from lorafold.linalg.arithmetic import Arithmetic


@dataclass(frozen=True)
class Dense(Update):
    kind = "dense"
    values: Matrix

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.values.stored.shape[2:]

    def load(self, outs: range, ins: range, arithmetic: Arithmetic) -> Adder:
        return dense_adder(self.values.cut(outs, ins).load(arithmetic))
