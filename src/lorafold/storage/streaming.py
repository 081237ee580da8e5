"""Serves reads of Hub files from a few large blocks in memory, which all threads share.

A merge reads tiles, small tensors and scales, and a request for each would be slow. So a file is
fetched in aligned blocks, and a block is dropped when newer ones need its room.
"""

from __future__ import annotations

import io
import mmap
import os
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from threading import Lock
from typing import Any

from lorafold.storage.ranges import RemoteFile, Traffic

# Planning reads headers and single values, for which a small block will do. Each size divides the
# next.
BLOCK_BYTES = (2**16, 2**19, 2**23)
_BLOCKS_PER_THREAD = 2  # the one that it reads, and one that it shares with the next task
_SPARE_BLOCKS = 6  # for scales, which lie apart from their weights, and for second passes
_UNREAD_CREDIT = 4  # a block with unread bytes counts as newer by this many whole caches
_BUFFER_BYTES = 512


@dataclass(eq=False)
class _Block:
    """Consecutive bytes of a file, which have arrived or are on their way."""

    start: int
    size_bytes: int
    data: Future[memoryview] = field(default_factory=Future)
    reads: set[range] = field(default_factory=set)
    read_bytes: int = 0  # in all those reads
    used_at: int = 0  # by the stream's clock


class Stream:
    """The Hub files that one job reads by ranges, and the blocks of them that are in memory.

    `threads` is the number of threads that will read. `resumed_commits` has the commits that an
    interrupted run was reading, by `org/name` or `org/name@branch`.
    """

    def __init__(self, threads: int, resumed_commits: Mapping[str, str]) -> None:
        self.resumed_commits = resumed_commits
        self.commits: dict[str, str] = {}  # that this run reads, by the same keys
        self.traffic = Traffic()
        self.reads_everything = False  # set after planning, from when on every block is large
        self.limit_bytes = (_BLOCKS_PER_THREAD * threads + _SPARE_BLOCKS) * BLOCK_BYTES[-1]
        self._files: dict[tuple[str, str, str], RemoteFile] = {}
        self._blocks: dict[tuple[RemoteFile, int, int], _Block] = {}  # by nominal size and start
        self._held_bytes = 0
        self._clock = 0  # counts the bytes of all blocks so far
        self._lock = Lock()

    def open(self, repo: str, commit: str, name: str) -> io.BufferedReader:
        """Opens a new binary stream on a file, whose failures are raised as `LorafoldError`."""
        with self._lock:
            if (key := (repo, commit, name)) not in self._files:
                self._files[key] = RemoteFile(*key, self.traffic)
        return io.BufferedReader(_BlockReader(self, self._files[key]), _BUFFER_BYTES)

    def close(self) -> None:
        """Frees all blocks."""
        with self._lock:
            self._blocks, self._held_bytes = {}, 0

    def size_of(self, file: RemoteFile) -> int:
        """Returns a file's size, which comes with its first bytes."""
        if file.size_bytes is None:
            self._block_at(file, 0, 1).data.result()
        assert file.size_bytes is not None
        return file.size_bytes

    def read(self, file: RemoteFile, position: int, size_bytes: int) -> memoryview:
        """Returns up to that many bytes from a position on. They end where their block does."""
        if position >= self.size_of(file):
            return memoryview(b"")
        block = self._block_at(file, position, size_bytes)
        data = block.data.result()[position - block.start :][:size_bytes]
        with self._lock:
            block.used_at = self._clock
            if (span := range(position, position + len(data))) not in block.reads:
                block.reads.add(span)
                block.read_bytes += len(span)
        return data

    def _block_at(self, file: RemoteFile, position: int, wanted_bytes: int) -> _Block:
        """Returns a block that has this position, and fetches it unless another thread does."""
        with self._lock:
            if block := self._held(file, position):
                return block
            size_bytes = self._size_to_fetch(file, position, wanted_bytes)
            start = position - position % size_bytes
            head = self._held(file, start)  # a smaller block, such as that of the header
            block = _Block(start, min(size_bytes, (file.size_bytes or size_bytes) - start))
            self._make_room(block.size_bytes)
            self._held_bytes += block.size_bytes
            block.used_at = self._clock = self._clock + block.size_bytes
            self._blocks[key := (file, size_bytes, start)] = block
        try:
            block.data.set_result(_fetched(file, block, head))
        except BaseException as error:
            with self._lock:
                self._held_bytes -= self._blocks.pop(key).size_bytes
            block.data.set_exception(error)  # for the threads that wait for it
            raise
        return block

    def _held(self, file: RemoteFile, position: int, least_bytes: int = 0) -> _Block | None:
        """Returns the largest block that has this position, of that nominal size or more."""
        sizes = (size for size in reversed(BLOCK_BYTES) if size >= least_bytes)
        found = (self._blocks.get((file, size, position - position % size)) for size in sizes)
        return next(filter(None, found), None)

    def _size_to_fetch(self, file: RemoteFile, position: int, wanted_bytes: int) -> int:
        """Returns the smallest size that serves a read, but a larger one where reading goes on."""
        if file.size_bytes is None:
            return BLOCK_BYTES[0]
        for size in () if self.reads_everything else BLOCK_BYTES[:-1]:
            if wanted_bytes <= size and not self._held(file, position - size, size):
                return size
        return BLOCK_BYTES[-1]

    def _make_room(self, size_bytes: int) -> None:
        """Drops the blocks that were used longest ago, but first those that were read in full."""

        def worth(key: tuple[RemoteFile, int, int]) -> int:
            block = self._blocks[key]
            is_unread = block.read_bytes < block.size_bytes
            return block.used_at + is_unread * _UNREAD_CREDIT * self.limit_bytes

        while self._held_bytes + size_bytes > self.limit_bytes:
            if not (arrived := [key for key, block in self._blocks.items() if block.data.done()]):
                return
            self._held_bytes -= self._blocks.pop(min(arrived, key=worth)).size_bytes


def _fetched(file: RemoteFile, block: _Block, head: _Block | None) -> memoryview:
    """Returns the bytes of a block. Those of `head`, with which it begins, are known already."""
    buffer = memoryview(mmap.mmap(-1, block.size_bytes))  # which goes back to the system when freed
    known = head.data.result() if head else memoryview(b"")
    buffer[: len(known)] = known
    file.fill(buffer[len(known) :], block.start + len(known))
    assert file.size_bytes is not None
    return buffer[: file.size_bytes - block.start]


class _BlockReader(io.RawIOBase):
    """A position in a streamed file."""

    def __init__(self, stream: Stream, file: RemoteFile) -> None:
        self._stream, self._file, self._position = stream, file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence != os.SEEK_SET:
            offset += self._position if whence == os.SEEK_CUR else self._stream.size_of(self._file)
        if offset < 0:
            raise OSError("negative position")
        self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(self._file, self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
