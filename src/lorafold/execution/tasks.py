"""Defines tasks, which read and write byte ranges and so can run in any order, anywhere."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

from lorafold.execution.sinks import Sink
from lorafold.storage.gathering import gather
from lorafold.storage.tensors import FileTensor, LazyTensor, bytes_of, is_streamed

TASK_BYTES = 2**25

Measured = Sequence[float] | None


class Task(Protocol):
    """A piece of work that writes one range of each of its output tensors."""

    @property
    def size_bytes(self) -> int:
        """The number of bytes that it writes, for progress and batching."""

    @property
    def outputs(self) -> Sequence[str]:
        """The names of the tensors that it writes to."""

    @property
    def source(self) -> LazyTensor:
        """The tensor that it reads, or the first of them."""

    def run(self, sink: Sink) -> Measured:
        """Writes to the sink, and returns the numbers that it measured, if any."""


@dataclass(frozen=True)
class Copy:
    """A task that copies a range of a tensor's elements to the output tensor `name`, unchanged."""

    name: str
    source: LazyTensor
    elements: range

    @property
    def outputs(self) -> Sequence[str]:
        return (self.name,)

    @property
    def size_bytes(self) -> int:
        return len(self.elements) * self.source.dtype.size_bytes

    def run(self, sink: Sink) -> None:
        source, start = self.source, self.elements.start * self.source.dtype.size_bytes
        with sink.open(self.name, start) as writer:
            if isinstance(source, FileTensor) and not needs_torch(self):
                first = source.offset_bytes + start
                writer.copy(source.file, range(first, first + self.size_bytes))
            else:
                for chunk in source.chunks(self.elements):
                    writer.write(bytes_of(chunk))


@dataclass(frozen=True)
class WholeCopies:
    """A task that copies many small tensors at once, each from consecutive bytes of a file."""

    sources: Mapping[str, FileTensor]  # by the names of the output tensors

    @property
    def outputs(self) -> Sequence[str]:
        return list(self.sources)

    @property
    def source(self) -> LazyTensor:
        return next(iter(self.sources.values()))

    @property
    def size_bytes(self) -> int:
        return sum(source.size_bytes for source in self.sources.values())

    def read(self) -> dict[str, memoryview]:
        """Returns the bytes of each output tensor."""
        ends = [0, *accumulate(source.size_bytes for source in self.sources.values())]
        gather(self.sources.values(), data := memoryview(bytearray(ends[-1])))
        return {name: data[ends[n] : ends[n + 1]] for n, name in enumerate(self.sources)}

    def run(self, sink: Sink) -> None:
        sink.write_whole(self.read())


def needs_torch(task: Task) -> bool:
    """Tells whether a task needs torch, as all do but copies of consecutive bytes of a file."""
    if isinstance(task, WholeCopies):
        return False
    source = task.source if isinstance(task, Copy) else None
    return not isinstance(source, FileTensor) or source.strides is not None


def reading_order(tasks: Sequence[Task]) -> list[int] | None:
    """Returns the tasks' indexes as their sources lie in the files, if any source is streamed.

    In that order, neighbouring tensors find the block that they share still in memory.
    """
    if not any(is_streamed(task.source) for task in tasks):
        return None
    anchors = [task.source.anchor for task in tasks]
    places = [(own.origin, own.offset_bytes) if own else ("", 0) for own in anchors]
    return sorted(range(len(tasks)), key=places.__getitem__)


def spans(count: int, step: int) -> Iterator[range]:
    """Splits `range(count)` into consecutive ranges of at most `step`."""
    return (range(start, min(start + step, count)) for start in range(0, count, step))


def copies(name: str, source: LazyTensor) -> list[Task]:
    """Returns the tasks that copy a whole tensor to the output tensor `name`."""
    step = TASK_BYTES // source.dtype.size_bytes
    return [Copy(name, source, span) for span in spans(source.count, step)]
