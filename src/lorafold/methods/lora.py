"""LoRA: up @ down. A convolution's factors are flattened after their first axis."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.errors import InputError
from lorafold.linalg.precision import Precision
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.updates import LowRankUpdate
from lorafold.storage.tensors import LazyTensor
from lorafold.wording import shape_text


@dataclass(frozen=True)
class Lora(LowRankUpdate):
    kind = "lora"
    up: LazyMatrix  # (out, rank)
    down: LazyMatrix  # (rank, in)

    @staticmethod
    def of(up: LazyTensor, down: LazyTensor) -> Lora:
        if min(len(up.shape), len(down.shape)) >= 2:
            update = Lora(LazyMatrix.of(up), LazyMatrix.of(down))
            if update.up.shape[1] == update.down.shape[0]:
                return update
        raise shape_error(up, down)

    @property
    def shape(self) -> tuple[int, int]:
        return self.up.shape[0], self.down.shape[1]

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.down.stored.shape[2:]

    @property
    def T(self) -> Lora:
        return Lora(self.down.T, self.up.T)

    def factors(
        self, outs: range, ins: range, precision: Precision
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self.up.cut(outs).load(precision), self.down.cut(columns=ins).load(precision)


def shape_error(*factors: LazyTensor) -> InputError:
    shapes = " and ".join(f"{factor.name} ({shape_text(factor.shape)})" for factor in factors)
    cause = "they cannot be multiplied"
    if not all(factor.count and len(factor.shape) > 1 for factor in factors):
        cause += "; were they saved as ZeRO-3 or FSDP shards, without gathering?"
    return InputError(f"{factors[0].origin} has the factors {shapes}, but {cause}")
