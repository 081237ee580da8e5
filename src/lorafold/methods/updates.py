"""The base classes of an update, which is the matrix that an adapter adds to a weight."""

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
    """The (out, in) matrix that a module adds to its weight, before it is scaled.

    It need not be formed whole: a merge asks it to add one rectangle of itself at a time.
    """

    kind: ClassVar[str]

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """The (out, in) of the weight, with a convolution's kernel flattened into `in`."""

    @property
    def rank(self) -> int | None:
        """The rank by which alpha is divided, or None if the update takes no alpha."""
        return None

    @property
    def kernel(self) -> tuple[int, ...]:
        """The trailing axes that were flattened into `in`, where the file shows them."""
        return ()

    @abstractmethod
    def load(self, outs: range, ins: range, precision: Precision) -> Adder:
        """Reads what those rows and columns need, and returns a function that adds them."""

    def to_dense(self, precision: Precision) -> torch.Tensor:
        """Returns the whole update as a new (out, in) tensor."""
        values, (outs, ins) = precision.zeros(*self.shape), map(range, self.shape)
        self.load(outs, ins, precision)(Patch(values, slice(None), slice(None)), 1.0)
        return values


class FullRankUpdate(Update):
    """An update that can only be formed whole, and may have any rank.

    A subclass gives `kind`, `shape` and `to_dense`.
    """

    @property
    def rank(self) -> int:
        return min(self.shape)

    @abstractmethod
    def to_dense(self, precision: Precision) -> torch.Tensor:
        """Returns the whole update as a new (out, in) tensor, which the caller may change."""

    def load(self, outs: range, ins: range, precision: Precision) -> Adder:
        return dense_adder(self.to_dense(precision)[as_slice(outs), as_slice(ins)])


class LowRankUpdate(Update):
    """An update that is the product of two thin matrices.

    A subclass gives `kind`, `shape`, `rank` and `factors`.
    """

    @property
    @abstractmethod
    def rank(self) -> int:
        """The inner size of the two factors."""

    @abstractmethod
    def factors(
        self, outs: range, ins: range, precision: Precision
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns `up` as (outs, rank) and `down` as (rank, ins), for those rows and columns."""

    def all_factors(self, precision: Precision) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the whole of `up`, as (out, rank), and of `down`, as (rank, in)."""
        return self.factors(range(self.shape[0]), range(self.shape[1]), precision)

    def load(self, outs: range, ins: range, precision: Precision) -> Adder:
        return product_adder(*self.factors(outs, ins, precision))


def dense_adder(values: torch.Tensor) -> Adder:
    """Returns a function that adds a patch's part of those values to it."""

    def add(patch: Patch, scale: float) -> None:
        patch.values.add_(values[patch.outs, patch.ins], alpha=scale)

    return add


def product_adder(up: torch.Tensor, down: torch.Tensor) -> Adder:
    """Returns a function that adds a patch's part of `up @ down` to it, in one step."""

    def add(patch: Patch, scale: float) -> None:
        patch.values.addmm_(up[patch.outs], down[:, patch.ins], alpha=scale)

    return add


@dataclass(frozen=True)
class NoUpdate(Update):
    """The zero update of a module whose whole effect is in its transform."""

    kind = "none"
    size: tuple[int, int]  # with 0 for a size that is unknown until the module is matched
    transform_rank: int | None = None

    @property
    def rank(self) -> int | None:
        return self.transform_rank

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    def load(self, outs: range, ins: range, precision: Precision) -> Adder:
        return lambda patch, scale: None
