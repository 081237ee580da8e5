"""Holds the updates of a layer's experts as the one pair that PEFT stores for them."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.adapters.packings import Experts
from lorafold.deferred import torch
from lorafold.linalg.factored import Pair
from lorafold.linalg.precision import Arithmetic
from lorafold.methods.updates import Factored, Update
from lorafold.placement import as_slice


@dataclass(frozen=True, eq=False)
class Stacked(Factored):
    """Pads every expert's pair to one rank, and packs them as `Experts` describes."""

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
        self, outs: range, ins: range, arithmetic: Arithmetic
    ) -> tuple[torch.Tensor, torch.Tensor]:
        count = len(self.experts)
        rank = self.rank // count
        pair = Experts(count).join([self._pair(e, arithmetic).padded(rank) for e in self.experts])
        return pair.up[as_slice(outs)], pair.down[:, as_slice(ins)]

    def _pair(self, expert: Update | None, arithmetic: Arithmetic) -> Pair:
        outs, ins = self.size
        if expert is None:
            return Pair(arithmetic.zeros(outs, 1), arithmetic.zeros(1, ins))
        if isinstance(expert, Factored):
            return Pair(*expert.whole_factors(arithmetic))
        values, side = expert.whole(arithmetic), min(outs, ins)
        identity = arithmetic.zeros(side, side).fill_diagonal_(1)
        return Pair(identity, values) if outs <= ins else Pair(values, identity)
