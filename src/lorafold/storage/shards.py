"""One file of tensors: as found, and as planned."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lorafold.storage.files import File
from lorafold.storage.tensors import LazyTensor, TensorSpec


@dataclass(frozen=True)
class Envelope:
    """The plain values that a torch archive holds around and between its tensors."""

    root: dict[Any, Any]  # the state dict's tensors are left as None, to keep their order
    path: tuple[str, ...] = ()  # the keys that lead from the root to the state dict
    tensor_keys: frozenset[str] = frozenset()
    kept: tuple[str, ...] = ()  # the names of the plain values


class GgufEntry(NamedTuple):
    """Of a GGUF header."""

    value: object  # None for a long array
    data: bytes  # as it is stored, with its key


@dataclass(frozen=True)
class Shard:
    name: str
    tensors: dict[str, LazyTensor]
    file: File | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    envelope: Envelope | None = None
    left_out: tuple[str, ...] = ()  # entries that are neither weights nor plain values
    header: dict[str, GgufEntry] | None = None  # of a GGUF file
    checksums: dict[range, int] = field(default_factory=dict)  # an archive's CRC-32s, by bytes

    @property
    def size_bytes(self) -> int:
        return (
            self.file.size_bytes if self.file else sum(t.size_bytes for t in self.tensors.values())
        )


@dataclass(frozen=True)
class View:
    """Where a tensor lies in a storage that it shares, in elements."""

    storage: str
    offset: int = 0
    strides: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Contents:
    """What a file is to hold."""

    tensors: Mapping[str, TensorSpec]
    metadata: Mapping[str, str] = field(default_factory=dict)
    envelope: Envelope | None = None
    views: Mapping[str, View] = field(default_factory=dict)  # honoured by archives only
    storages: Mapping[str, TensorSpec] = field(default_factory=dict)  # those that are not a tensor
    header: dict[str, GgufEntry] | None = None


@dataclass(frozen=True)
class FilePlan:
    """The place of every byte of a file, fixed before any value is known."""

    size_bytes: int
    offsets: dict[str, int]  # of each run of values that has to be written
    frame: Callable[[Mapping[str, int]], list[tuple[int, bytes]]]  # the rest, given their CRC-32s
    checksummed: bool = False
