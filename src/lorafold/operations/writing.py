"""Computes and stores the adapter that resize, extract, combine or convert has planned."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lorafold.adapters import companions
from lorafold.adapters.adapter import Adapter
from lorafold.adapters.companions import BASE_WEIGHTS
from lorafold.adapters.files import PEFT_CONFIG
from lorafold.adapters.noise_levels import lost_level_warnings
from lorafold.adapters.trigger_words import trigger_keys
from lorafold.call_log import took_effect
from lorafold.converting.conversion import ConvertedAdapter
from lorafold.converting.skipped import squared_norm
from lorafold.deferred import torch
from lorafold.errors import UsageError
from lorafold.execution.options import OutputRequest, RunOptions
from lorafold.operations.reports import Report, unreported
from lorafold.publishing.adapter_cards import adapter_card
from lorafold.publishing.stamps import CARD, current_provenance, stamped
from lorafold.resizing import outcomes, storing
from lorafold.resizing.long_sums import as_summed
from lorafold.resizing.methods import ResizeMethod
from lorafold.resizing.modules import FullRankModule, ResizeModule, resize_modules_of
from lorafold.resizing.outcomes import ResizedModule
from lorafold.resizing.plans import KeptRanks, OutputOptions
from lorafold.resizing.reducer import RankReducer, ResizedAdapter
from lorafold.resizing.size_limits import require_within_size
from lorafold.resizing.sizing import RankTarget
from lorafold.resizing.stacks import by_expert
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.containers import ARCHIVE, SAFETENSORS, container_for
from lorafold.storage.files import File, MemoryFile
from lorafold.storage.spill import Spill
from lorafold.wording import some


@dataclass(frozen=True, kw_only=True)
class WrittenAdapter(Report):
    """The fields that the report of every command that writes an adapter has."""

    output: str | None
    dry_run: bool
    size_bytes: int  # of the weights file, with its header
    error: float  # relative, over all low-rank modules and all that `only` and `skip` left out
    modules: tuple[ResizedModule, ...]
    carried: tuple[str, ...]  # the output's tensors that belong to no low-rank module
    carried_bytes: int = 0  # their size, which no lower rank reduces
    left_out: tuple[str, ...]  # files and archive entries that the output does not have
    # With no output: the state dict, and the PEFT config or the header that goes with it.
    tensors: Mapping[str, torch.Tensor] | None = unreported()
    config: Mapping[str, Any] | None = unreported()
    metadata: Mapping[str, str] | None = unreported()


@dataclass(frozen=True, kw_only=True)
class AdapterWriter:
    """The last steps of a command that writes an adapter, with the options that steer them."""

    rank_target: RankTarget
    request: OutputRequest
    run: RunOptions
    pad: bool = False  # whether all modules get one rank
    seed: int = 0
    tables: str | None = None  # the value of `--tables`, on the commands that have it

    @property
    def reduces(self) -> bool:
        """Whether any size option was given, so that the factors are made anew by an SVD."""
        return self.rank_target != RankTarget()

    @cached_property
    def spill(self) -> Spill:
        """The store in which computed tensors wait until the output is written."""
        request = self.request
        return Spill(None if request.dry_run else request.path, is_in_memory=request.is_in_memory)

    def reducer(self, modules: Iterable[ResizeModule], *, is_read: bool) -> RankReducer:
        """Returns the engine for those modules.

        A dry run keeps no factors, unless the result `is_read`, as it is to evaluate it.
        """
        spill = self.spill if is_read or not self.request.dry_run else None
        return RankReducer(list(modules), self.run.runner, spill)

    @contextmanager
    def started(
        self, checkpoints: Iterable[Checkpoint], plan: Iterable[object]
    ) -> Iterator[AdapterWriter]:
        """Yields a writer that holds the output's lock, and any journal and cluster.

        `plan` is what decides the output's bytes, beside the checkpoints and the writer's options.
        """
        request, run = self.request, self.run
        if run.resume and request.is_in_memory:
            raise UsageError("--resume needs an output on the disk; name one")
        plan = [self.rank_target, self.pad, request.dtype, self.seed, run.device, *plan]
        destination = None if request.dry_run else request.destination
        with run.started(checkpoints, destination, plan) as (runner, claimed):
            request = replace(request, destination=claimed or request.destination)
            yield replace(self, request=request, run=replace(run, runner=runner))

    def output_options(self, adapter: Adapter, highest: KeptRanks) -> OutputOptions:
        """Returns how the adapter will be stored.

        It refuses an output that cannot hold its scales, and a `--max-size` that no ranks can meet.
        `highest` has the highest rank that each module may get. The header gets the recipe here,
        so that it counts toward `--max-size`.
        """
        options = OutputOptions(
            adapter=replace(adapter, checkpoint=stamped(adapter.checkpoint, current_provenance())),
            path=self.request.path or OutputOptions.path,
            dtype=self.request.dtype,
            pad=self.pad or adapter.has_one_rank,
        )
        if self.request.destination:
            storing.require_room_for_scales(options.plan(highest), self.request.destination)
        if limit_bytes := self.rank_target.max_size_bytes:
            require_within_size(options.plan(dict.fromkeys(highest, 1)), limit_bytes, self.tables)
        return options

    def mirrored(self, adapter: Adapter, warnings: Sequence[str] = ()) -> ConvertedAdapter:
        """Returns an adapter that keeps its dialect and keys, with the files that go with it."""
        checkpoint = adapter.checkpoint
        files = companions.carried_files(checkpoint) | companions.base_weight_files(checkpoint)
        kept = [PEFT_CONFIG, *([] if self.request.is_file else files)]
        left_out = [name for name in checkpoint.left_out(self.request.path) if name not in kept]
        return ConvertedAdapter(
            adapter=adapter, warnings=warnings, left_out=left_out, files=files, sources=[adapter]
        )

    def compute(self, converted: ConvertedAdapter, *, is_read: bool) -> ResizedAdapter:
        """Computes an adapter's factors, at the ranks that the size options ask."""
        modules = map(by_expert, resize_modules_of(converted.adapter, self.run.device))
        is_sum = len(converted.sources) > 1
        reducer = self.reducer(map(as_summed, modules) if is_sum else modules, is_read=is_read)
        ranks = {resizable: max(1, resizable.rank) for resizable in reducer.resizables}
        options = self.output_options(converted.adapter, ranks)
        method = ResizeMethod(seed=self.seed)
        if self.reduces and ranks:
            return reducer.sized(options, self.rank_target, method)
        return reducer.at(options, ranks, method)

    def store(
        self, result: ResizedAdapter, origin: ConvertedAdapter, *, plain_svd: ResizedAdapter
    ) -> WrittenAdapter:
        """Stores computed factors, unless it is a dry run, and returns what the reports share.

        `origin` is the adapter that they were computed for, with its files and warnings.
        `plain_svd` is what an SVD without calibration gives at the same ranks, for comparison.
        """
        request = self.request
        error = _whole_error(result, origin.skipped_squared_norm)
        lost = list(self._lost_file_warnings(result, origin))
        if request.label:
            written = result.plan.output_options.adapter
            lost += lost_level_warnings(origin.sources, written, request.label)
        tensors = metadata = None
        if not request.dry_run:
            local = replace(self.run.runner, stage="Writing", cluster=None, journal=None)
            files = {**(origin.files or {}), **(_card(result, origin) if request.is_folder else {})}
            tensors, metadata = storing.store(result, request.destination, local, files)
        self._note_effective_options(result)
        stored = result.plan.output_options.adapter.checkpoint.tensors
        factors = {t.name for each in result.reductions for t in each.module.tensors.values()}
        carried = tuple(key for key in stored if key not in factors)
        specs = result.plan.specs
        inexact = outcomes.warnings_of(result, plain_svd, self.rank_target)
        return WrittenAdapter(
            output=request.label,
            dry_run=request.dry_run,
            size_bytes=result.plan.size_bytes,
            error=error,
            modules=tuple(outcomes.resized_modules(result, plain_svd)),
            carried=carried,
            carried_bytes=sum(specs[key].size_bytes for key in specs.keys() & carried),
            left_out=tuple(origin.left_out),
            warnings=(*origin.warnings, *inexact, *lost),
            tensors=tensors,
            config=result.plan.scale_settings.config if tensors else None,
            metadata=metadata if tensors else None,
        )

    def _note_effective_options(self, result: ResizedAdapter) -> None:
        if any(resizable.is_convolution for resizable in result.reductions):
            took_effect("conv_rank")
        if any(isinstance(resizable, FullRankModule) for resizable in result.reductions):
            took_effect("seed")
            if replace(self.rank_target, conv_rank=None) == RankTarget():
                took_effect("conv_rank")  # it is what allowed them to become low-rank pairs
        if any(resizable.precision.device == self.run.device for resizable in result.reductions):
            took_effect("device")

    def _lost_file_warnings(
        self, result: ResizedAdapter, origin: ConvertedAdapter
    ) -> Iterator[str]:
        """Names the trained files and the trigger words that the output has no room for."""
        is_folder = self.request.is_folder
        kept = (origin.files or {}) if is_folder else {}
        checkpoints = [source.checkpoint for source in origin.sources]
        remedy = "to keep such files, the output must be a PEFT folder made from a single adapter"
        yield from companions.lost_file_warnings(checkpoints, kept, remedy)
        if not is_folder and (names := [n for n in origin.files or () if n in BASE_WEIGHTS]):
            yield f"the result lacks the trained weights in {some(names)}; {remedy}"
        container = self.request.path and container_for(self.request.path)
        is_archive = container and container is not SAFETENSORS
        has_header = not is_archive and not result.plan.output_options.adapter.checkpoint.is_gguf
        for checkpoint in [] if has_header else checkpoints:
            if keys := trigger_keys(checkpoint.metadata):
                yield (
                    f"the result lacks the trigger words of {checkpoint.label} ({some(keys)}), "
                    "which only a safetensors file can hold; to keep them, write a .safetensors "
                    "file"
                )


def _card(result: ResizedAdapter, origin: ConvertedAdapter) -> dict[str, File]:
    """Returns the card of an adapter's folder by its name, if the folder gets one.

    The card of one adapter does not describe a combination of several.
    """
    written, provenance = result.plan.output_options.adapter, current_provenance()
    source = origin.sources[0] if len(origin.sources) == 1 else None
    own = source.checkpoint.side_files()[0].get(CARD) if source else None
    text = provenance and adapter_card(
        own,
        provenance,
        new_dialect=written.dialect if source and source.dialect != written.dialect else None,
        has_header=ARCHIVE not in map(container_for, result.plan.arrangement().plans),
    )
    card = MemoryFile(CARD, text) if text else own
    return {CARD: card} if card else {}


def _whole_error(result: ResizedAdapter, skipped: float) -> float:
    """Returns the share of the update that is lost, given the squared norm of what was skipped."""
    if not skipped:
        return outcomes.relative_error(result)
    reduced = {resizable.module for resizable in result.reductions}
    exact = (m for m in result.plan.output_options.adapter.modules if m not in reduced)
    kept = result.squared_norm + sum((m.scale.value or 0) ** 2 * squared_norm(m) for m in exact)
    return math.sqrt((result.squared_error + skipped) / (kept + skipped))
