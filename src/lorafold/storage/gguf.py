"""Reads and lays out GGUF files, the format of llama.cpp.

The `gguf` package supplies the types and their codecs. The header is read and written here, since
the package's reader takes seconds over a tokenizer, and its writer cannot write by offset.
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
# The ending by which llama-gguf-split numbers the parts of a model. Its group is their count.
SPLIT = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)

_VERSION, _ALIGNMENT, _MAX_AXES = 3, 32, 5
# The numbers of the kinds of value in a header, and the `struct` letter of each numeric kind.
UINT32, INT32, _FLOAT32, _STRING, _ARRAY = 4, 5, 6, 8, 9
_STRUCT_LETTERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
# The tensor types that are not quantised, by their numbers.
_PLAIN_TYPES = {0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64"}
_PLAIN_TYPES |= {28: "float64", 30: "bfloat16"}


def recognises(head: bytes) -> bool:
    """Returns whether a file with these first bytes is GGUF."""
    return head.startswith(MAGIC)


@cache
def dtype_of(number: int) -> DType | None:
    """Returns the tensor type that has this number in a GGUF header, or None if it is unknown."""
    if number in _PLAIN_TYPES:
        return DTYPES[_PLAIN_TYPES[number]]
    kind = next((kind for kind in gguf.GGML_QUANT_SIZES if kind == number), None)
    if kind is None:
        return None
    elements, size_bytes = gguf.GGML_QUANT_SIZES[kind]
    return GgmlType(
        kind.name, "U8", size_bytes=1, number=number, elements=elements, block_bytes=size_bytes
    )


def entry(key: str, value: str | float, kind: int | None = None) -> GgufEntry:
    """Returns a new header entry that holds a string or a number.

    A number is stored as float32, unless `kind` names another type, such as `UINT32`.
    """
    if isinstance(value, str):
        return GgufEntry(
            value, _packed_string(key) + struct.pack("<I", _STRING) + _packed_string(value)
        )
    kind = _FLOAT32 if kind is None else kind
    return GgufEntry(
        value, _packed_string(key) + struct.pack(f"<I{_STRUCT_LETTERS[kind]}", kind, value)
    )


def strings(entry: GgufEntry) -> list[str]:
    """Returns the items of an array of strings, such as a vocabulary, which `read` skips.

    The result is empty for an entry of any other kind.
    """
    file = MemoryFile("a GGUF header", entry.data)
    reader = _HeaderReader(file.open(), file)
    _, kind = reader.text(), reader.number("I")
    is_strings = kind == _ARRAY and reader.number("I") == _STRING
    return [reader.text() for _ in range(reader.number("Q"))] if is_strings else []


@dataclass
class _HeaderReader:
    """A cursor in a GGUF header, which refuses to pass the file's end or the size limit."""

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
        """Reads one number of the type that this `struct` letter stands for."""
        return struct.unpack(f"<{letter}", self.take(struct.calcsize(f"<{letter}")))[0]

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors="surrogateescape")

    def value(self, kind: int) -> object:
        """Reads a value of that kind.

        Arrays of strings and long arrays are skipped, and give None.
        """
        if kind == _STRING:
            return self.text()
        if kind in _STRUCT_LETTERS:
            return self.number(_STRUCT_LETTERS[kind])
        inner, count = (self.number("I"), self.number("Q")) if kind == _ARRAY else (None, 0)
        if inner == _STRING:
            for _ in range(count):
                self.take(int.from_bytes(self.take(8), "little"))
            return None
        if inner not in _STRUCT_LETTERS:
            raise _damaged(self.file, f"its header has a value of the unknown kind {inner or kind}")
        data = self.take(count * struct.calcsize(f"<{_STRUCT_LETTERS[inner]}"))
        return struct.unpack(f"<{count}{_STRUCT_LETTERS[inner]}", data) if count <= 1024 else None

    def entry(self) -> tuple[str, GgufEntry]:
        """Reads a key with its value, and keeps the bytes of both."""
        start, key = self.stream.tell(), self.text()
        value, size_bytes = self.value(self.number("I")), self.stream.tell() - start
        self.stream.seek(start)
        return key, GgufEntry(value, self.stream.read(size_bytes))

    def tensor(self) -> tuple[str, DType, tuple[int, ...], int]:
        """Reads a tensor's name, type, shape in torch's order, and offset into the data."""
        name, axes = self.text(), self.number("I")
        if axes > _MAX_AXES:
            raise _damaged(self.file, f"{name} has {axes} axes")
        shape, number = [self.number("Q") for _ in range(axes)][::-1], self.number("I")
        if not (dtype := dtype_of(number)):
            raise UnsupportedError(
                f"{self.file.label}: {name} has the unknown GGUF type {number}; upgrade the gguf "
                "package and lorafold, or use a copy of the model in another type"
            )
        limits.require_tensor(name, shape, math.prod(shape), self.file.label)
        if isinstance(dtype, GgmlType):
            if not shape or shape[-1] % dtype.elements or not all(shape):
                raise _damaged(self.file, f"the rows of {name} are not a whole number of blocks")
            shape[-1] = shape[-1] // dtype.elements * dtype.block_bytes
        return name, dtype, tuple(shape), self.number("Q")


def read(file: File, name: str) -> Shard:
    """Reads and checks the header of a GGUF file, and none of its tensors' values.

    The last axis of a quantised tensor's shape counts bytes rather than weights.
    """
    with file.open() as stream:
        reader = _HeaderReader(stream, file)
        _, version, count, entries = struct.unpack("<4sIQQ", reader.take(24))
        if version not in (2, _VERSION):
            raise UnsupportedError(
                f"{file.label} is big-endian GGUF, or of the version {version}, which lorafold "
                "cannot read; convert the model again with a current llama.cpp"
            )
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
        tensors[key] = FileTensor(
            dtype, shape, key, file.label, file=file, offset_bytes=start + offset
        )
    return Shard(name, tensors, file=file, header=header)


def plan(contents: Contents) -> FilePlan:
    """Returns the layout of a GGUF file with these contents, whose header entries are copied."""
    header, alignment = contents.header or {}, _alignment(contents.header or {})
    parts = [struct.pack("<4sIQQ", MAGIC, _VERSION, len(contents.tensors), len(header))]
    parts += [entry.data for entry in header.values()]
    offsets, end = {}, 0
    for name, spec in contents.tensors.items():
        dtype, shape = spec.dtype, list(spec.shape)
        if isinstance(dtype, GgmlType):
            number, shape[-1] = dtype.number, shape[-1] // dtype.block_bytes * dtype.elements
        else:
            number = next(number for number, plain in _PLAIN_TYPES.items() if plain == dtype.name)
        parts.append(
            _packed_string(name)
            + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], number, end)
        )
        offsets[name], end = end, end + spec.size_bytes + -spec.size_bytes % alignment
    head = b"".join(parts)
    start = len(head) + -len(head) % alignment
    return FilePlan(
        start + end, {n: start + at for n, at in offsets.items()}, lambda _: [(0, head)]
    )


def _alignment(header: dict[str, GgufEntry]) -> Any:
    return header["general.alignment"].value if "general.alignment" in header else _ALIGNMENT


def _packed_string(text: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    return struct.pack("<Q", len(data)) + data


def _damaged(file: File, cause: str) -> InputError:
    return InputError(f"{file.label} is damaged: {cause}; download or save it again")
