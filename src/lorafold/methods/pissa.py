"""PiSSA and its kin: the trained product less the initial one."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.linalg.precision import Precision
from lorafold.methods.updates import LowRankUpdate


def principal_part(weight: torch.Tensor, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """PiSSA: the factors of the best approximation of that rank."""
    left, values, right = torch.linalg.svd(weight, full_matrices=False)
    return left[:, :rank] * values[:rank], right[:rank].clone()


def leading_qr_part(weight: torch.Tensor, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """OLoRA: Q[:, :rank] and R[:rank], of which Q depends only on the first columns."""
    basis = torch.linalg.qr(weight[:, :rank]).Q
    return basis, basis.T @ weight


@dataclass(frozen=True)
class Pissa(LowRankUpdate):
    kind = "pissa"
    trained: LowRankUpdate
    initial: LowRankUpdate

    @property
    def shape(self) -> tuple[int, int]:
        return self.trained.shape

    @property
    def rank(self) -> int:
        return self.trained.rank + self.initial.rank

    def factors(
        self, outs: range, ins: range, precision: Precision
    ) -> tuple[torch.Tensor, torch.Tensor]:
        up, down = self.trained.factors(outs, ins, precision)
        first_up, first_down = self.initial.factors(outs, ins, precision)
        return torch.cat([up, -first_up], 1), torch.cat([down, first_down])
