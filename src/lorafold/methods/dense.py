"""The update that is stored element by element, and not as factors."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.linalg.precision import Precision
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.updates import Adder, Update, dense_adder


@dataclass(frozen=True)
class DenseUpdate(Update):
    """An update that is stored whole, such as the change of a bias or a norm."""

    kind = "dense"
    values: LazyMatrix

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.values.stored.shape[2:]

    def load(self, outs: range, ins: range, precision: Precision) -> Adder:
        return dense_adder(self.values.cut(outs, ins).load(precision))
