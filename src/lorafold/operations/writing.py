"""What the commands that write an adapter share: options, the last steps, and report fields."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lorafold.adapters import companions
from lorafold.adapters.adapter import Adapter
from lorafold.adapters.companions import BASE_WEIGHTS
from lorafold.adapters.files import PEFT_CONFIG
from lorafold.adapters.trigger_words import trigger_keys
from lorafold.call_log import took_effect
from lorafold.converting.conversion import ConvertedAdapter
from lorafold.converting.skipped import squared_norm
from lorafold.deferred import torch
from lorafold.execution.runner import Runner
from lorafold.execution.staging import Destination
from lorafold.linalg.precision import choose_device
from lorafold.operations.reports import Report, unreported
from lorafold.quantisation.rounding import parse_dtype
from lorafold.resizing import outcomes, storing
from lorafold.resizing.methods import ResizeMethod
from lorafold.resizing.modules import FullRankModule, resize_modules_of
from lorafold.resizing.outcomes import ResizedModule
from lorafold.resizing.plans import KeptRanks, OutputOptions
from lorafold.resizing.reducer import RankReducer, ResizedAdapter
from lorafold.resizing.sizing import RankTarget
from lorafold.resizing.stacks import by_expert
from lorafold.storage.containers import SAFETENSORS, container_for
from lorafold.storage.dtypes import DType
from lorafold.storage.hub import Progress
from lorafold.wording import some


@dataclass(frozen=True, kw_only=True)
class WrittenAdapter(Report):
    output: str | None
    dry_run: bool
    size_bytes: int  # of the weights file, with its header
    error: float  # relative, over all low-rank modules and all that `only` and `skip` left out
    modules: tuple[ResizedModule, ...]
    carried: tuple[str, ...]  # the output's tensors that belong to no low-rank module
    left_out: tuple[str, ...]  # files and archive entries that the output does not have
    # With no output: the state dict, and the PEFT config or the header that goes with it.
    tensors: Mapping[str, torch.Tensor] | None = unreported()
    config: Mapping[str, Any] | None = unreported()
    metadata: Mapping[str, str] | None = unreported()


@dataclass(frozen=True)
class AdapterWriter:
    rank_target: RankTarget
    destination: Destination | None
    dtype: DType | None
    device: str
    runner: Runner
    pad: bool
    seed: int
    dry_run: bool

    @staticmethod
    def of(
        rank_target: RankTarget,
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
    ) -> AdapterWriter:
        destination = None if output is None else Destination.of(output, force, is_adapter=True)
        settings = parse_dtype(dtype), choose_device(device), Runner(progress, workers)
        return AdapterWriter(rank_target, destination, *settings, pad, seed, dry_run)

    @property
    def reduces(self) -> bool:
        return self.rank_target != RankTarget()

    @property
    def is_one_file(self) -> bool:
        return bool(self.destination and self.destination.is_file)

    @property
    def path(self) -> Path | None:
        return self.destination.path if self.destination else None

    def check(self, inputs: Iterable[Path]) -> None:
        if self.destination:
            self.destination.check(inputs)

    def output_options(self, adapter: Adapter, highest: KeptRanks) -> OutputOptions:
        """Refuses an output that has no room for the scales."""
        output_options = OutputOptions(
            adapter, self.path or OutputOptions.path, self.dtype, self.pad or adapter.has_one_rank
        )
        if self.destination:
            storing.require_room_for_scales(output_options.plan(highest), self.destination)
        return output_options

    def write(self, rewritten: ConvertedAdapter) -> dict[str, Any]:
        """Makes its factors, and then does as `store`."""
        resizables = map(by_expert, resize_modules_of(rewritten.adapter, self.device))
        reducer = RankReducer(list(resizables), self.runner)
        ranks = {resizable: max(1, resizable.rank) for resizable in reducer.resizables}
        output_options, method = (
            self.output_options(rewritten.adapter, ranks),
            ResizeMethod(seed=self.seed),
        )
        if self.reduces and ranks:
            result = reducer.sized(output_options, self.rank_target, method)
        else:
            result = reducer.at(output_options, ranks, method)
        return self.store(result, result, rewritten)

    def mirrored(self, adapter: Adapter, warnings: Sequence[str] = ()) -> ConvertedAdapter:
        """Returns an adapter that keeps its dialect, with the files that go with it."""
        checkpoint = adapter.checkpoint
        files = companions.carried_files(checkpoint) | companions.base_weight_files(checkpoint)
        kept = [PEFT_CONFIG, *([] if self.is_one_file else files)]
        left_out = [name for name in checkpoint.left_out(self.path) if name not in kept]
        return ConvertedAdapter(
            adapter, warnings, left_out=left_out, files=files, sources=[adapter]
        )

    def store(
        self, result: ResizedAdapter, best: ResizedAdapter, origin: ConvertedAdapter
    ) -> dict[str, Any]:
        """Gives the fields of a `WrittenAdapter`. `best` is the plain SVD's at the same ranks."""
        error = _whole_error(result, origin.skipped_squared_norm)
        losses = list(self._losses(result, origin))
        tensors = metadata = None
        if not self.dry_run:
            local = replace(self.runner, stage="Writing", cluster=None, journal=None)
            tensors, metadata = storing.store(result, self.destination, local, origin.files)
        self._note_effective_options(result)
        owned = {tensor.name for s in result.reductions for tensor in s.module.tensors.values()}
        warnings = [*origin.warnings, *outcomes.warnings_of(result, best, self.rank_target)]
        warnings += losses
        return {
            "output": self.destination.label if self.destination else None,
            "dry_run": self.dry_run,
            "size_bytes": result.plan.size_bytes,
            "error": error,
            "modules": tuple(outcomes.resized_modules(result, best)),
            "carried": tuple(
                key
                for key in result.plan.output_options.adapter.checkpoint.tensors
                if key not in owned
            ),
            "left_out": tuple(origin.left_out),
            "warnings": tuple(dict.fromkeys(warnings)),
            "tensors": tensors,
            "config": result.plan.scale_settings.config if tensors else None,
            "metadata": metadata if tensors else None,
        }

    def _note_effective_options(self, result: ResizedAdapter) -> None:
        if any(resizable.is_convolution for resizable in result.reductions):
            took_effect("conv_rank")
        if any(isinstance(resizable, FullRankModule) for resizable in result.reductions):
            took_effect("seed")
        if any(resizable.precision.device == self.device for resizable in result.reductions):
            took_effect("device")

    def _losses(self, result: ResizedAdapter, origin: ConvertedAdapter) -> Iterator[str]:
        """Names the trained files and the trigger words that the output has no room for."""
        is_folder = not self.is_one_file if self.destination else self.dry_run
        kept = (origin.files or {}) if is_folder else {}
        checkpoints = [source.checkpoint for source in origin.sources]
        remedy = "only a PEFT folder as the output holds such files, and those of one adapter"
        yield from companions.lost_file_warnings(checkpoints, kept, remedy)
        if not is_folder and (names := [n for n in origin.files or () if n in BASE_WEIGHTS]):
            yield f"the result lacks the trained weights in {some(names)}; {remedy}"
        container = self.path and container_for(self.path)
        is_archive = container and container is not SAFETENSORS
        has_header = not is_archive and not result.plan.output_options.adapter.checkpoint.is_gguf
        for checkpoint in [] if has_header else checkpoints:
            if keys := trigger_keys(checkpoint.metadata):
                yield (
                    f"the result lacks the trigger words of {checkpoint.label} ({some(keys)}), "
                    "which only a safetensors file can hold"
                )


def _whole_error(result: ResizedAdapter, skipped: float) -> float:
    """Returns the share of the update that is lost, given the squared norm of what was skipped."""
    if not skipped:
        return outcomes.relative_error(result)
    reduced = {resizable.module for resizable in result.reductions}
    exact = (
        module for module in result.plan.output_options.adapter.modules if module not in reduced
    )
    kept = result.squared_norm + sum((m.scale.value or 0) ** 2 * squared_norm(m) for m in exact)
    return math.sqrt((result.squared_error + skipped) / (kept + skipped))
