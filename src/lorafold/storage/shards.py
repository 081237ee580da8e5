"""The records of one file of tensors: a `Shard` as it was read, and a `FilePlan` for writing."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from lorafold.storage.files import File
from lorafold.storage.tensors import LazyTensor, TensorSpec


@dataclass(frozen=True)
class Envelope:
    """The plain values that a torch archive holds around and between its tensors.

    A trainer's `{"epoch": 3, "state_dict": {...}}` is an example. An output that is an archive gets
    the same values around its own tensors.
    """

    root: dict[Any, Any]  # the state dict's tensors are left as None, to keep their order
    path: tuple[str, ...] = ()  # the keys that lead from the root to the state dict
    tensor_keys: frozenset[str] = frozenset()  # the keys of the state dict that held tensors
    kept: tuple[str, ...] = ()  # the names of the plain values


class GgufEntry(NamedTuple):
    """One key-value entry of a GGUF header."""

    value: object  # None for a long array
    data: bytes  # the key and the value as they are stored, so that they can be copied


@dataclass(frozen=True)
class Shard:
    """One weights file as its header describes it, or a state dict in memory.

    A checkpoint consists of one or more shards. `name` is the file's name in the checkpoint's
    folder.
    """

    name: str
    tensors: dict[str, LazyTensor]
    _: KW_ONLY
    file: File | None = None  # None for tensors that lie in memory
    metadata: dict[str, str] = field(default_factory=dict)
    envelope: Envelope | None = None  # only a torch archive has one
    left_out: tuple[str, ...] = ()  # entries that are neither weights nor plain values
    header: dict[str, GgufEntry] | None = None  # only a GGUF file has one
    # The CRC-32 that a torch archive records for each storage, by its range of bytes in the file.
    checksums: dict[range, int] = field(default_factory=dict)

    @property
    def size_bytes(self) -> int:
        """The size of its file, or of its tensors if it has no file."""
        return (
            self.file.size_bytes if self.file else sum(t.size_bytes for t in self.tensors.values())
        )


@dataclass(frozen=True)
class StorageView:
    """The place of a tensor in a storage that it shares with others, in elements."""

    storage: str
    offset: int = 0
    strides: tuple[int, ...] | None = None  # None when row-major and dense


@dataclass(frozen=True)
class Contents:
    """Everything that a file is to hold except its tensors' values, from which it is planned."""

    tensors: Mapping[str, TensorSpec]
    _: KW_ONLY
    metadata: Mapping[str, str] = field(default_factory=dict)
    envelope: Envelope | None = None  # only a torch archive has one
    views: Mapping[str, StorageView] = field(default_factory=dict)  # only archives keep these
    # The storages that `views` refer to and that are not themselves one of the `tensors`.
    storages: Mapping[str, TensorSpec] = field(default_factory=dict)
    header: dict[str, GgufEntry] | None = None  # only a GGUF file has one


@dataclass(frozen=True)
class FilePlan:
    """The place of every byte of a file, fixed before any value is known."""

    size_bytes: int
    offsets: dict[str, int]  # where the values of each tensor or storage start, in bytes
    # Returns all other bytes, such as headers, with their offsets, given the values' CRC-32s.
    frame: Callable[[Mapping[str, int]], list[tuple[int, bytes]]]
    checksummed: bool = False  # whether `frame` needs the CRC-32s
