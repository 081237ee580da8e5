"""Keeps computed tensors in a temporary file until they are needed, so that memory stays flat."""

from __future__ import annotations

import math
import os
import tempfile
import threading
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedRandom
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
        self._stream: BufferedRandom | None = None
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
            stream = self._stream = self._stream or self._opened()
            start = stream.seek(0, os.SEEK_END)
            stream.writelines(map(bytes_of, given.chunks(range(given.count))))
            stream.flush()
        return _SpilledTensor(given.dtype, given.shape, name, given.origin, self, start)

    def fill(self, flat: torch.Tensor, offset_bytes: int) -> None:
        """Reads the file from that offset on into a flat tensor."""
        assert self._stream
        with self._locked():
            self._stream.seek(offset_bytes)
            if self._stream.readinto(bytes_of(flat)) != flat.nbytes:
                raise OSError("it was cut short")

    def _opened(self) -> BufferedRandom:
        places = (self.output, *self.output.parents) if self.output else ()
        folder = next(filter(Path.is_dir, places), None)
        stream = tempfile.TemporaryFile(prefix=".", suffix=".lorafold", dir=folder)  # noqa: SIM115
        weakref.finalize(self, _close, stream)
        return stream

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


def _close(stream: BufferedRandom) -> None:
    with suppress(OSError):  # it tries again to write what a full disk has refused
        stream.close()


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
