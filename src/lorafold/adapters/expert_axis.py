"""Factors that have a leading axis for the experts, as Megatron and Tinker save them.

`down` is (experts, rank, in) and `up` is (experts, out, rank). Either may instead be one matrix
that all experts share.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lorafold.adapters.packings import ExpertPacking
from lorafold.deferred import torch
from lorafold.linalg.factored import Factors
from lorafold.linalg.precision import Precision
from lorafold.methods.keys import shape_error
from lorafold.methods.lora import Lora
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.updates import LowRankUpdate
from lorafold.models.loading.views import expert_of
from lorafold.placement import as_slice
from lorafold.storage.tensors import LazyTensor


@dataclass(frozen=True)
class ExpertFactors(LowRankUpdate):
    """The updates of a layer's experts, from factors with a leading axis.

    Its `factors` are packed as PEFT packs those of a stack.
    """

    kind = "lora"
    up: LazyTensor
    down: LazyTensor

    @staticmethod
    def of(up: LazyTensor, down: LazyTensor) -> ExpertFactors:
        """Returns the update for two stored factors, and refuses shapes that do not fit."""
        has_matrices = {len(up.shape), len(down.shape)} <= {2, 3} and up.count and down.count
        if not has_matrices or up.shape[-1] != down.shape[-2]:
            raise shape_error(up, down)
        if len({_count(up), _count(down)} - {1}) > 1:
            raise shape_error(up, down)
        return ExpertFactors(up, down)

    @property
    def packing(self) -> ExpertAxisPacking:
        """The way in which its two tensors hold the experts' pairs."""
        leading = self.up.shape[:-2], self.down.shape[:-2]
        return ExpertAxisPacking(max(_count(self.up), _count(self.down)), leading, self.shape)

    @property
    def shape(self) -> tuple[int, int]:
        return self.up.shape[-2], self.down.shape[-1]

    @property
    def rank(self) -> int:
        return self.packing.count * self.up.shape[-1]

    def pairs(self) -> list[Lora]:
        """Returns the pair of each expert, still unread."""
        count = self.packing.count
        return list(map(Lora, _matrices(self.up, count), _matrices(self.down, count)))

    def factors(
        self, outs: range, ins: range, precision: Precision
    ) -> tuple[torch.Tensor, torch.Tensor]:
        stored = (LazyMatrix.of(factor).load(precision) for factor in (self.up, self.down))
        pair = self.packing.from_stored(*stored)
        return pair.up[as_slice(outs)], pair.down[:, as_slice(ins)]


def _count(factor: LazyTensor) -> int:
    return factor.shape[0] if len(factor.shape) == 3 else 1


def _matrices(factor: LazyTensor, count: int) -> list[LazyMatrix]:
    stored = [expert_of(factor, e) for e in range(_count(factor))] if factor.shape[2:] else [factor]
    return [LazyMatrix.of(matrix) for matrix in stored] * (count // len(stored))


@dataclass(frozen=True)
class ExpertAxisPacking(ExpertPacking):
    """A pair for each expert along a leading axis, of which one factor may be shared.

    Experts that share a factor split into a single pair, with their other factors side by side. A
    lower rank then keeps that factor shared.
    """

    leading: tuple[tuple[int, ...], tuple[int, ...]]  # the axes before the matrix, in up and down
    size: tuple[int, int]  # of one expert, as (out, in)

    @property
    def _shared(self) -> tuple[bool, bool]:
        """Whether all experts have the same `up`, and whether they have the same `down`."""
        return self.leading[0] != (self.count,), self.leading[1] != (self.count,)

    def stored_shapes(self, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns the shapes of `up` and `down` in the file, at that rank."""
        return (*self.leading[0], self.size[0], rank), (*self.leading[1], rank, self.size[1])

    def from_stored(self, up: torch.Tensor, down: torch.Tensor) -> Factors:
        outs, ins = self.size
        rank = up.numel() // outs // (1 if self._shared[0] else self.count)
        ups = up.reshape(-1, outs, rank).expand(self.count, -1, -1)
        downs = down.reshape(-1, rank, ins).expand(self.count, -1, -1)
        return Factors(ups.permute(1, 2, 0).flatten(1), downs.flatten(0, 1))

    def to_stored(self, packed: Factors) -> tuple[torch.Tensor, torch.Tensor]:
        ups = packed.up.unflatten(1, (-1, self.count)).permute(2, 0, 1)
        downs = packed.down.unflatten(0, (self.count, -1))
        up_count, down_count = (1 if is_shared else self.count for is_shared in self._shared)
        return ups[:up_count].contiguous(), downs[:down_count].contiguous()

    def split(self, stored: Factors) -> list[Factors]:
        pairs, (shares_up, shares_down) = super().split(stored), self._shared
        if shares_down:
            return [Factors(torch.cat([pair.up for pair in pairs]), pairs[0].down)]
        if shares_up:
            return [Factors(pairs[0].up, torch.cat([pair.down for pair in pairs], dim=1))]
        return pairs

    def join(self, pairs: Sequence[Factors]) -> Factors:
        first, (shares_up, shares_down) = pairs[0], self._shared
        if shares_down:
            pairs = [Factors(up, first.down) for up in first.up.chunk(self.count)]
        elif shares_up:
            pairs = [Factors(first.up, down) for down in first.down.chunk(self.count, dim=1)]
        return super().join(pairs)
