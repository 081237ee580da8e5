"""Gives each axis of each tensor its role, by the tensor's name in a family's width table.

In a name, `#` is a block's number and `{a,b}` a choice. A module's name stands for its weight, and
its bias follows one axis of that. Axes are separated by spaces, and the chunks of a fused axis by
`+`. A chunk is a role, `1` for a single row, or `-` for a whole axis that stays; `*c` or `/c` after
it scales what is kept by one of the table's `factors`.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from lorafold.architectures.core.widths import KeptIndices, WidthTable
from lorafold.errors import MismatchError, UnsupportedError
from lorafold.storage.tensors import LazyTensor
from lorafold.wording import counted, shape_text, some

FIXED, ROW = "-", "1"
_NO_GUESS = "shrink does not guess from sizes how to cut a tensor"


class AxisChunk(NamedTuple):
    """A stretch of an axis with one role, which `shrink` scales by `factor` to the `power`."""

    role: str
    factor: str
    power: int

    def scale(self, factors: Mapping[str, float]) -> float:
        """Returns what the chunk is multiplied by, given the values of a table's factors."""
        return factors[self.factor] ** self.power if self.factor else 1.0


Axis = tuple[AxisChunk, ...]


@dataclass(frozen=True)
class LabelledTensor:
    """A tensor with its block's number, and the role of each chunk of each of its axes."""

    tensor: LazyTensor
    key: str  # its name in the model without a head
    block: int | None
    axes: tuple[Axis, ...]
    offset: float = 0.0  # which the model adds to the stored values; a factor applies to the sum

    def roles(self, axis: int) -> list[str]:
        """Returns the roles of the chunks along one axis, in order."""
        return [chunk.role for chunk in self.axes[axis]]


def assign_roles(
    table: WidthTable, tensors: Mapping[str, LazyTensor], label: str
) -> tuple[dict[str, LabelledTensor], list[str]]:
    """Returns the labelled tensors by their stored names, and the names of obsolete buffers.

    Refuses a tensor that the table lacks, and a number of blocks or a shape that is not the
    config's.
    """
    labelled, obsolete, unknown = {}, [], []
    for name, tensor in tensors.items():
        key = table.module_name(name)
        if any(_pattern(old).fullmatch(key) for old in table.OBSOLETE):
            obsolete.append(name)
        elif part := _labelled(table, key, tensor):
            labelled[name] = part
        else:
            unknown.append(name)
    if unknown:
        wrapped = re.match(r"(_orig_mod|module)\.", unknown[0])
        remedy = f"save it without the prefix {wrapped[0]}" if wrapped else _NO_GUESS
        raise UnsupportedError(
            f"{label} has {counted(len(unknown), 'tensor')} that lorafold does not know in "
            f"{table.name} ({some(unknown)}); {remedy}"
        )
    blocks = {part.block for part in labelled.values()} - {None}
    if len(blocks) != table.layers or blocks != set(range(len(blocks))):
        raise MismatchError(
            f"{label} has {counted(len(blocks), 'block')}, but {table.label} says "
            f"{table.layers}; is it the whole model, and this its config?"
        )
    sizes = table.slices(table.widths)
    for part in labelled.values():
        _check(part, sizes, table.label)
    return labelled, obsolete


def _labelled(table: WidthTable, key: str, tensor: LazyTensor) -> LabelledTensor | None:
    module, _, last = key.rpartition(".")
    for name in (key, module) if last in ("weight", "bias") else (key,):
        for pattern, notation in table.tensors.items():
            if found := _pattern(pattern).fullmatch(name):
                axes = _axes(notation)
                if name == module and last == "bias":
                    axes = (axes[table.BIAS_AXIS],)
                block = next((int(number) for number in found.groups() if number), None)
                is_gain = last == "weight" and len(axes) == 1
                return LabelledTensor(tensor, key, block, axes, table.GAIN_OFFSET * is_gain)
    return None


@cache
def _pattern(name: str) -> re.Pattern[str]:
    as_regex: dict[str, str | int | None] = {
        ".": r"\.",
        "#": r"(\d+)",
        "{": "(?:",
        ",": "|",
        "}": ")",
    }
    return re.compile(name.translate(str.maketrans(as_regex)))


@cache
def _axes(notation: str) -> tuple[Axis, ...]:
    def chunk(text: str) -> AxisChunk:
        role, operator, factor = text.partition("/" if "/" in text else "*")
        return AxisChunk(role, factor, -1 if operator == "/" else 1)

    return tuple(tuple(map(chunk, axis.split("+"))) for axis in notation.split())


def _check(part: LabelledTensor, sizes: Mapping[str, KeptIndices], config: str) -> None:
    """Refuses a tensor that is quantised, or whose shape is not the one that its roles give it."""
    tensor = part.tensor
    if not tensor.dtype.holds_weights:
        raise UnsupportedError(
            f"{tensor.origin}: {tensor.name} is {tensor.dtype.name}; shrink the 16-bit original"
        )
    lengths = [*tensor.shape, *[1] * len(part.axes)]
    expected = tuple(
        sum({FIXED: length, ROW: 1}.get(c.role) or sizes[c.role].size for c in axis)
        for axis, length in zip(part.axes, (max(1, n) for n in lengths), strict=False)
    )
    if expected != tensor.shape:
        raise MismatchError(
            f"{tensor.origin}: {tensor.name} is {shape_text(tensor.shape)}, but {config} makes "
            f"it {shape_text(expected)}; is it this model's config?"
        )
