"""Defines the report of `merge`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from lorafold.adapters.adapter import Adapter
from lorafold.deferred import torch
from lorafold.execution.options import OutputRequest
from lorafold.matching.schedules import Schedule
from lorafold.merging.encoding import Retyped
from lorafold.merging.merged_model import (
    MergedModel,
)
from lorafold.merging.planning import MergePlan
from lorafold.merging.rounding_loss import (
    RoundingLoss,
    rounding_warnings,
)
from lorafold.merging.writing import WrittenModel
from lorafold.models.model import Model
from lorafold.operations.merge.calibrating import TextFit, TextScores
from lorafold.operations.merge.streaming import Streamed
from lorafold.operations.reports import Report, UsedAdapter, unreported
from lorafold.quantisation.schemes import quantisation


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
    output_quantisation: str | None  # the schemes that were written
    retyped: tuple[Retyped, ...]  # changed tensors whose type could not be written
    rounding: RoundingLoss | None  # estimated or None in a dry run; None if nothing was to move
    calibration: TextFit | None  # None unless `--calibrate` ran its text
    kl: float | None  # from the unrounded merge on the `--evaluate` text, in nats a token
    plain_kl: float | None  # the same under plain rounding, which without a fit is `kl`
    streamed: Streamed | None = None  # None unless `--stream` read the base from the Hub
    tensors: Mapping[str, torch.Tensor] | None = unreported()


def merge_report(
    merged: MergedModel,
    written: WrittenModel,
    scores: TextScores,
    *,
    base: Model,
    weighted: Sequence[tuple[Adapter, float]],
    schedule: Schedule,
    depth_by: str,
    request: OutputRequest,
    streamed: Streamed | None,
) -> MergeReport:
    """Returns the report of a merge that was planned and, unless it is a dry run, written."""
    plan = merged.plan
    matched = [applied.matched_adapter for applied in plan.applied_adapters]
    replaced = [name for name, r in plan.recipes.items() if r.is_replaced or r.overwrites]
    # The writer knows only plain rounding, and takes its copies of fitted tensors for no change.
    of_rounding = rounding_warnings(written.rounding_loss, plan, not request.dry_run)
    untrue = set(of_rounding) if scores.is_fitted else set()
    of_writing = (warning for warning in written.warnings if warning not in untrue)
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
        output_quantisation=merged.quantisation,
        retyped=tuple(merged.retyped),
        rounding=scores.rounding_loss or written.rounding_loss,
        calibration=scores.fit,
        kl=scores.kl,
        plain_kl=scores.plain_kl,
        streamed=streamed,
        warnings=(*plan.warnings, *of_writing, *scores.warnings),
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
