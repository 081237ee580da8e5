"""Holds the updates of a layer's experts as the one pair that PEFT stores for them."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.adapters.packings import ExpertPacking
from lorafold.deferred import torch
from lorafold.linalg.factored import Factors
from lorafold.linalg.precision import Precision
from lorafold.methods.updates import LowRankUpdate, Update
from lorafold.placement import as_slice


@dataclass(frozen=True, eq=False)
class StackedExperts(LowRankUpdate):
    """The updates of a layer's experts as one pair of factors, packed as PEFT packs them.

    Every expert's pair is padded to the highest rank among them.
    """

    kind = "lora"
    experts: tuple[Update | None, ...]  # None for one that does not change
    size: tuple[int, int]  # of one expert, as (out, in)

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    @property
    def rank(self) -> int:
        return len(self.experts) * max(e.rank or 1 for e in self.experts if e)

    def factors(
        self, outs: range, ins: range, precision: Precision
    ) -> tuple[torch.Tensor, torch.Tensor]:
        count = len(self.experts)
        rank = self.rank // count
        pair = ExpertPacking(count).join(
            [self._pair(e, precision).padded(rank) for e in self.experts]
        )
        return pair.up[as_slice(outs)], pair.down[:, as_slice(ins)]

    def _pair(self, expert: Update | None, precision: Precision) -> Factors:
        outs, ins = self.size
        if expert is None:
            return Factors(precision.zeros(outs, 1), precision.zeros(1, ins))
        if isinstance(expert, LowRankUpdate):
            return Factors(*expert.all_factors(precision))
        values, side = expert.to_dense(precision), min(outs, ins)
        identity = precision.zeros(side, side).fill_diagonal_(1)
        return Factors(identity, values) if outs <= ins else Factors(values, identity)
