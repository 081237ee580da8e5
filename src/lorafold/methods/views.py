"""Presents an update in another shape, without reading its values."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.linalg.precision import Precision
from lorafold.methods.updates import FullRankUpdate, LowRankUpdate, Update
from lorafold.placement import as_slice


def transposed(update: Update) -> Update:
    """Returns the transpose of an update, which is low-rank if the update is."""
    return _TransposedPair(update) if isinstance(update, LowRankUpdate) else _Transposed(update)


@dataclass(frozen=True, eq=False)
class _Transposed(FullRankUpdate):
    """The transpose of an update that has no thin factors."""

    kind = "sum"
    inner: Update

    @property
    def shape(self) -> tuple[int, int]:
        return self.inner.shape[::-1]

    def to_dense(self, precision: Precision) -> torch.Tensor:
        return self.inner.to_dense(precision).T


@dataclass(frozen=True, eq=False)
class _TransposedPair(LowRankUpdate):
    """The transpose of a low-rank update, whose factors change places."""

    kind = "lora"
    inner: LowRankUpdate

    @property
    def shape(self) -> tuple[int, int]:
        return self.inner.shape[::-1]

    @property
    def rank(self) -> int:
        return self.inner.rank

    def factors(
        self, outs: range, ins: range, precision: Precision
    ) -> tuple[torch.Tensor, torch.Tensor]:
        up, down = self.inner.factors(ins, outs, precision)
        return down.T, up.T


def reshaped(update: Update, shape: tuple[int, int]) -> Update:
    """Returns an update with the same elements in the same order, but in another shape.

    This is how loralib's product becomes a convolution's kernel.
    """
    count, rest = divmod(update.shape[0], shape[0])
    if isinstance(update, LowRankUpdate) and not rest:
        return _JoinedRows(update, count)
    return _Reshaped(update, shape)


@dataclass(frozen=True, eq=False)
class _Reshaped(FullRankUpdate):
    """A reshaped update that has no thin factors in its new shape."""

    kind = "a grouped convolution"
    inner: Update
    size: tuple[int, int]

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    def to_dense(self, precision: Precision) -> torch.Tensor:
        return self.inner.to_dense(precision).view(self.size)


@dataclass(frozen=True, eq=False)
class _JoinedRows(LowRankUpdate):
    """A low-rank update with every `count` rows joined into one, at `count` times the rank."""

    kind = "lora"
    inner: LowRankUpdate
    count: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.inner.shape[0] // self.count, self.inner.shape[1] * self.count

    @property
    def rank(self) -> int:
        return self.inner.rank * self.count

    def factors(
        self, outs: range, ins: range, precision: Precision
    ) -> tuple[torch.Tensor, torch.Tensor]:
        up, down = self.inner.all_factors(precision)
        joined = up.reshape(-1, self.rank)
        return joined[as_slice(outs)], torch.block_diag(*[down] * self.count)[:, as_slice(ins)]
