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
from lorafold.execution.runner import JournalCodec, Runner
from lorafold.execution.sinks import FileOffset, FileSink, MemorySink, Written, checksums
from lorafold.execution.staging import Destination
from lorafold.execution.tasks import Measured, Task, copies, needs_torch
from lorafold.storage.arrangement import OutputLayout
from lorafold.storage.checkpoints import is_model_file
from lorafold.storage.dtypes import DTYPES
from lorafold.storage.files import File
from lorafold.storage.tensors import FileTensor, LazyTensor, TensorSpec

TaskMaker = Callable[[str], Sequence[Task]]  # the tasks that write the tensor of that name


class _Placed(NamedTuple):
    """A task with the few slots that it writes to, which is all that another node needs."""

    task: Task
    slots: dict[str, FileOffset]


class _Done(NamedTuple):
    measured: Measured
    written: list[Written]
    paths: set[Path]


@dataclass(frozen=True)
class _Work:
    sink: FileSink

    def __call__(self, placed: _Placed) -> _Done:
        own = self.sink.with_slots(placed.slots)
        return _Done(
            placed.task.run(own), own.written, {slot.path for slot in placed.slots.values()}
        )

    def settle(self, results: Iterable[_Done]) -> None:
        """Before another node may open them."""
        for path in {path for done in results for path in done.paths}:
            flush(path)


def write_files(
    destination: Destination, arrangement: OutputLayout, tasks_for: TaskMaker, runner: Runner
) -> list[Measured]:
    """Returns what the tasks measured."""
    sizes = {name: plan.size_bytes for name, plan in arrangement.plans.items()}
    copied = {name: _ready_to_copy(name, file) for name, file in arrangement.copies.items()}
    sizes |= {name: file.size_bytes for name, file in copied.items()}
    with destination.claimed() as claimed, claimed.staged() as root:
        journal = runner.journal
        resumes = bool(journal and journal.get(LAID_OUT))
        destination.check_space(arrangement.size_bytes - (_taken(root, sizes) if resumes else 0))
        claimed.check_files_fit({*sizes, *arrangement.texts})
        if runner.cluster:
            runner.cluster.require_writable(root.parent)
        if not resumes:
            _lay_out(root, sizes, arrangement.texts, journal)
        for stray in {p for p in root.rglob("*") if p.is_file()} - {root / name for name in sizes}:
            stray.unlink()

        slots: dict[str, FileOffset] = {}
        for name, plan in arrangement.plans.items():
            slots |= {
                n: FileOffset(root / name, at, plan.checksummed) for n, at in plan.offsets.items()
            }
        wholes: dict[str, LazyTensor] = dict(arrangement.storages)
        for name, file in copied.items():
            key = f"the file {name}"
            wholes[key] = FileTensor(DTYPES["uint8"], (sizes[name],), name, file.label, file, 0)
            slots[key] = FileOffset(root / name, 0, False)
        groups = [copies(n, wholes[n]) if n in wholes else tasks_for(n) for n in slots]
        placed = [_Placed(t, {n: slots[n] for n in t.outputs}) for group in groups for t in group]
        results = runner.map(
            _Work(FileSink({})),
            placed,
            lambda item: item.task.size_bytes,
            lambda item: needs_torch(item.task),
            memo=JournalCodec([str(index) for index in range(len(placed))], _dump, _load),
            lanes=_lanes(placed) if runner.cluster else None,
        )

        # Headers come last, so that what a killed run leaves behind opens in no loader.
        crcs = checksums(written for done in results for written in done.written)
        for name, plan in arrangement.plans.items():
            with (root / name).open("r+b") as stream:
                for offset_bytes, data in plan.frame(crcs):
                    stream.seek(offset_bytes)
                    stream.write(data)
        for name, text in arrangement.texts.items():
            (root / name).write_bytes(text)
    return [done.measured for done in results]


def write_memory(
    specs: Mapping[str, TensorSpec], tasks_for: TaskMaker, runner: Runner
) -> tuple[list[Measured], dict[str, torch.Tensor]]:
    sink = MemorySink(specs)
    tasks = [task for name in specs for task in tasks_for(name)]
    measured = runner.map(lambda task: task.run(sink), tasks, lambda t: t.size_bytes, needs_torch)
    return measured, sink.tensors


def _ready_to_copy(name: str, file: File) -> File:
    """Returns a side file as the output should have it, and refuses a stub that loaders need."""
    if is_model_file(name):
        file.require_content()
        return file.as_utf8()
    if file.is_lfs_pointer:
        call_log().warnings.append(
            f"{file.label} is a Git LFS pointer, and is copied as one; `git lfs pull` gets the file"
        )
    return file


def _lay_out(
    root: Path, sizes: Mapping[str, int], texts: Iterable[str], journal: Journal | None
) -> None:
    for name in (*sizes, *texts):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
    for name, size_bytes in sizes.items():
        with (root / name).open("wb") as stream:
            stream.truncate(size_bytes)
    if journal:
        journal.add(LAID_OUT, JournalRecord(None, paths=[root / name for name in sizes]))


def _taken(root: Path, sizes: Mapping[str, int]) -> int:
    """The room that an interrupted run's files have on the disk already."""
    paths = {root / name: size_bytes for name, size_bytes in sizes.items()}
    if not all(path.is_file() and path.stat().st_size == size for path, size in paths.items()):
        raise OutputError(
            f"cannot resume, since files in {root} were changed; delete {root.parent}"
        )
    return sum(512 * getattr(path.stat(), "st_blocks", size // 512) for path, size in paths.items())


def _lanes(placed: Sequence[_Placed]) -> list[Path]:
    """One for each file, or for files that some task writes together, as codes and scales."""
    leaders: dict[Path, Path] = {}

    def leader(path: Path) -> Path:
        return path if leaders.setdefault(path, path) == path else leader(leaders[path])

    for item in placed:
        first, *others = (leader(slot.path) for slot in item.slots.values())
        leaders |= dict.fromkeys(others, first)
    return [leader(next(iter(item.slots.values())).path) for item in placed]


def _dump(done: _Done) -> JournalRecord:
    return JournalRecord([done.measured, done.written], paths=done.paths)


def _load(record: JournalRecord) -> _Done:
    measured, written = record.value
    return _Done(measured, [Written(*entry) for entry in written], set())
