"""The Tucker form of LoRA for convolutions, which LyCORIS calls LoCon with `lora_mid`."""

from __future__ import annotations

import math
from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.linalg.precision import Precision
from lorafold.methods.keys import shape_error
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.updates import LowRankUpdate
from lorafold.placement import as_slice
from lorafold.storage.tensors import LazyTensor


@dataclass(frozen=True)
class Tucker(LowRankUpdate):
    """A convolution's update in three steps: a 1×1 `down`, a small `core`, and a 1×1 `up`."""

    kind = "tucker"
    up: LazyMatrix  # (out, rank)
    core: LazyTensor  # (rank, inner, *kernel)
    down: LazyMatrix  # (inner, in)

    @staticmethod
    def of(up: LazyMatrix, core: LazyTensor, down: LazyMatrix) -> Tucker:
        """Returns the update for its three tensors, and refuses shapes that do not fit."""
        if core.shape[:2] != (up.shape[1], down.shape[0]) or not core.count:
            raise shape_error(up.stored, core, down.stored)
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
        self, outs: range, ins: range, precision: Precision
    ) -> tuple[torch.Tensor, torch.Tensor]:
        core = LazyMatrix.of(self.core).load(precision).view(*self.core.shape[:2], -1)
        down = torch.einsum("pqk,qi->pik", core, self.down.load(precision)).flatten(1)
        return self.up.cut(outs).load(precision), down[:, as_slice(ins)]
