"""LoHa: the elementwise product of two low-rank matrices."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.linalg.precision import Precision
from lorafold.methods.updates import Adder, LowRankUpdate, Update
from lorafold.placement import Patch


@dataclass(frozen=True)
class Loha(Update):
    kind = "loha"
    first: LowRankUpdate
    second: LowRankUpdate

    @property
    def shape(self) -> tuple[int, int]:
        return self.first.shape

    @property
    def rank(self) -> int:
        """Of each half. The product's may be its square."""
        return self.first.rank

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.first.kernel

    def load(self, outs: range, ins: range, precision: Precision) -> Adder:
        halves = [half.factors(outs, ins, precision) for half in (self.first, self.second)]

        def add(patch: Patch, scale: float) -> None:
            first, second = (up[patch.outs] @ down[:, patch.ins] for up, down in halves)
            patch.values.addcmul_(first, second, value=scale)

        return add
