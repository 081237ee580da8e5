"""Carries out a plan: lays out the files, runs the tasks, and commits the result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lorafold.call_log import call_log
from lorafold.deferred import torch
from lorafold.errors import OutputError
from lorafold.execution.journal import LAID_OUT, Journal, JournalRecord, flush
from lorafold.execution.runner import JournalFormat, Runner
from lorafold.execution.sinks import FileOffset, FileSink, MemorySink, WrittenRange, checksums
from lorafold.execution.staging import Destination
from lorafold.execution.tasks import Measured, Task, copies, needs_torch, reading_order
from lorafold.storage.arrangement import OutputLayout
from lorafold.storage.checkpoints import is_model_file
from lorafold.storage.dtypes import DTYPES
from lorafold.storage.files import File
from lorafold.storage.tensors import FileTensor, LazyTensor, TensorSpec

TaskMaker = Callable[[str], Sequence[Task]]  # the tasks that write the tensor of that name


class _PlacedTask(NamedTuple):
    """A task with the offsets of the few tensors that it writes, which is all that a node needs."""

    task: Task
    offsets: dict[str, FileOffset]


class _TaskResult(NamedTuple):
    """The numbers that a task measured, and the byte ranges and files that it wrote."""

    measured: Measured
    written: list[WrittenRange]
    paths: set[Path]


@dataclass(frozen=True)
class _FileWork:
    """The function that runs a placed task, as an object that can be sent to a Ray node."""

    sink: FileSink

    def __call__(self, placed: _PlacedTask) -> _TaskResult:
        own = self.sink.with_offsets(placed.offsets)
        return _TaskResult(
            placed.task.run(own), own.written, {place.path for place in placed.offsets.values()}
        )

    def flush_results(self, results: Iterable[_TaskResult]) -> None:
        """Flushes the files that a batch wrote, so that another node may open them next."""
        for path in {path for done in results for path in done.paths}:
            flush(path)


def write_files(
    destination: Destination, layout: OutputLayout, tasks_for: TaskMaker, runner: Runner
) -> list[Measured]:
    """Writes an output whole or not at all, and returns what each of its tasks measured.

    `tasks_for` gives the tasks that write the tensor of a name. With a journal in the runner, the
    tasks that an interrupted run finished are not run again.
    """
    sizes = {name: plan.size_bytes for name, plan in layout.plans.items()}
    copied = {name: _ready_to_copy(name, file) for name, file in layout.copies.items()}
    sizes |= {name: file.size_bytes for name, file in copied.items()}
    with destination.claimed() as claimed, claimed.staged() as root:
        journal = runner.journal
        resumes = bool(journal and journal.get(LAID_OUT))
        allocated_bytes = _allocated_bytes(root, sizes) if resumes else 0
        destination.check_space(layout.size_bytes - allocated_bytes)
        claimed.check_files_fit({*sizes, *layout.texts})
        if runner.cluster:
            runner.cluster.require_writable(root.parent)
        if not resumes:
            _lay_out(root, sizes, layout.texts, journal)
        for stray in {p for p in root.rglob("*") if p.is_file()} - {root / name for name in sizes}:
            stray.unlink()

        placed = _placed_tasks(root, layout, copied, tasks_for)
        results = runner.map(
            _FileWork(FileSink({})),
            placed,
            lambda item: item.task.size_bytes,
            lambda item: needs_torch(item.task),
            journal_format=JournalFormat(
                [str(index) for index in range(len(placed))], _dump, _load
            ),
            lanes=_lanes(placed) if runner.cluster else None,
            order=reading_order([item.task for item in placed]),
        )
        _write_headers_and_texts(root, layout, results)
    return [done.measured for done in results]


def _placed_tasks(
    root: Path, layout: OutputLayout, copied: Mapping[str, File], tasks_for: TaskMaker
) -> list[_PlacedTask]:
    """Returns the tasks of every tensor and every copied file, each with where it writes."""
    offsets: dict[str, FileOffset] = {}
    for name, plan in layout.plans.items():
        path = root / name
        offsets |= {n: FileOffset(path, at, plan.checksummed) for n, at in plan.offsets.items()}
    as_they_are: dict[str, LazyTensor] = dict(layout.storages)
    for name, file in copied.items():
        key = f"the file {name}"
        shape = (file.size_bytes,)
        as_they_are[key] = FileTensor(
            dtype=DTYPES["uint8"],
            shape=shape,
            name=name,
            origin=file.label,
            file=file,
            offset_bytes=0,
        )
        offsets[key] = FileOffset(root / name, 0, checksummed=False)
    groups = [copies(n, as_they_are[n]) if n in as_they_are else tasks_for(n) for n in offsets]
    return [_PlacedTask(t, {n: offsets[n] for n in t.outputs}) for group in groups for t in group]


def _write_headers_and_texts(
    root: Path, layout: OutputLayout, results: Iterable[_TaskResult]
) -> None:
    """Completes the files. This comes last, so that a killed run's files open in no loader."""
    crcs = checksums(written for done in results for written in done.written)
    for name, plan in layout.plans.items():
        with (root / name).open("r+b") as stream:
            for offset_bytes, data in plan.frame(crcs):
                stream.seek(offset_bytes)
                stream.write(data)
    for name, text in layout.texts.items():
        (root / name).write_bytes(text)


def write_memory(
    specs: Mapping[str, TensorSpec], tasks_for: TaskMaker, runner: Runner
) -> tuple[list[Measured], dict[str, torch.Tensor]]:
    """Runs the tasks into new tensors, and returns what each task measured and those tensors."""
    sink = MemorySink(specs)
    tasks = [task for name in specs for task in tasks_for(name)]
    measured = runner.map(
        lambda task: task.run(sink),
        tasks,
        lambda t: t.size_bytes,
        needs_torch,
        order=reading_order(tasks),
    )
    return measured, sink.tensors


def _ready_to_copy(name: str, file: File) -> File:
    """Returns a side file as the output should have it, and refuses a stub that loaders need."""
    if is_model_file(name):
        file.require_loadable()
        return file.as_utf8()
    if file.is_lfs_pointer:
        call_log().warnings.append(
            f"{file.label} is a Git LFS pointer, and is copied as one; `git lfs pull` gets the file"
        )
    return file


def _lay_out(
    root: Path, sizes: Mapping[str, int], texts: Iterable[str], journal: Journal | None
) -> None:
    """Creates the output's folders, and its files at their full sizes but without content."""
    for name in (*sizes, *texts):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
    for name, size_bytes in sizes.items():
        with (root / name).open("wb") as stream:
            stream.truncate(size_bytes)
    if journal:
        journal.add(LAID_OUT, JournalRecord(None, paths=[root / name for name in sizes]))


def _allocated_bytes(root: Path, sizes: Mapping[str, int]) -> int:
    """Returns the room that an interrupted run's files take already. Refuses changed ones."""
    paths = {root / name: size_bytes for name, size_bytes in sizes.items()}
    if not all(path.is_file() and path.stat().st_size == size for path, size in paths.items()):
        raise OutputError(
            f"cannot resume, since files in {root} were changed; delete {root.parent} to start "
            "again"
        )
    return sum(512 * getattr(path.stat(), "st_blocks", size // 512) for path, size in paths.items())


def _lanes(placed: Sequence[_PlacedTask]) -> list[Path]:
    """Returns a path for each task, such that tasks which write to the same file share one.

    A task that writes to several files, as for codes and their scales, joins those files' lanes.
    """
    leaders: dict[Path, Path] = {}

    def leader(path: Path) -> Path:
        return path if leaders.setdefault(path, path) == path else leader(leaders[path])

    for item in placed:
        first, *others = (leader(place.path) for place in item.offsets.values())
        leaders |= dict.fromkeys(others, first)
    return [leader(next(iter(item.offsets.values())).path) for item in placed]


def _dump(done: _TaskResult) -> JournalRecord:
    return JournalRecord([done.measured, done.written], paths=done.paths)


def _load(record: JournalRecord) -> _TaskResult:
    measured, written = record.value
    return _TaskResult(measured, [WrittenRange(*entry) for entry in written], set())
