"""What the commands that write an adapter share: options, the last steps, and report fields."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.files import PEFT_CONFIG
from lorafold.deferred import torch
from lorafold.execution.runner import Runner
from lorafold.execution.staging import Destination
from lorafold.linalg.arithmetic import choose_device
from lorafold.operations.reports import Report, unreported
from lorafold.reducing import outcomes, storing
from lorafold.reducing.drafts import Form, Kept
from lorafold.reducing.methods import Method
from lorafold.reducing.outcomes import ResizedModule
from lorafold.reducing.reducer import Reducer, Result
from lorafold.reducing.sizing import Sizing
from lorafold.reducing.subjects import subjects_of
from lorafold.rewriting.adapters import Rewritten
from lorafold.storage.dtypes import DType
from lorafold.storage.files import File
from lorafold.storage.hub import Progress
from lorafold.weights.rounding import parse_dtype


@dataclass(frozen=True, kw_only=True)
class WrittenAdapter(Report):
    output: str | None
    dry_run: bool
    size_bytes: int  # of the weights file, with its header
    error: float  # relative, over all low-rank modules
    modules: tuple[ResizedModule, ...]
    carried: tuple[str, ...]  # the output's tensors that belong to no low-rank module
    left_out: tuple[str, ...]  # files and archive entries that the output does not have
    # With no output: the state dict, and the PEFT config or the header that goes with it.
    tensors: Mapping[str, torch.Tensor] | None = unreported()
    config: Mapping[str, Any] | None = unreported()
    metadata: Mapping[str, str] | None = unreported()


@dataclass(frozen=True)
class Writer:
    sizing: Sizing
    destination: Destination | None
    dtype: DType | None
    device: str
    runner: Runner
    pad: bool
    seed: int
    dry_run: bool

    @staticmethod
    def of(
        sizing: Sizing,
        output: str | os.PathLike[str] | None,
        dtype: str | torch.dtype | None,
        device: str | torch.device,
        progress: Progress | None,
        *,
        force: bool,
        workers: int | None = None,
        pad: bool = False,
        seed: int = 0,
        dry_run: bool = False,
    ) -> Writer:
        destination = None if output is None else Destination.of(output, force)
        settings = parse_dtype(dtype), choose_device(device), Runner(progress, workers)
        return Writer(sizing, destination, *settings, pad, seed, dry_run)

    @property
    def reduces(self) -> bool:
        return self.sizing != Sizing()

    @property
    def is_one_file(self) -> bool:
        return bool(self.destination and self.destination.is_file)

    @property
    def path(self) -> Path | None:
        return self.destination.path if self.destination else None

    def check(self, inputs: Iterable[Path]) -> None:
        if self.destination:
            self.destination.check(inputs)

    def form(self, adapter: Adapter, highest: Kept) -> Form:
        """Refuses an output that has no room for the scales."""
        form = Form(adapter, self.path or Form.path, self.dtype, self.pad or adapter.has_one_rank)
        if self.destination:
            storing.require_room_for_scales(form.draft(highest), self.destination)
        return form

    def write(self, rewritten: Rewritten) -> dict[str, Any]:
        """Makes its factors, and then does as `store`."""
        reducer = Reducer(subjects_of(rewritten.adapter, self.device), self.runner)
        ranks = {subject: max(1, subject.rank) for subject in reducer.subjects}
        form, method = self.form(rewritten.adapter, ranks), Method(seed=self.seed)
        if self.reduces and ranks:
            result = reducer.sized(form, self.sizing, method)
        else:
            result = reducer.at(form, ranks, method)
        return self.store(result, result, rewritten.warnings, rewritten.left_out, rewritten.files)

    def left_out(self, adapter: Adapter) -> list[str]:
        """Where the output mirrors that adapter. Its config is written anew."""
        return [name for name in adapter.checkpoint.left_out(self.path) if name != PEFT_CONFIG]

    def store(
        self,
        result: Result,
        best: Result,
        warnings: Iterable[str],
        left_out: Iterable[str],
        files: Mapping[str, File] | None = None,
    ) -> dict[str, Any]:
        """Gives the fields of a `WrittenAdapter`. `best` is the plain SVD's at the same ranks."""
        tensors = metadata = None
        if not self.dry_run:
            local = replace(self.runner, stage="Writing", cluster=None, journal=None)
            tensors, metadata = storing.store(result, self.destination, local, files)
        owned = {tensor.name for s in result.reductions for tensor in s.module.tensors.values()}
        warnings = [*warnings, *outcomes.warnings_of(result, best, self.sizing)]
        return {
            "output": self.destination.label if self.destination else None,
            "dry_run": self.dry_run,
            "size_bytes": result.draft.size_bytes,
            "error": outcomes.relative_error(result),
            "modules": tuple(outcomes.resized_modules(result, best)),
            "carried": tuple(
                key for key in result.draft.form.adapter.checkpoint.tensors if key not in owned
            ),
            "left_out": tuple(left_out),
            "warnings": tuple(dict.fromkeys(warnings)),
            "tensors": tensors,
            "config": result.draft.revision.config if tensors else None,
            "metadata": metadata if tensors else None,
        }
