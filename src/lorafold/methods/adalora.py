"""AdaLoRA: up @ diag(gains) @ down. Pruning may leave a rank of 0."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.linalg.precision import Arithmetic
from lorafold.methods.lora import LowRank, misfit
from lorafold.methods.matrices import Matrix
from lorafold.methods.updates import Factored
from lorafold.storage.tensors import Stored


@dataclass(frozen=True)
class Adaptive(Factored):
    kind = "adalora"
    pair: LowRank
    gains: Matrix  # (rank, 1)

    @staticmethod
    def of(up: Stored, down: Stored, gains: Stored) -> Adaptive:
        pair = LowRank.of(up, down)
        if gains.count != pair.rank:
            raise misfit(up, gains, down)
        return Adaptive(pair, Matrix.of(gains, 1))

    @property
    def shape(self) -> tuple[int, int]:
        return self.pair.shape

    @property
    def rank(self) -> int:
        return self.pair.rank

    def factors(
        self, outs: range, ins: range, arithmetic: Arithmetic
    ) -> tuple[torch.Tensor, torch.Tensor]:
        up, down = self.pair.factors(outs, ins, arithmetic)
        return up, down * self.gains.load(arithmetic)
