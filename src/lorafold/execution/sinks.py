"""Takes the bytes that tasks write, to planned offsets in files or into tensors in memory."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections import defaultdict, deque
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
_JOINED_BYTES = 2**18
_RANGES_IN_FLIGHT = 16


class ByteWriter(ABC):
    """A stream that takes consecutive bytes of one output tensor."""

    @abstractmethod
    def write(self, data: memoryview) -> None:
        """Writes the next bytes."""

    def copy(self, file: File, span: range) -> None:
        """Copies a range of a file's bytes, as the next ones."""
        buffer = memoryview(bytearray(min(_BLOCK_BYTES, len(span))))
        with file.open() as stream:
            stream.seek(span.start)
            for start in span[::_BLOCK_BYTES]:
                block = buffer[: span.stop - start]
                if stream.readinto(block) != len(block):
                    raise InputError(
                        f"{file.label} ends early; if it was changed just now, run the command "
                        "again"
                    )
                self.write(block)


class Sink(ABC):
    """The place that tasks write their output tensors to, by name."""

    @abstractmethod
    def open(self, name: str, start_bytes: int) -> AbstractContextManager[ByteWriter]:
        """Returns a writer that starts so many bytes into the tensor of that name."""

    def write_runs(self, name: str, starts_bytes: range, runs: memoryview) -> None:
        """Cuts some bytes into equal runs, and writes each at its own start in a tensor."""
        for start_bytes, run in _cut(runs, starts_bytes):
            with self.open(name, start_bytes) as writer:
                writer.write(run)

    def write_whole(self, tensors: Mapping[str, memoryview]) -> None:
        """Writes all the bytes of each of some tensors."""
        for name, data in tensors.items():
            with self.open(name, 0) as writer:
                writer.write(data)


def _cut(runs: memoryview, starts: range) -> Iterator[tuple[int, memoryview]]:
    size = len(runs) // len(starts)
    return ((start, runs[n * size : (n + 1) * size]) for n, start in enumerate(starts))


class FileOffset(NamedTuple):
    """The place where a tensor starts in an output file, and whether the file needs its CRC."""

    path: Path
    offset_bytes: int
    checksummed: bool


class WrittenRange(NamedTuple):
    """A range of a tensor's bytes that a task wrote, with its CRC-32 if the file needs one."""

    name: str
    start_bytes: int
    size_bytes: int
    crc: int


class _WriteError(Exception):
    """A wrapper for a failure to write, so that the open input's handlers do not take it for
    theirs.
    """


@dataclass
class _FileWriter(ByteWriter):
    """A writer into an output file, which lets the kernel copy where no checksum is needed."""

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
        """Copies as much as the kernel will, and returns the count of bytes.

        A failure is ignored here, since the plain copy of the rest meets any real one again.
        """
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
    """A sink that writes each tensor at its planned offset in a file that exists already."""

    def __init__(self, offsets: Mapping[str, FileOffset]) -> None:
        self.offsets = offsets
        self.written: list[WrittenRange] = []
        self._unwritten: deque[tuple[Path, int, int]] = deque()

    def with_offsets(self, offsets: Mapping[str, FileOffset]) -> FileSink:
        """Returns a sink for one task, with its own list of writes.

        It shares this sink's queue of ranges whose cached pages are yet to be released.
        """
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
        self._release(place.path, start, size_bytes)
        self.written.append(WrittenRange(name, start_bytes, size_bytes, writer.crc))

    def write_runs(self, name: str, starts_bytes: range, runs: memoryview) -> None:
        """Opens the file only once, unless each run needs a checksum of its own."""
        place = self.offsets[name]
        if place.checksummed or len(starts_bytes) == 1:
            super().write_runs(name, starts_bytes, runs)
            return
        with place.path.open("r+b") as stream:
            for start_bytes, run in _cut(runs, starts_bytes):
                stream.seek(place.offset_bytes + start_bytes)
                stream.write(run)

    def write_whole(self, tensors: Mapping[str, memoryview]) -> None:
        """Opens each file only once, and joins the writes of tensors that are neighbours in it."""
        by_file: dict[Path, list[tuple[int, memoryview]]] = defaultdict(list)
        for name, data in tensors.items():
            path, offset_bytes, checksummed = self.offsets[name]
            by_file[path].append((offset_bytes, data))
            if checksummed:
                self.written.append(WrittenRange(name, 0, len(data), zlib_ng.crc32(data)))
        for path, pieces in by_file.items():
            pieces.sort(key=lambda piece: piece[0])
            runs: list[list[int]] = []  # the start and the end of each run of neighbours
            with path.open("r+b", buffering=_JOINED_BYTES) as stream:
                for start, data in pieces:
                    if not runs or runs[-1][1] != start:
                        runs.append([start, stream.seek(start)])
                    runs[-1][1] += stream.write(data)
            for start, end in runs:
                self._release(path, start, end - start)

    def _release(self, path: Path, start: int, size_bytes: int) -> None:
        """Advises the kernel that the newest range, and an older one, are no longer needed.

        Advising a range once starts its write-back, which then overlaps the work. Advising it
        again, once it is on the disk, frees its pages for the next writes. That is cheaper than
        taking new ones, and leaves the inputs in the page cache.
        """
        if size_bytes < _BLOCK_BYTES or not hasattr(os, "posix_fadvise"):
            return
        self._unwritten.append(newest := (path, start, size_bytes))
        older = [self._unwritten.popleft()] if len(self._unwritten) > _RANGES_IN_FLIGHT else []
        for path, start, size_bytes in (newest, *older):
            with path.open("rb", buffering=0) as stream:
                os.posix_fadvise(stream.fileno(), start, size_bytes, os.POSIX_FADV_DONTNEED)


def checksums(written: Iterable[WrittenRange]) -> dict[str, int]:
    """Returns each tensor's CRC-32, combined from those of the ranges that were written."""
    crcs: dict[str, int] = {}
    for name, _, size_bytes, crc in sorted(written):
        crcs[name] = zlib_ng.crc32_combine(crcs[name], crc, size_bytes) if name in crcs else crc
    return crcs


@dataclass
class _MemoryWriter(ByteWriter):
    """A writer into the bytes of a tensor in memory."""

    rest: memoryview

    def write(self, data: memoryview) -> None:
        self.rest[: len(data)] = data
        self.rest = self.rest[len(data) :]


class MemorySink(Sink):
    """A sink that allocates the output tensors in memory, and keeps them in `tensors`."""

    def __init__(self, specs: Mapping[str, TensorSpec]) -> None:
        self.tensors = {n: torch.empty(s.shape, dtype=s.dtype.native) for n, s in specs.items()}

    @contextmanager
    def open(self, name: str, start_bytes: int) -> Iterator[ByteWriter]:
        yield _MemoryWriter(bytes_of(self.tensors[name].view(-1))[start_bytes:])
