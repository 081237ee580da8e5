"""Where tasks put their bytes: at planned offsets in files, or into tensors in memory."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from io import BufferedRandom, BufferedReader
from pathlib import Path
from typing import NamedTuple

from zlib_ng import zlib_ng

from lorafold.deferred import torch
from lorafold.errors import InputError
from lorafold.storage.files import File
from lorafold.storage.tensors import TensorSpec, bytes_of

_BLOCK_BYTES = 2**20
_RANGES_IN_FLIGHT = 16


class ByteWriter(ABC):
    """Takes consecutive bytes of one tensor."""

    @abstractmethod
    def write(self, data: memoryview) -> None: ...

    def copy(self, file: File, span: range) -> None:
        buffer = memoryview(bytearray(min(_BLOCK_BYTES, len(span))))
        with file.open() as stream:
            stream.seek(span.start)
            for start in span[::_BLOCK_BYTES]:
                block = buffer[: span.stop - start]
                if stream.readinto(block) != len(block):
                    raise InputError(f"{file.label} ends early; was it changed just now?")
                self.write(block)


class Sink(ABC):
    @abstractmethod
    def open(self, name: str, start_bytes: int) -> AbstractContextManager[ByteWriter]: ...


class FileOffset(NamedTuple):
    path: Path
    offset_bytes: int
    checksummed: bool


class WrittenRange(NamedTuple):
    name: str
    start_bytes: int
    size_bytes: int
    crc: int


class _WriteError(Exception):
    """Carries a failure to write past the handlers of the input that is open at the time."""


@dataclass
class _FileWriter(ByteWriter):
    stream: BufferedRandom
    checksummed: bool
    crc: int = 0

    def write(self, data: memoryview) -> None:
        if self.checksummed:
            self.crc = zlib_ng.crc32(data, self.crc)
        try:
            self.stream.write(data)
        except OSError as error:
            raise _WriteError(error) from None

    def copy(self, file: File, span: range) -> None:
        if hasattr(os, "copy_file_range") and file.path and not self.checksummed:
            with file.open() as source:
                span = span[self._copy_in_kernel(source, span) :]
        if span:
            super().copy(file, span)

    def _copy_in_kernel(self, source: BufferedReader, span: range) -> int:
        """The count of bytes copied. The plain copy of the rest meets any real failure again."""
        start, done = self.stream.tell(), 0
        handles = source.fileno(), self.stream.fileno()
        with suppress(OSError):
            while count := os.copy_file_range(
                *handles, len(span) - done, span[0] + done, start + done
            ):
                done += count
        self.stream.seek(start + done)
        return done


class FileSink(Sink):
    def __init__(self, offsets: Mapping[str, FileOffset]) -> None:
        self.offsets = offsets
        self.written: list[WrittenRange] = []
        self._unwritten: deque[tuple[Path, int, int]] = deque()

    def with_offsets(self, offsets: Mapping[str, FileOffset]) -> FileSink:
        """One that notes its own writes, but takes its turn in releasing pages."""
        own = FileSink(offsets)
        own._unwritten = self._unwritten
        return own

    @contextmanager
    def open(self, name: str, start_bytes: int) -> Iterator[ByteWriter]:
        place = self.offsets[name]
        start = place.offset_bytes + start_bytes
        with place.path.open("r+b") as stream:
            stream.seek(start)
            writer = _FileWriter(stream, place.checksummed)
            try:
                yield writer
            except _WriteError as failure:
                raise failure.args[0] from None
            stream.flush()
            size_bytes = stream.tell() - start
        if size_bytes >= _BLOCK_BYTES and hasattr(os, "posix_fadvise"):
            self._release(place.path, start, size_bytes)
        self.written.append(WrittenRange(name, start_bytes, size_bytes, writer.crc))

    def _release(self, path: Path, start: int, size_bytes: int) -> None:
        """Advising a range once starts its write-back, which then overlaps the work.

        Advising it again, once it is on the disk, frees its pages for the next writes. That is
        cheaper than taking new ones, and leaves the inputs in the page cache.
        """
        self._unwritten.append(newest := (path, start, size_bytes))
        older = [self._unwritten.popleft()] if len(self._unwritten) > _RANGES_IN_FLIGHT else []
        for path, start, size_bytes in (newest, *older):
            with path.open("rb", buffering=0) as stream:
                os.posix_fadvise(stream.fileno(), start, size_bytes, os.POSIX_FADV_DONTNEED)


def checksums(written: Iterable[WrittenRange]) -> dict[str, int]:
    crcs: dict[str, int] = {}
    for name, _, size_bytes, crc in sorted(written):
        crcs[name] = zlib_ng.crc32_combine(crcs[name], crc, size_bytes) if name in crcs else crc
    return crcs


@dataclass
class _MemoryWriter(ByteWriter):
    rest: memoryview

    def write(self, data: memoryview) -> None:
        self.rest[: len(data)] = data
        self.rest = self.rest[len(data) :]


class MemorySink(Sink):
    def __init__(self, specs: Mapping[str, TensorSpec]) -> None:
        self.tensors = {n: torch.empty(s.shape, dtype=s.dtype.native) for n, s in specs.items()}

    @contextmanager
    def open(self, name: str, start_bytes: int) -> Iterator[ByteWriter]:
        yield _MemoryWriter(bytes_of(self.tensors[name].view(-1))[start_bytes:])
