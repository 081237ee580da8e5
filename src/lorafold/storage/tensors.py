"""Tensors that stay where they are stored until a range of their elements is asked for."""

from __future__ import annotations

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from io import BufferedReader
from typing import TypeVar

from lorafold.deferred import torch
from lorafold.errors import InputError
from lorafold.storage.buffers import new_buffer
from lorafold.storage.dtypes import DType
from lorafold.storage.files import File

_Value = TypeVar("_Value")
CHUNK_ELEMENTS = 2**20
_GATHER_ELEMENTS = 2**22  # the most that one read of a strided tensor takes


@dataclass(frozen=True, eq=False)
class TensorSpec:
    """The type and shape of a tensor."""

    dtype: DType
    shape: tuple[int, ...]

    @property
    def count(self) -> int:
        """The number of its elements."""
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        """The size of its values when they are stored densely."""
        return math.prod(self.shape) * self.dtype.size_bytes


@dataclass(frozen=True, eq=False)
class LazyTensor(TensorSpec, ABC):
    """A named tensor whose values are read or computed only when a range of them is asked for."""

    name: str
    origin: str  # the file, as messages call it

    @abstractmethod
    def chunks(self, elements: range, step: int = CHUNK_ELEMENTS) -> Iterator[torch.Tensor]:
        """Yields that range of the elements in row-major order, `step` at a time.

        A chunk is flat, must not be changed, and is valid only until the next one is taken.
        """

    @property
    @abstractmethod
    def identity(self) -> Hashable:
        """A key that is equal for tensors that are the same view of the same storage."""

    @property
    def anchor(self) -> FileTensor | None:
        """The stored tensor that most of its values come from, if it is known to have one."""
        return None

    def load(self) -> torch.Tensor:
        """Returns the whole tensor, which must not be changed."""
        if not self.count:
            return torch.empty(self.shape, dtype=self.dtype.native)
        (whole,) = self.chunks(range(self.count), self.count)
        return whole.view(self.shape)

    def scalar(self) -> float:
        """Returns the value of a tensor that has one element."""
        return float(self.load().item())


@dataclass(frozen=True, eq=False, kw_only=True)
class FileTensor(LazyTensor):
    """A tensor whose values lie in a file, from `offset_bytes` on."""

    file: File
    offset_bytes: int
    strides: tuple[int, ...] | None = None  # in elements; None when row-major and dense
    storage: range | None = None  # the bytes of the file that it may share with other tensors

    @property
    def identity(self) -> Hashable:
        return (self.origin, self.offset_bytes, self.dtype, self.shape, self.strides)

    @property
    def anchor(self) -> FileTensor:
        return self

    def chunks(self, elements: range, step: int = CHUNK_ELEMENTS) -> Iterator[torch.Tensor]:
        with self.file.open() as stream:
            if self.strides is not None:
                yield from self._strided_chunks(stream, elements, step, self.strides)
                return
            buffer = new_buffer(min(step, len(elements)), self.dtype.native)
            for start in elements[::step]:
                chunk = buffer[: elements.stop - start]
                self._fill(stream, chunk, start)
                yield chunk

    def read_into(self, flat: torch.Tensor, start: int) -> None:
        """Fills a CPU tensor of its type with the stored elements from number `start` on."""
        with self.file.open() as stream:
            self._fill(stream, flat, start)

    def scalar(self) -> float:
        """Returns its one value without importing torch, so that `inspect` stays quick."""
        with self.file.open() as stream:
            stream.seek(self.offset_bytes)
            data = stream.read(self.dtype.size_bytes)
        if self.dtype.name == "bfloat16":
            return float(struct.unpack("<f", b"\0\0" + data)[0])
        if self.dtype.struct_format:
            return float(struct.unpack("<" + self.dtype.struct_format, data)[0])
        return super().scalar()

    def _fill(self, stream: BufferedReader, flat: torch.Tensor, start: int) -> None:
        """Reads the stored elements from number `start` on into `flat`."""
        stream.seek(self.offset_bytes + start * self.dtype.size_bytes)
        if stream.readinto(bytes_of(flat)) != flat.nbytes:
            raise InputError(
                f"{self.origin} ends inside {self.name}; if it was changed just now, run the "
                "command again"
            )

    def _strided_chunks(
        self, stream: BufferedReader, elements: range, step: int, strides: tuple[int, ...]
    ) -> Iterator[torch.Tensor]:
        # Even a few rows of a transposed tensor lie all over its storage, so gather many at once.
        width = self.count // self.shape[0]
        batch = step * max(1, 4 * _GATHER_ELEMENTS // step)
        for start in elements[::batch]:
            stop = min(start + batch, elements.stop)
            first, last = start // width, -(-stop // width)
            rows = torch.empty((last - first, *self.shape[1:]), dtype=self.dtype.native)
            self._gather(stream, rows, first * strides[0], strides)
            yield from rows.view(-1)[start - first * width : stop - first * width].split(step)

    def _gather(
        self, stream: BufferedReader, out: torch.Tensor, start: int, strides: tuple[int, ...]
    ) -> None:
        """Fills `out` from a strided view, which is halved until each read is small enough."""
        extents = [(length - 1) * stride for length, stride in zip(out.shape, strides, strict=True)]
        if sum(extents) < _GATHER_ELEMENTS:
            span = torch.empty(sum(extents) + 1, dtype=out.dtype)
            self._fill(stream, span, start)
            out.copy_(span.as_strided(out.shape, strides))
            return
        axis = extents.index(max(extents))
        low, high = out.tensor_split(2, axis)
        self._gather(stream, low, start, strides)
        self._gather(stream, high, start + low.shape[axis] * strides[axis], strides)


@dataclass(frozen=True, eq=False, kw_only=True)
class MemoryTensor(LazyTensor):
    """A tensor whose values are those of a torch tensor, on any device."""

    tensor: torch.Tensor

    @property
    def identity(self) -> Hashable:
        return (self.tensor.data_ptr(), self.dtype, self.shape, self.tensor.stride())

    def chunks(self, elements: range, step: int = CHUNK_ELEMENTS) -> Iterator[torch.Tensor]:
        flat = self.tensor.reshape(-1)
        for start in elements[::step]:
            yield flat[start : min(start + step, elements.stop)].cpu().contiguous()


@dataclass(frozen=True, eq=False)
class MetaTensor(LazyTensor):
    """A tensor that has a name, type and shape but no values, like one on torch's meta device."""

    @property
    def identity(self) -> Hashable:
        return id(self)

    def chunks(self, elements: range, step: int = CHUNK_ELEMENTS) -> Iterator[torch.Tensor]:
        raise AssertionError(f"{self.name} has no values")


def is_streamed(tensor: LazyTensor) -> bool:
    """Returns whether a tensor's values are read from the Hub by ranges."""
    return bool(tensor.anchor and tensor.anchor.file.is_streamed)


def scalars(tensors: Sequence[LazyTensor]) -> list[float]:
    """Returns the value of each tensor of one element."""
    return read_each(lambda tensor: tensor.scalar(), tensors)


def read_each(read: Callable[[LazyTensor], _Value], tensors: Sequence[LazyTensor]) -> list[_Value]:
    """Returns `read(tensor)` for each of many small tensors.

    If any lies on the Hub, where each read is a request of its own, several are read at a time.
    """
    if all(not isinstance(tensor, FileTensor) or tensor.file.path for tensor in tensors):
        return list(map(read, tensors))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(read, tensors))


def stored_bytes(tensor: LazyTensor) -> bytes:
    """Returns all the bytes of a small tensor, without importing torch if it lies in a file."""
    if not isinstance(tensor, FileTensor) or tensor.strides is not None:
        return bytes(bytes_of(tensor.load().view(-1)))
    with tensor.file.open() as stream:
        stream.seek(tensor.offset_bytes)
        return stream.read(tensor.size_bytes)


def row_tiles(
    tensor: LazyTensor, elements: int, rows: range | None = None
) -> Iterator[tuple[int, torch.Tensor]]:
    """Yields tiles of whole rows, each after the number of its first row.

    A tile has at most `elements` elements, but at least one row, and is valid until the next one is
    taken. `rows` defaults to all of them.
    """
    rows = range(tensor.shape[0]) if rows is None else rows
    width = tensor.count // tensor.shape[0]
    step = max(1, elements // width)
    chunks = tensor.chunks(range(rows.start * width, rows.stop * width), step * width)
    for start, chunk in zip(rows[::step], chunks, strict=True):
        yield start, chunk.view(-1, *tensor.shape[1:])


def bytes_of(flat: torch.Tensor) -> memoryview:
    """Returns the memory of a flat, dense CPU tensor, without copying it."""
    return flat.view(torch.uint8).numpy().data


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the strides of a row-major tensor of that shape, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def same_values(first: LazyTensor, second: LazyTensor) -> bool:
    """Returns whether two tensors have the same shape and values, whatever their types.

    It compares chunk by chunk, and stops at the first difference.
    """
    if first.identity == second.identity:
        return True
    everything = range(first.count)
    return first.shape == second.shape and all(
        torch.equal(ours.double(), theirs.double())
        for ours, theirs in zip(first.chunks(everything), second.chunks(everything), strict=True)
    )
