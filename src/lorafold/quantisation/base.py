"""A weight that is stored as codes and scales, and the way back into them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lorafold.deferred import torch
from lorafold.storage.dtypes import DType
from lorafold.storage.tensors import CHUNK_ELEMENTS, LazyTensor, TensorSpec


class ScaleTooSmallError(Exception):
    """The one scale of a whole tensor has to double this often, and encoding to start again."""


class Encoded(NamedTuple):
    stored: Sequence[torch.Tensor | None]  # the next elements of each of the encoder's tensors
    values: torch.Tensor | None  # what they stand for, if that was asked for


class Encoder(ABC):
    name: str  # of the type that it writes
    specs: Sequence[TensorSpec]  # of the codes, and then of any scales
    unit: int = 1  # elements that are encoded together
    is_one_task: bool = False
    can_round_stochastically: bool = True

    @abstractmethod
    def offsets(self, start: int) -> Sequence[int]:
        """Where that element of the weight begins in each of the tensors, in bytes."""

    @abstractmethod
    def encode(
        self,
        values: torch.Tensor,
        start: int,
        generator: torch.Generator | None,
        decode: bool,
        doublings: int,
    ) -> Encoded:
        """Of flat, finite values. With `generator`, each goes to a neighbour at random."""


@dataclass(frozen=True, eq=False)
class QuantisedWeight(LazyTensor):
    """It reads as float32."""

    scheme: str
    parts: tuple[LazyTensor, ...]  # the codes first

    @property
    def identity(self) -> Hashable:
        return tuple(part.identity for part in self.parts)

    @property
    @abstractmethod
    def unit(self) -> int:
        """Elements that are decoded together."""

    @abstractmethod
    def decode(self, elements: range) -> torch.Tensor:
        """Whole units, or up to the end."""

    def encoder(self) -> Encoder | None:
        """None where a changed weight is written as plain floats, of `plain_dtype`."""
        return None

    @property
    def plain_dtype(self) -> DType | None:
        return None

    def chunks(self, elements: range, step: int = CHUNK_ELEMENTS) -> Iterator[torch.Tensor]:
        for start in elements[::step]:
            stop = min(start + step, elements.stop)
            first, last = start - start % self.unit, min(stop + -stop % self.unit, self.count)
            yield self.decode(range(first, last))[start - first : stop - first]


@dataclass
class Found:
    """What a codec finds among a model's tensors."""

    weights: dict[str, QuantisedWeight] = field(default_factory=dict)
    companions: set[str] = field(default_factory=set)  # that mean nothing without the codes


def read_range(tensor: LazyTensor, start: int, stop: int) -> torch.Tensor:
    (values,) = tensor.chunks(range(start, stop), stop - start)
    return values


def at_random(steps: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """To a whole number on either side, unbiased."""
    return steps.add_(
        torch.rand(steps.shape, generator=generator, dtype=torch.float32).to(steps.device)
    ).floor_()
