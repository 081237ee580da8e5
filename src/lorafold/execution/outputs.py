"""Carries out a plan: lays out the files, runs the tasks, and commits the result."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.execution.sinks import FileSink, MemorySink, Sink, Slot, checksums
from lorafold.execution.staging import Destination
from lorafold.execution.tasks import Task, copies, needs_torch
from lorafold.execution.threads import run_all
from lorafold.storage.arrangement import Arrangement
from lorafold.storage.hub import Progress
from lorafold.storage.tensors import Spec

TaskMaker = Callable[[str], Sequence[Task]]  # the tasks that write the tensor of that name


@dataclass(frozen=True)
class Runner:
    stage: str
    progress: Progress | None = None
    workers: int | None = None

    def run(self, tasks: Sequence[Task], sink: Sink) -> list[object]:
        total, done = sum(task.size_bytes for task in tasks), 0

        def finished(task: Task | None, _: object) -> None:
            nonlocal done
            done += task.size_bytes if task else 0
            if self.progress:
                self.progress(self.stage, done, total)

        finished(None, None)
        return run_all(lambda task: task.run(sink), tasks, self.workers, finished, needs_torch)


def write_files(
    destination: Destination, arrangement: Arrangement, tasks_for: TaskMaker, runner: Runner
) -> list[object]:
    """Returns what the tasks measured."""
    with destination.staged() as root:
        destination.check_space(arrangement.size_bytes)
        for name in (*arrangement.plans, *arrangement.copies, *arrangement.texts):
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
