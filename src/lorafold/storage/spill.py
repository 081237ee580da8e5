"""Keeps computed tensors in a temporary file until they are needed, so that memory stays flat."""

from __future__ import annotations

import math
import os
import tempfile
import threading
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from lorafold.deferred import torch
from lorafold.errors import OutputError
from lorafold.storage.sources import in_memory
from lorafold.storage.tensors import CHUNK_ELEMENTS, LazyTensor, bytes_of

_HELD_BYTES = 2**23  # so that a small job needs no file


class Spill:
    """A store of tensors, which holds the first few megabytes in memory and the rest in a file.

    The file lies on the disk of `output`, since the system's temporary folder may be small or in
    memory. It has no name, so not even a killed run leaves it behind, and it goes with the last of
    its tensors. With `is_in_memory` there is no file.
    """

    def __init__(self, output: Path | None = None, *, is_in_memory: bool = False) -> None:
        self.output, self._is_in_memory = output, is_in_memory
        self._room_bytes = math.inf if is_in_memory else _HELD_BYTES
        self._file: FileIO | None = None
        self._lock = threading.Lock()

    def another(self) -> Spill:
        """Returns an empty store like this one, for tensors that may be dropped sooner."""
        return Spill(self.output, is_in_memory=self._is_in_memory)

    def put(self, name: str, values: torch.Tensor) -> LazyTensor:
        """Stores a copy of a tensor, and returns it. Raises `OutputError` if the disk fails."""
        given = in_memory(name, values)
        with self._locked():
            if given.size_bytes <= self._room_bytes:
                self._room_bytes -= given.size_bytes
                # The original may be a view, or lie among large temporaries and pin their memory.
                return in_memory(name, values.to("cpu", copy=True).contiguous())
            self._file = self._file or self._opened()
            # Each use has its own buffer, so that what a full disk refused cannot fail later reads.
            with open(self._file.fileno(), "wb", closefd=False) as stream:
                start = stream.seek(0, os.SEEK_END)
                stream.writelines(map(bytes_of, given.chunks(range(given.count))))
        return _SpilledTensor(given.dtype, given.shape, name, given.origin, self, start)

    def fill(self, flat: torch.Tensor, offset_bytes: int) -> None:
        """Reads the file from that offset on into a flat tensor."""
        assert self._file
        with self._locked(), open(self._file.fileno(), "rb", closefd=False) as stream:
            stream.seek(offset_bytes)
            if stream.readinto(bytes_of(flat)) != flat.nbytes:
                raise OSError("it was cut short")

    def _opened(self) -> FileIO:
        places = (self.output, *self.output.parents) if self.output else ()
        folder = next(filter(Path.is_dir, places), None)
        file = tempfile.TemporaryFile(buffering=0, prefix=".", suffix=".lorafold", dir=folder)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except OSError as error:
            place = f"beside {self.output}" if self.output else "in the temporary folder"
            remedy = "choose another output" if self.output else "set TMPDIR to another"
            raise OutputError(
                f"cannot keep a temporary file {place}: {error.strerror or error}; make room, or "
                f"{remedy}"
            ) from error


@dataclass(frozen=True, eq=False)
class _SpilledTensor(LazyTensor):
    """A tensor whose values lie in the file of a `Spill`, from `offset_bytes` on."""

    spill: Spill
    offset_bytes: int

    @property
    def identity(self) -> Hashable:
        return self.spill, self.offset_bytes

    def chunks(self, elements: range, step: int = CHUNK_ELEMENTS) -> Iterator[torch.Tensor]:
        buffer = torch.empty(min(step, len(elements)), dtype=self.dtype.native)
        for start in elements[::step]:
            chunk = buffer[: elements.stop - start]
            self.spill.fill(chunk, self.offset_bytes + start * self.dtype.size_bytes)
            yield chunk
