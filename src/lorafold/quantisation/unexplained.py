"""Codes that come with a tensor or a marker that no codec explains.

They look like plain weights, but what goes with them may scale, shift or rotate them. So they are
copied as they are, and any step that needs their values is refused.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import NoReturn

from lorafold.errors import UnsupportedError
from lorafold.quantisation.base import QuantisedWeight
from lorafold.storage.dtypes import FLOAT32
from lorafold.storage.tensors import LazyTensor


@dataclass(frozen=True, eq=False)
class Unexplained(QuantisedWeight):
    """A weight whose values cannot be read or written."""

    cause: str

    @staticmethod
    def of(parts: tuple[LazyTensor, ...], shape: tuple[int, ...], cause: str) -> Unexplained:
        codes = parts[0]
        scheme = f"{codes.dtype.name} in an unknown scheme"
        return Unexplained(FLOAT32, shape, codes.name, codes.origin, scheme, parts, cause)

    @property
    def unit(self) -> int:
        return 1

    def decode(self, elements: range) -> NoReturn:
        self.refuse()

    def encoder(self) -> NoReturn:
        self.refuse()

    def refuse(self) -> NoReturn:
        codes = self.parts[0]
        raise UnsupportedError(
            f"{self.origin}: {codes.name} is {codes.dtype.name} {self.cause}, in a scheme that is "
            "not known; use the 16-bit original"
        )


class Neighbours:
    """Finds the tensors whose names say that they belong to a weight."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = sorted(names)

    def of(self, weight: str) -> list[str]:
        """Returns the names that extend the weight's, and its layer's others but for biases."""
        found = self._starting(f"{weight}_") + self._starting(f"{weight}.")
        if weight.endswith(".weight"):
            layer = weight.removesuffix("weight")
            found += [name for name in self._starting(layer) if "." not in name[len(layer) :]]
        return [n for n in dict.fromkeys(found) if n != weight and not n.endswith("bias")]

    def _starting(self, prefix: str) -> list[str]:
        places = range(bisect_left(self._names, prefix), len(self._names))
        names = (self._names[place] for place in places)
        return list(takewhile(lambda name: name.startswith(prefix), names))
