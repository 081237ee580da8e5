"""What every kind of update can do: add any rectangle of itself to a tile."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from lorafold.deferred import torch
from lorafold.linalg.precision import Precision
from lorafold.placement import Patch, as_slice

Adder = Callable[[Patch, float], None]  # adds the patch's part of an update, times a scale


class Update(ABC):
    """An (out, in) matrix that need not be formed whole."""

    kind: ClassVar[str]

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    def rank(self) -> int | None:
        return None

    @property
    def kernel(self) -> tuple[int, ...]:
        """The trailing axes that were flattened into `in`, where the file shows them."""
        return ()

    @abstractmethod
    def load(self, outs: range, ins: range, precision: Precision) -> Adder:
        """Reads what those rows and columns need."""

    def to_dense(self, precision: Precision) -> torch.Tensor:
        values, (outs, ins) = precision.zeros(*self.shape), map(range, self.shape)
        self.load(outs, ins, precision)(Patch(values, slice(None), slice(None)), 1.0)
        return values


class FullRankUpdate(Update):
    """An update that is only ever formed whole, and may have any rank."""

    @property
    def rank(self) -> int:
        return min(self.shape)

    @abstractmethod
    def to_dense(self, precision: Precision) -> torch.Tensor:
        """A new tensor."""

    def load(self, outs: range, ins: range, precision: Precision) -> Adder:
        return dense_adder(self.to_dense(precision)[as_slice(outs), as_slice(ins)])


class LowRankUpdate(Update):
    """An update that is the product of two thin matrices."""

    @property
    @abstractmethod
    def rank(self) -> int: ...

    @abstractmethod
    def factors(
        self, outs: range, ins: range, precision: Precision
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """up: (outs, rank) and down: (rank, ins)."""

    def all_factors(self, precision: Precision) -> tuple[torch.Tensor, torch.Tensor]:
        return self.factors(range(self.shape[0]), range(self.shape[1]), precision)

    def load(self, outs: range, ins: range, precision: Precision) -> Adder:
        return product_adder(*self.factors(outs, ins, precision))


def dense_adder(values: torch.Tensor) -> Adder:
    def add(patch: Patch, scale: float) -> None:
        patch.values.add_(values[patch.outs, patch.ins], alpha=scale)

    return add


def product_adder(up: torch.Tensor, down: torch.Tensor) -> Adder:
    def add(patch: Patch, scale: float) -> None:
        patch.values.addmm_(up[patch.outs], down[:, patch.ins], alpha=scale)

    return add


@dataclass(frozen=True)
class NoUpdate(Update):
    """The zero update of a module whose whole effect is in its transform."""

    kind = "none"
    size: tuple[int, int]  # with 0 for a size that is unknown until the module is matched

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    def load(self, outs: range, ins: range, precision: Precision) -> Adder:
        return lambda patch, scale: None
