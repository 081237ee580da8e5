"""LoCon in Tucker form: a 1x1 `down`, a small convolution `core`, and a 1x1 `up`."""

from __future__ import annotations

import math
from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.linalg.precision import Arithmetic
from lorafold.methods.lora import misfit
from lorafold.methods.matrices import Matrix
from lorafold.methods.updates import Factored
from lorafold.placement import as_slice
from lorafold.storage.tensors import Stored


@dataclass(frozen=True)
class Tucker(Factored):
    kind = "tucker"
    up: Matrix  # (out, rank)
    core: Stored  # (rank, inner, *kernel)
    down: Matrix  # (inner, in)

    @staticmethod
    def of(up: Matrix, core: Stored, down: Matrix) -> Tucker:
        if core.shape[:2] != (up.shape[1], down.shape[0]) or not core.count:
            raise misfit(up.stored, core, down.stored)
        return Tucker(up, core, down)

    @property
    def shape(self) -> tuple[int, int]:
        return self.up.shape[0], self.down.shape[1] * math.prod(self.kernel)

    @property
    def rank(self) -> int:
        return self.core.shape[0]

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.core.shape[2:]

    def factors(
        self, outs: range, ins: range, arithmetic: Arithmetic
    ) -> tuple[torch.Tensor, torch.Tensor]:
        core = Matrix.of(self.core).load(arithmetic).view(*self.core.shape[:2], -1)
        down = torch.einsum("pqk,qi->pik", core, self.down.load(arithmetic)).flatten(1)
        return self.up.cut(outs).load(arithmetic), down[:, as_slice(ins)]
