"""Carries out a plan: lays out the files, runs the tasks, and commits the result."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import TypeVar

from lorafold.deferred import torch
from lorafold.execution.sinks import FileSink, MemorySink, Sink, Slot, checksums
from lorafold.execution.staging import Destination
from lorafold.execution.tasks import Task, copies, needs_torch
from lorafold.execution.threads import run_all
from lorafold.storage.arrangement import Arrangement
from lorafold.storage.hub import Progress
from lorafold.storage.tensors import Spec

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
TaskMaker = Callable[[str], Sequence[Task]]  # the tasks that write the tensor of that name


@dataclass(frozen=True)
class Runner:
    stage: str
    progress: Progress | None = None
    workers: int | None = None

    def run(self, tasks: Sequence[Task], sink: Sink) -> list[object]:
        return self.map(lambda task: task.run(sink), tasks, attrgetter("size_bytes"), needs_torch)

    def map(
        self,
        work: Callable[[_Item], _Result],
        items: Sequence[_Item],
        size_bytes: Callable[[_Item], int],
        needs_torch: Callable[[_Item], bool] = lambda _: True,
    ) -> list[_Result]:
        total, done = sum(map(size_bytes, items)), 0

        def finished(item: _Item | None, _: object) -> None:
            nonlocal done
            done += size_bytes(item) if item else 0
            if self.progress:
                self.progress(self.stage, done, total)

        finished(None, None)
        return run_all(work, items, self.workers, finished, needs_torch)


def write_files(
    destination: Destination, arrangement: Arrangement, tasks_for: TaskMaker, runner: Runner
) -> list[object]:
    """Returns what the tasks measured."""
    with destination.staged() as root:
        destination.check_space(arrangement.size_bytes)
        names = {*arrangement.plans, *arrangement.copies, *arrangement.texts}
        destination.check_nothing_lost(names)
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
        slots: dict[str, Slot] = {}
        for name, plan in arrangement.plans.items():
            with (root / name).open("wb") as stream:
                stream.truncate(plan.size_bytes)
            slots |= {n: Slot(root / name, at, plan.checksummed) for n, at in plan.offsets.items()}
        for name, file in arrangement.copies.items():
            (root / name).write_bytes(b"")
            with FileSink({name: Slot(root / name, 0, False)}).open(name, 0) as writer:
                writer.copy(file, range(file.size_bytes))

        storages, sink = arrangement.storages, FileSink(slots)
        groups = [copies(n, storages[n]) if n in storages else tasks_for(n) for n in slots]
        results = runner.run([task for group in groups for task in group], sink)

        # Headers come last, so that what a killed run leaves behind opens in no loader.
        crcs = checksums(sink.written)
        for name, plan in arrangement.plans.items():
            with (root / name).open("r+b") as stream:
                for offset_bytes, data in plan.frame(crcs):
                    stream.seek(offset_bytes)
                    stream.write(data)
        for name, text in arrangement.texts.items():
            (root / name).write_bytes(text)
    return results


def write_memory(
    specs: Mapping[str, Spec], tasks_for: TaskMaker, runner: Runner
) -> tuple[list[object], dict[str, torch.Tensor]]:
    sink = MemorySink(specs)
    return runner.run([task for name in specs for task in tasks_for(name)], sink), sink.tensors
