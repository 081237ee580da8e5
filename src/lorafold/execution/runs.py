"""Sets up what a long run was asked to have: a journal to resume from, and a cluster."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from lorafold.errors import UsageError
from lorafold.execution.cluster import connected
from lorafold.execution.journal import JobIdentity
from lorafold.execution.runner import Runner
from lorafold.execution.staging import Destination
from lorafold.storage.checkpoints import Checkpoint


@dataclass(frozen=True)
class Job:
    runner: Runner
    ray: str | None = None
    resume: bool = False

    @contextmanager
    def started(
        self,
        checkpoints: Iterable[Checkpoint],
        destination: Destination | None = None,
        plan: Iterable[object] = (),
        other_inputs: Iterable[Path] = (),
    ) -> Iterator[tuple[Runner, Destination | None]]:
        """`plan` is all that decides the output, beside the inputs. The destination is claimed."""
        paths = [*self._files(checkpoints), *other_inputs] if self.ray or self.resume else []
        identity = JobIdentity.of(plan, paths) if self.resume else None
        with (
            destination.claimed(identity) if destination else nullcontext() as claimed,
            connected(self.ray, paths, self.runner.workers) as cluster,
        ):
            journal = claimed.journal if claimed else None
            yield replace(self.runner, cluster=cluster, journal=journal), claimed

    def _files(self, checkpoints: Iterable[Checkpoint]) -> list[Path]:
        files = [shard.file for checkpoint in checkpoints for shard in checkpoint.shards]
        if not all(file and file.path for file in files):
            option = "--ray" if self.ray else "--resume"
            raise UsageError(f"{option} needs inputs that are files, and not state dicts")
        return [file.path.resolve() for file in files if file and file.path]
