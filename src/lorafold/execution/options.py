"""The options that say where a command's result goes, and where and how its work runs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from lorafold.deferred import torch
from lorafold.errors import UsageError
from lorafold.execution.cluster import connected
from lorafold.execution.journal import JobIdentity
from lorafold.execution.runner import Runner
from lorafold.execution.staging import Destination
from lorafold.linalg.precision import choose_device
from lorafold.quantisation.rounding import parse_dtype
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.dtypes import DType
from lorafold.storage.hub import Progress
from lorafold.wording import parse_size


@dataclass(frozen=True, kw_only=True)
class OutputRequest:
    """The output that the user asked for: `--output` with the options that shape it."""

    destination: Destination | None  # None when the result stays in memory
    dtype: DType | None  # None keeps each tensor's own
    dry_run: bool
    max_shard_bytes: int | None

    @staticmethod
    def parse(
        output: str | os.PathLike[str] | None,
        *,
        dtype: str | torch.dtype | None,
        force: bool,
        dry_run: bool = False,
        max_shard_size: int | str | None = None,
        is_adapter: bool = False,
    ) -> OutputRequest:
        """Reads the arguments of those names. `is_adapter` is false if the result is a model."""
        new_dtype = parse_dtype(dtype)
        destination = None if output is None else Destination.of(output, force, is_adapter)
        shard_bytes = None if max_shard_size is None else parse_size(max_shard_size)
        if shard_bytes and destination and destination.is_file:
            raise UsageError(
                f"--max-shard-size needs a folder as the output, not {destination.label}"
            )
        return OutputRequest(
            destination=destination, dtype=new_dtype, dry_run=dry_run, max_shard_bytes=shard_bytes
        )

    @property
    def label(self) -> str | None:
        """The output as the user spelled it, if there is one."""
        return self.destination.label if self.destination else None

    @property
    def path(self) -> Path | None:
        """The absolute path of the output, if there is one."""
        return self.destination.path if self.destination else None

    @property
    def is_file(self) -> bool:
        """Whether the output is a single file."""
        return bool(self.destination and self.destination.is_file)

    @property
    def is_folder(self) -> bool:
        """Whether the output is a folder, as a dry run that names no output supposes."""
        return not self.destination.is_file if self.destination else self.dry_run

    @property
    def is_in_memory(self) -> bool:
        """Whether the result is computed and handed back as tensors."""
        return not self.destination and not self.dry_run

    def check(self, inputs: Iterable[Path] = ()) -> None:
        """Refuses an output that would cost one of the inputs, or that may not be replaced."""
        if self.destination:
            self.destination.check(inputs)


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The device, threads and cluster that a command computes on, and whether it can resume."""

    device: str
    runner: Runner
    ray: str | None
    resume: bool
    streamed_commits: Mapping[str, str] = field(default_factory=dict)  # by `org/name@branch`

    @staticmethod
    def parse(
        *,
        device: str | torch.device,
        progress: Progress | None,
        workers: int | None = None,
        ray: str | None = None,
        resume: bool = False,
    ) -> RunOptions:
        """Reads the arguments of those names, and refuses a device that is absent."""
        runner = Runner(progress=progress, workers=workers)
        return RunOptions(device=choose_device(device), runner=runner, ray=ray, resume=resume)

    @contextmanager
    def started(
        self,
        checkpoints: Iterable[Checkpoint],
        destination: Destination | None = None,
        plan: Iterable[object] = (),
        other_inputs: Iterable[Path] = (),
    ) -> Iterator[tuple[Runner, Destination | None]]:
        """Claims the destination, opens its journal and connects to Ray, as far as was asked.

        It yields a runner that uses the journal and the cluster, and the claimed destination.
        `checkpoints` and `other_inputs` are what the run reads, and `plan` is all else that decides
        the output's bytes: a run resumes only one that had the same.
        """
        paths = [*self._files(checkpoints), *other_inputs] if self.ray or self.resume else []
        identity = JobIdentity.of(plan, paths, self.streamed_commits) if self.resume else None
        with (
            destination.claimed(identity) if destination else nullcontext() as claimed,
            connected(self.ray, paths, self.runner.workers) as cluster,
        ):
            journal = claimed.journal if claimed else None
            yield replace(self.runner, cluster=cluster, journal=journal), claimed

    def _files(self, checkpoints: Iterable[Checkpoint]) -> list[Path]:
        files = [shard.file for checkpoint in checkpoints for shard in checkpoint.shards]
        if not all(file and (file.path or file.is_streamed) for file in files):
            option = "--ray" if self.ray else "--resume"
            raise UsageError(f"{option} needs inputs that are files, and not state dicts")
        return [file.path.resolve() for file in files if file and file.path]
