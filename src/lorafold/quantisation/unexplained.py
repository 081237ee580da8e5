"""Guards codes that come with a tensor or a marker that no codec explains.

They look like plain weights, but what goes with them may scale, shift or rotate them. So they are
copied as they are, and any step that needs their values is refused.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NoReturn

from lorafold.deferred import torch
from lorafold.errors import UnsupportedError
from lorafold.quantisation.base import PackableWeight, QuantisedWeight
from lorafold.quantisation.grid import Grid
from lorafold.storage.tensors import LazyTensor

# The scales of a layer's inputs and outputs and of the attention's cache.
_OF_ACTIVATIONS = re.compile(
    r"(^|\.)(scale_input|(\w+_proj_)?(input|activation)(_global)?_scale(_ub)?"
    r"|output_scale|(q|k|v|kv|prob)_scale)$"
)


@dataclass(frozen=True, eq=False, kw_only=True)
class UnexplainedWeight(PackableWeight):
    """A weight whose stored tensors can be copied, but whose values cannot be read or written."""

    cause: str  # what no codec explains, such as "beside x.shift"

    @staticmethod
    def of(
        parts: Mapping[str, LazyTensor], shape: tuple[int, ...], cause: str
    ) -> UnexplainedWeight:
        """Returns the weight for those stored tensors, under the key of the first."""
        name, codes = next(iter(parts.items()))
        scheme = f"{codes.dtype.name} in an unknown scheme"
        return UnexplainedWeight(name=name, shape=shape, scheme=scheme, parts=parts, cause=cause)

    @staticmethod
    def like(weight: QuantisedWeight, cause: str) -> UnexplainedWeight:
        """Returns the weight in place of one that a codec found, but cannot vouch for."""
        unexplained = UnexplainedWeight.of(weight.parts, weight.shape, cause)
        return replace(unexplained, name=weight.name, found_as=weight.found_as)

    @property
    def width(self) -> int:
        return 1

    def read(self, rows: range) -> NoReturn:
        self.refuse()

    def pack(self, rows: range, grid: Grid, codes: torch.Tensor) -> NoReturn:
        self.refuse()

    def output_specs(self) -> NoReturn:
        self.refuse()

    def refuse(self) -> NoReturn:
        """Raises the error that names the weight and what is not explained."""
        codes = self.stored_codes
        raise UnsupportedError(
            f"{self.origin}: {codes.name} is {codes.dtype.name} {self.cause}, in a quantisation "
            "scheme that is not known; use the 16-bit original"
        )


class RelatedKeys:
    """An index of a checkpoint's keys, which finds those that seem to belong to a weight."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = sorted(names)

    def of(self, weight: str) -> list[str]:
        """Returns the keys that extend the weight's, and its layer's other keys, except biases."""
        found = self._starting(f"{weight}_") + self._starting(f"{weight}.")
        if weight.endswith(".weight"):
            layer = weight.removesuffix("weight")
            found += [name for name in self._starting(layer) if "." not in name[len(layer) :]]
        return [n for n in dict.fromkeys(found) if n != weight and not n.endswith("bias")]

    def _starting(self, prefix: str) -> list[str]:
        places = range(bisect_left(self._names, prefix), len(self._names))
        names = (self._names[place] for place in places)
        return list(takewhile(lambda name: name.startswith(prefix), names))


def is_of_activations(key: str) -> bool:
    """Returns whether a key is that of a scale for activations, which says nothing of a weight."""
    return bool(_OF_ACTIVATIONS.search(key))


def activation_keys(keys: Iterable[str]) -> set[str]:
    """Returns those of the keys that are of scales for activations."""
    return set(filter(is_of_activations, keys))


def unless_beside_strays(
    weights: Iterable[QuantisedWeight],
    tensors: Mapping[str, LazyTensor],
    known: Container[str] = (),
) -> list[QuantisedWeight]:
    """Returns the weights, of which any with a tensor beside it that is not its own is unexplained.

    Such tensors become its parts. `known` are further keys that leave a weight's values alone.
    """
    related, result = RelatedKeys(tensors), []
    for weight in weights:
        beside = (key for key in related.of(weight.name) if not is_of_activations(key))
        if strays := {k: tensors[k] for k in beside if k not in weight.parts and k not in known}:
            unexplained = UnexplainedWeight.like(weight, f"beside {next(iter(strays))}")
            weight = replace(unexplained, parts={**weight.parts, **strays})
        result.append(weight)
    return result
