"""An update that is stored whole, such as the change of a bias or a norm."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.linalg.precision import Arithmetic
from lorafold.methods.matrices import Matrix
from lorafold.methods.updates import Adder, Update, dense_adder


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
