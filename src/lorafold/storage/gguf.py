"""The GGUF container.

Its package gives the types and their codecs. The header is read and written here, since the
package's reader takes seconds over a tokenizer, and its writer cannot write by offset.
"""

from __future__ import annotations

import math
import re
import struct
from dataclasses import dataclass
from functools import cache
from io import BufferedReader
from typing import Any

from lorafold import limits
from lorafold.deferred import gguf
from lorafold.errors import InputError, UnsupportedError
from lorafold.storage.dtypes import DTYPES, DType, GgmlType
from lorafold.storage.files import File, MemoryFile
from lorafold.storage.shards import Contents, FilePlan, GgufEntry, Shard
from lorafold.storage.tensors import FileTensor, LazyTensor

MAGIC = b"GGUF"
SPLIT = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)

_VERSION, _ALIGNMENT, _MAX_AXES = 3, 32, 5
UINT32, INT32, _STRING, _ARRAY = 4, 5, 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_PLAIN = {0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64"}
_PLAIN |= {28: "float64", 30: "bfloat16"}


def recognises(head: bytes) -> bool:
    return head.startswith(MAGIC)


@cache
def dtype_of(number: int) -> DType | None:
    if number in _PLAIN:
        return DTYPES[_PLAIN[number]]
    kind = next((kind for kind in gguf.GGML_QUANT_SIZES if kind == number), None)
    if kind is None:
        return None
    elements, size_bytes = gguf.GGML_QUANT_SIZES[kind]
    return GgmlType(kind.name, "U8", 1, number=number, elements=elements, block_bytes=size_bytes)


def entry(key: str, value: str | float, kind: int | None = None) -> GgufEntry:
    """A string, a float32, or a number of the given kind."""
    if isinstance(value, str):
        return GgufEntry(value, _text(key) + struct.pack("<I", _STRING) + _text(value))
    kind = 6 if kind is None else kind
    return GgufEntry(value, _text(key) + struct.pack(f"<I{_NUMBERS[kind]}", kind, value))


def strings(entry: GgufEntry) -> list[str]:
    """Returns the items of an array of strings, such as a vocabulary, which reading passes over."""
    file = MemoryFile("a GGUF header", entry.data)
    reader = _Reader(file.open(), file)
    _, kind = reader.text(), reader.number("I")
    is_strings = kind == _ARRAY and reader.number("I") == _STRING
    return [reader.text() for _ in range(reader.number("Q"))] if is_strings else []


@dataclass
class _Reader:
    stream: BufferedReader
    file: File
    taken_bytes: int = 0

    def take(self, size_bytes: int) -> bytes:
        self.taken_bytes += size_bytes
        if limits.HEADER_BYTES < self.taken_bytes <= self.file.size_bytes:
            raise limits.exceeded(limits.HEADER_BYTES, self.file.label, "bytes of header")
        data = self.stream.read(size_bytes) if self.taken_bytes <= self.file.size_bytes else b""
        if len(data) != size_bytes:
            raise _damaged(self.file, "it ends inside its header")
        return data

    def number(self, letter: str) -> Any:
        return struct.unpack(f"<{letter}", self.take(struct.calcsize(f"<{letter}")))[0]

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors="surrogateescape")

    def value(self, kind: int) -> object:
        """Long arrays, such as a vocabulary, are passed over."""
        if kind == _STRING:
            return self.text()
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        inner, count = (self.number("I"), self.number("Q")) if kind == _ARRAY else (None, 0)
        if inner == _STRING:
            for _ in range(count):
                self.take(int.from_bytes(self.take(8), "little"))
            return None
        if inner not in _NUMBERS:
            raise _damaged(self.file, f"its header has a value of the unknown kind {inner or kind}")
        data = self.take(count * struct.calcsize(f"<{_NUMBERS[inner]}"))
        return struct.unpack(f"<{count}{_NUMBERS[inner]}", data) if count <= 1024 else None

    def entry(self) -> tuple[str, GgufEntry]:
        start, key = self.stream.tell(), self.text()
        value, size_bytes = self.value(self.number("I")), self.stream.tell() - start
        self.stream.seek(start)
        return key, GgufEntry(value, self.stream.read(size_bytes))

    def tensor(self) -> tuple[str, DType, tuple[int, ...], int]:
        name, axes = self.text(), self.number("I")
        if axes > _MAX_AXES:
            raise _damaged(self.file, f"{name} has {axes} axes")
        shape, number = [self.number("Q") for _ in range(axes)][::-1], self.number("I")
        if not (dtype := dtype_of(number)):
            raise UnsupportedError(f"{self.file.label}: {name} has the unknown GGUF type {number}")
        limits.require_tensor(name, shape, math.prod(shape), self.file.label)
        if isinstance(dtype, GgmlType):
            if not shape or shape[-1] % dtype.elements or not all(shape):
                raise _damaged(self.file, f"the rows of {name} are no whole blocks")
            shape[-1] = shape[-1] // dtype.elements * dtype.block_bytes
        return name, dtype, tuple(shape), self.number("Q")


def read(file: File, name: str) -> Shard:
    """A quantised tensor has the shape of its bytes."""
    with file.open() as stream:
        reader = _Reader(stream, file)
        _, version, count, entries = struct.unpack("<4sIQQ", reader.take(24))
        if version not in (2, _VERSION):
            raise UnsupportedError(f"{file.label} is big-endian GGUF, or of the version {version}")
        limits.require_within(limits.TENSORS, max(count, entries), file.label, "tensors or keys")
        header = dict(reader.entry() for _ in range(entries))
        listed = [reader.tensor() for _ in range(count)]
        start = stream.tell()
    alignment = _alignment(header)
    if type(alignment) is not int or alignment not in [2**power for power in range(21)]:
        raise _damaged(file, f"its alignment is {alignment!r}")
    start += -start % alignment
    tensors: dict[str, LazyTensor] = {}
    for key, dtype, shape, offset in listed:
        if key in tensors or start + offset + math.prod(shape) * dtype.size_bytes > file.size_bytes:
            raise _damaged(
                file, f"it has {key} twice" if key in tensors else f"it ends before {key}"
            )
        tensors[key] = FileTensor(dtype, shape, key, file.label, file, start + offset)
    return Shard(name, tensors, file, header=header)


def plan(contents: Contents) -> FilePlan:
    header, alignment = contents.header or {}, _alignment(contents.header or {})
    parts = [struct.pack("<4sIQQ", MAGIC, _VERSION, len(contents.tensors), len(header))]
    parts += [entry.data for entry in header.values()]
    offsets, end = {}, 0
    for name, spec in contents.tensors.items():
        dtype, shape = spec.dtype, list(spec.shape)
        if isinstance(dtype, GgmlType):
            number, shape[-1] = dtype.number, shape[-1] // dtype.block_bytes * dtype.elements
        else:
            number = next(number for number, plain in _PLAIN.items() if plain == dtype.name)
        parts.append(
            _text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], number, end)
        )
        offsets[name], end = end, end + spec.size_bytes + -spec.size_bytes % alignment
    head = b"".join(parts)
    start = len(head) + -len(head) % alignment
    return FilePlan(
        start + end, {n: start + at for n, at in offsets.items()}, lambda _: [(0, head)]
    )


def _alignment(header: dict[str, GgufEntry]) -> Any:
    return header["general.alignment"].value if "general.alignment" in header else _ALIGNMENT


def _text(text: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    return struct.pack("<Q", len(data)) + data


def _damaged(file: File, cause: str) -> InputError:
    return InputError(f"{file.label} is damaged: {cause}; download or save it again")
