"""Writes changes as an adapter, through the steps of a resize."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.dialects.diffusion import header
from lorafold.deferred import torch
from lorafold.execution.cluster import Cluster
from lorafold.execution.journal import Journal
from lorafold.execution.runner import Runner
from lorafold.execution.staging import Destination
from lorafold.linalg.arithmetic import choose_device
from lorafold.operations.reports import Report
from lorafold.operations.resize import report, storing
from lorafold.operations.resize.blanks import as_plain
from lorafold.operations.resize.drafts import Form
from lorafold.operations.resize.methods import Method
from lorafold.operations.resize.reducing import Reducer
from lorafold.operations.resize.report import ResizedModule
from lorafold.operations.resize.sizing import Sizing
from lorafold.operations.resize.subjects import subjects_of
from lorafold.storage.dtypes import DType
from lorafold.storage.files import File
from lorafold.storage.hub import Progress
from lorafold.weights.rounding import parse_dtype


@dataclass(frozen=True, kw_only=True)
class WrittenAdapter(Report):
    to: str
    output: str | None
    dry_run: bool
    size_bytes: int  # of the weights file
    error: float  # relative, over all low-rank modules
    modules: tuple[ResizedModule, ...]
    carried: tuple[str, ...]  # the output's tensors that belong to no low-rank module
    tensors: Mapping[str, torch.Tensor] | None = field(default=None, repr=False, compare=False)
    config: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)
    metadata: Mapping[str, str] | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Writer:
    sizing: Sizing
    pad: bool
    destination: Destination | None
    dtype: DType | None
    device: str
    workers: int | None
    seed: int
    dry_run: bool
    progress: Progress | None
    cluster: Cluster | None = None

    @staticmethod
    def of(
        sizing: Sizing,
        pad: bool,
        output: str | os.PathLike[str] | None,
        force: bool,
        dtype: str | torch.dtype | None,
        device: str | torch.device,
        workers: int | None,
        seed: int,
        dry_run: bool,
        progress: Progress | None,
    ) -> Writer:
        destination = None if output is None else Destination.of(output, force)
        settings = parse_dtype(dtype), choose_device(device), workers, seed, dry_run, progress
        return Writer(sizing, pad, destination, *settings)

    @property
    def reduces(self) -> bool:
        return self.sizing != Sizing()

    @property
    def is_one_file(self) -> bool:
        return bool(self.destination and self.destination.is_file)

    @property
    def journal(self) -> Journal | None:
        return self.destination.journal if self.destination else None

    def check(self, inputs: Iterable[Path]) -> None:
        if self.destination:
            self.destination.check(inputs)

    def notes(self, metadata: Mapping[str, str]) -> dict[str, str]:
        """Those of the input's that still hold."""
        notes = as_plain(metadata) if self.reduces else metadata
        return {key: value for key, value in notes.items() if key != header.KEY}

    def write(
        self, adapter: Adapter, to: str, warnings: Iterable[str], files: Mapping[str, File] | None
    ) -> dict[str, Any]:
        """Gives the fields of a `WrittenAdapter`."""
        destination, method = self.destination, Method(seed=self.seed)
        subjects = subjects_of(adapter, self.device)
        reducer = Reducer(subjects, self.progress, self.workers, self.cluster, self.journal)
        ranks = {subject: max(1, subject.rank) for subject in reducer.subjects}
        form = Form(
            adapter,
            destination.path if destination else Form.path,
            self.dtype,
            self.pad or adapter.has_one_rank,
        )
        if destination:
            storing.require_room_for_scales(form.draft(ranks), destination)
        if self.reduces and ranks:
            result = reducer.sized(form, self.sizing, method)
        else:
            result = reducer.at(form, ranks, method)
        tensors = metadata = None
        if not self.dry_run:
            tensors, metadata = storing.store(
                result, destination, Runner("Writing", self.progress), files
            )
        owned = {tensor.name for s in reducer.subjects for tensor in s.module.tensors.values()}
        own = report.warnings_of(result, result, self.sizing)
        return {
            "to": to,
            "output": destination.label if destination else None,
            "dry_run": self.dry_run,
            "size_bytes": result.draft.size_bytes,
            "error": report.relative_error(result),
            "modules": tuple(report.resized_modules(result, result)),
            "carried": tuple(key for key in adapter.checkpoint.tensors if key not in owned),
            "warnings": tuple(dict.fromkeys([*warnings, *own])),
            "tensors": tensors,
            "config": result.draft.revision.config if tensors else None,
            "metadata": metadata if tensors else None,
        }
