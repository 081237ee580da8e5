"""Defines `lorafold.merge`, which folds adapters into a base, and its report."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.files import ConfigSource
from lorafold.deferred import torch
from lorafold.errors import UsageError
from lorafold.execution.options import OutputRequest, RunOptions
from lorafold.matching.schedules import Schedule
from lorafold.matching.selection import Patterns, Selection
from lorafold.merging.encoding import Retyped
from lorafold.merging.merged_model import (
    MergedModel,
    plan_merged_model,
)
from lorafold.merging.planning import MergeOptions, MergePlan
from lorafold.merging.rounding_loss import (
    RoundingLoss,
)
from lorafold.merging.writing import WrittenModel, write_merged_model
from lorafold.models.model import Model
from lorafold.operations.calls import operation
from lorafold.operations.inputs import Adapters, open_inputs, parse_hints
from lorafold.operations.reports import Report, UsedAdapter, unreported
from lorafold.quantisation.rounding import Rounding
from lorafold.quantisation.schemes import quantisation
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.sources import Source


@dataclass(frozen=True, kw_only=True)
class MergedModule:
    """An adapter's module as the report of a merge lists it.

    Its update is applied `strength` × `scale` times, where `scale` is usually alpha / rank.
    """

    name: str
    adapter: int  # an index into the report's adapters
    kind: str
    targets: tuple[str, ...]
    block: str | None
    depth: float
    rank: int | None
    alpha: float | None
    scale: float
    scale_source: str
    strength: float


@dataclass(frozen=True, kw_only=True)
class MergeReport(Report):
    """The report of `merge`: what was applied where, what was written, and what rounding lost."""

    base: str
    adapters: tuple[UsedAdapter, ...]
    output: str | None
    dry_run: bool
    size_bytes: int
    depth_by: str
    strength_curve: tuple[tuple[float, float], ...]  # (depth, value) points
    alpha_curve: tuple[tuple[float, float], ...] | None
    modules: tuple[MergedModule, ...]
    replaced: tuple[str, ...]
    added: tuple[str, ...]
    unmatched: tuple[str, ...]
    skipped: tuple[str, ...]
    left_out: tuple[str, ...]  # files and archive entries that the output does not have
    adapter_files: tuple[str, ...]  # tokenizer, settings and heads that an adapter brought
    config_changes: Mapping[str, object]
    quantisation: str | None  # of the base
    retyped: tuple[Retyped, ...]  # changed tensors whose type could not be written
    rounding: RoundingLoss | None  # None in a dry run, or when no weight was meant to move
    tensors: Mapping[str, torch.Tensor] | None = unreported()


@operation
def merge(
    base: Source,
    adapters: Adapters = (),
    output: str | os.PathLike[str] | None = None,
    *,
    strength: float | str = 1.0,
    alpha: float | str | None = None,
    depth_by: str = "block",
    block_weights: str | Iterable[float] | None = None,
    only: Patterns = None,
    skip: Patterns = None,
    allow_unmatched: bool = False,
    config: ConfigSource | None = None,
    fused_parts: str | Iterable[int] | None = None,
    initial: Source | None = None,
    fan_in_fan_out: bool | None = None,
    qkv_order: str | None = None,
    dtype: str | torch.dtype | None = None,
    quantize: str | None = None,
    rounding: str = "nearest",
    seed: int = 0,
    max_shard_size: int | str | None = None,
    device: str | torch.device = "auto",
    workers: int | None = None,
    resume: bool = False,
    ray: str | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> MergeReport:
    """Folds adapters into a base, and writes a model that stands in for the base.

    `base` and each adapter may be a file, a folder, a Hub reference or a state dict. `adapters` is
    one of these or a list, in which an entry may be `(adapter, strength)`. With no adapters, `base`
    is itself an adapter whose config names its base. With no `output`, the report carries the
    tensors. `progress` is called with a stage, the bytes done and the bytes in all. The other
    options are those of the command line.

    Raises `LorafoldError`, and then leaves no output.
    """
    schedule = Schedule.parse(strength, alpha, depth_by, block_weights)
    request = OutputRequest.parse(
        output, dtype=dtype, force=force, dry_run=dry_run, max_shard_size=max_shard_size
    )
    options = MergeOptions(
        schedule=schedule,
        selection=Selection(only, skip),
        allow_unmatched=allow_unmatched,
        fan_in_fan_out=fan_in_fan_out,
        dtype=request.dtype,
        keeps_formats=quantize == "same",
    )
    how_to_round = Rounding(rounding, seed)
    run = RunOptions.parse(
        device=device, workers=workers, progress=progress, ray=ray, resume=resume
    )
    if (resume or ray) and request.is_in_memory:
        raise UsageError("--resume and --ray need an output on the disk")
    hints = parse_hints(config, fused_parts, initial, qkv_order)
    access = HubAccess(download=not dry_run, progress=progress)

    model, weighted = open_inputs(base, adapters, hints, access, request)
    merged = plan_merged_model(model, weighted, options)
    written = write_merged_model(merged, how_to_round, request, run, hints)
    return _report(
        merged,
        written,
        base=model,
        weighted=weighted,
        schedule=schedule,
        depth_by=depth_by,
        request=request,
    )


def _report(
    merged: MergedModel,
    written: WrittenModel,
    *,
    base: Model,
    weighted: Sequence[tuple[Adapter, float]],
    schedule: Schedule,
    depth_by: str,
    request: OutputRequest,
) -> MergeReport:
    plan = merged.plan
    matched = [applied.matched_adapter for applied in plan.applied_adapters]
    replaced = [name for name, r in plan.recipes.items() if r.is_replaced or r.overwrites]
    return MergeReport(
        base=base.label,
        adapters=UsedAdapter.all_of(weighted),
        output=request.label,
        dry_run=request.dry_run,
        size_bytes=written.size_bytes,
        depth_by=depth_by,
        strength_curve=schedule.strength.points,
        alpha_curve=schedule.alpha.points if schedule.alpha else None,
        modules=tuple(_merged_modules(plan)),
        replaced=tuple(name for name in replaced if name in plan.model.weights),
        added=tuple(name for name in plan.recipes if name not in plan.model.weights),
        unmatched=tuple(name for adapter in matched for name in adapter.unmatched),
        skipped=tuple(name for adapter in matched for name in adapter.skipped),
        left_out=written.left_out,
        adapter_files=written.adapter_files,
        config_changes=plan.config_changes,
        quantisation=quantisation(base),
        retyped=tuple(merged.retyped),
        rounding=written.rounding_loss,
        warnings=(*plan.warnings, *written.warnings),
        tensors=written.tensors,
    )


def _merged_modules(plan: MergePlan) -> Iterator[MergedModule]:
    for index, applied in enumerate(plan.applied_adapters):
        for scaled in applied.scaled_matches:
            module = scaled.match.module
            yield MergedModule(
                name=module.name,
                adapter=index,
                kind=module.kind,
                targets=scaled.match.targets,
                block=str(scaled.block) if scaled.block else None,
                depth=scaled.depth,
                rank=module.rank,
                alpha=scaled.scale.alpha,
                scale=scaled.scale_value,
                scale_source=scaled.scale.source,
                strength=scaled.strength,
            )
