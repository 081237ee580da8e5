"""PiSSA and its kin: the trained product less the initial one."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.linalg.precision import Arithmetic
from lorafold.methods.updates import Factored


def principal_part(weight: torch.Tensor, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """PiSSA: the factors of the best approximation of that rank."""
    left, values, right = torch.linalg.svd(weight, full_matrices=False)
    return left[:, :rank] * values[:rank], right[:rank].clone()


def leading_qr_part(weight: torch.Tensor, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """OLoRA: Q[:, :rank] and R[:rank], of which Q depends only on the first columns."""
    basis = torch.linalg.qr(weight[:, :rank]).Q
    return basis, basis.T @ weight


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
