"""`lorafold.merge`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

from lorafold.adapters.files import ConfigSource
from lorafold.call_log import took_effect
from lorafold.deferred import torch
from lorafold.errors import UsageError
from lorafold.execution.outputs import write_files, write_memory
from lorafold.execution.runner import Runner
from lorafold.execution.runs import Job
from lorafold.execution.staging import Destination
from lorafold.execution.tasks import Measured
from lorafold.linalg.precision import choose_device
from lorafold.matching.schedules import Schedule
from lorafold.matching.selection import Patterns, Selection
from lorafold.merging.encoding import Retyped
from lorafold.merging.identity import described, other_inputs
from lorafold.merging.merged_model import (
    adapters_left_out,
    lost_file_warnings,
    plan_merged_model,
)
from lorafold.merging.output import MergeOutput
from lorafold.merging.planning import MergeOptions, MergePlan
from lorafold.merging.rounding_loss import (
    RoundingLoss,
    rounding_loss,
    rounding_warnings,
    stochastic_warnings,
)
from lorafold.merging.tasks import MergeTasks
from lorafold.models.model import CONFIG
from lorafold.operations.calls import operation
from lorafold.operations.inputs import Adapters, hints_of, open_inputs
from lorafold.operations.reports import Report, UsedAdapter, unreported
from lorafold.quantisation.rounding import Rounding, parse_dtype
from lorafold.quantisation.schemes import quantisation
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.sources import Source
from lorafold.wording import parse_size


@dataclass(frozen=True)
class MergedModule:
    """Its update is applied `strength` × `scale` times; `scale` is usually alpha / rank."""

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


def merged_modules(plan: MergePlan) -> Iterator[MergedModule]:
    for index, application in enumerate(plan.applications):
        for scaled in application.scaled_matches:
            module = scaled.match.module
            yield MergedModule(
                module.name,
                index,
                module.kind,
                scaled.match.targets,
                str(scaled.block) if scaled.block else None,
                scaled.depth,
                module.rank,
                scaled.scale.alpha,
                scaled.scale_value,
                scaled.scale.source,
                scaled.strength,
            )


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
    options = MergeOptions(
        schedule, Selection(only, skip), allow_unmatched, fan_in_fan_out, parse_dtype(dtype)
    )
    narrowing, device = Rounding(rounding, seed), choose_device(device)
    destination = None if output is None else Destination.of(output, force)
    max_shard_bytes = None if max_shard_size is None else parse_size(max_shard_size)
    if max_shard_bytes and destination and destination.is_file:
        raise UsageError(f"--max-shard-size needs a folder as the output, not {destination.label}")

    if (resume or ray) and not destination and not dry_run:
        raise UsageError("--resume and --ray need an output on the disk")

    if destination or dry_run:
        took_effect("max_shard_size")
    took_effect("device")
    access = HubAccess(download=not dry_run, progress=progress)
    hints = hints_of(config, fused_parts, initial, qkv_order)
    model, weighted = open_inputs(base, adapters, hints, access, destination)
    merged = plan_merged_model(model, weighted, options)
    plan = merged.plan
    specs = {name: recipe.stored for name, recipe in plan.recipes.items()}
    tasks, runner = (
        MergeTasks(plan.recipes, narrowing, device),
        Runner(progress, workers).at("Merging"),
    )
    store = (
        MergeOutput(merged, destination, max_shard_bytes, options.dtype) if destination else None
    )
    results: list[Measured] = []
    tensors, tensor_bytes = None, sum(spec.size_bytes for spec in specs.values())
    if store and not dry_run:
        layout = store.arrangement
        with Job(runner, ray, resume).started(
            [plan.model.checkpoint, *(own for a in plan.adapters for own in a.checkpoints)],
            destination,
            chain([narrowing, device], described(plan, layout)),
            other_inputs(layout, hints),
        ) as (runner, claimed):
            assert claimed
            results = write_files(claimed, layout, tasks, runner)
    elif not dry_run:
        results, tensors = write_memory(specs, tasks, runner)

    loss = rounding_loss(results, narrowing)
    warnings = [*plan.warnings, *rounding_warnings(loss, plan, not dry_run)]
    warnings += stochastic_warnings(narrowing, plan)
    is_folder = not destination.is_file if destination else dry_run
    warnings += lost_file_warnings(merged, is_folder)
    changed = [key for key in plan.config_changes if key not in ("dtype", "torch_dtype")]
    if changed and not is_folder and not plan.model.checkpoint.is_gguf:
        warnings.append(
            f"the result loads rightly only with a changed {CONFIG} ({', '.join(changed)}); "
            "a folder as the output gets one"
        )
    left_out = [*(store.left_out if store else plan.model.checkpoint.left_out(None))]
    left_out += adapters_left_out(merged, is_folder)
    matched_adapters = [application.matched_adapter for application in plan.applications]
    swapped = [name for name, r in plan.recipes.items() if r.is_replaced or r.overwrites]
    return MergeReport(
        base=model.label,
        adapters=UsedAdapter.all_of(weighted),
        output=destination.label if destination else None,
        dry_run=dry_run,
        size_bytes=store.arrangement.size_bytes if store else tensor_bytes,
        depth_by=depth_by,
        strength_curve=schedule.strength.points,
        alpha_curve=schedule.alpha.points if schedule.alpha else None,
        modules=tuple(merged_modules(plan)),
        replaced=tuple(name for name in swapped if name in plan.model.weights),
        added=tuple(name for name in plan.recipes if name not in plan.model.weights),
        unmatched=tuple(
            name for matched_adapter in matched_adapters for name in matched_adapter.unmatched
        ),
        skipped=tuple(
            name for matched_adapter in matched_adapters for name in matched_adapter.skipped
        ),
        left_out=tuple(dict.fromkeys(left_out)),
        adapter_files=tuple(merged.files.from_adapters if store and is_folder else ()),
        config_changes=plan.config_changes,
        quantisation=quantisation(model),
        retyped=tuple(merged.retyped),
        rounding=loss,
        warnings=tuple(dict.fromkeys(warnings)),
        tensors=tensors,
    )
