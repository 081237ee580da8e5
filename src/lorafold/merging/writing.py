"""Computes a planned merge, into files or into memory, and notes what the result lacks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

from lorafold.adapters.files import AdapterHints
from lorafold.call_log import took_effect
from lorafold.deferred import torch
from lorafold.execution.options import OutputRequest, RunOptions
from lorafold.execution.outputs import write_files, write_memory
from lorafold.merging.batches import BatchedTasks
from lorafold.merging.estimating import sampled_rounding
from lorafold.merging.identity import described, other_inputs
from lorafold.merging.merged_model import MergedModel, adapters_left_out, lost_file_warnings
from lorafold.merging.output import MergeOutput
from lorafold.merging.planning import MergePlan
from lorafold.merging.rounding_loss import (
    RoundingLoss,
    rounding_loss,
    rounding_warnings,
    stochastic_warnings,
)
from lorafold.merging.tasks import MergeTasks
from lorafold.models.model import CONFIG
from lorafold.quantisation.rounding import Rounding
from lorafold.quantisation.schemes import stated_settings


@dataclass(frozen=True, kw_only=True)
class WrittenModel:
    """The outcome of writing a merged model, or in a dry run what it would be."""

    size_bytes: int  # of all its files, or with no destination of its tensors
    left_out: tuple[str, ...]  # the inputs' files and archive entries that it does not have
    adapter_files: tuple[str, ...]  # the files that it took from an adapter
    rounding_loss: RoundingLoss | None
    warnings: tuple[str, ...]
    tensors: Mapping[str, torch.Tensor] | None  # if it stays in memory


def write_merged_model(
    merged: MergedModel,
    rounding: Rounding,
    request: OutputRequest,
    run: RunOptions,
    hints: AdapterHints,
) -> WrittenModel:
    """Runs the tasks of a merge, unless it is a dry run, and returns the outcome.

    `hints` name further inputs, which must not change before an interrupted run is resumed.
    """
    took_effect("device", *([] if request.is_in_memory else ["max_shard_size"]))
    plan, destination = merged.plan, request.destination
    if request.dry_run and request.is_folder:  # a real run checks them as it copies them
        merged.files.require_loadable()
    singly = MergeTasks(plan.recipes, rounding, run.device)
    specs = {name: recipe.stored for name, recipe in plan.recipes.items()}
    measured = sampled_rounding(plan.recipes, rounding, run.device) if request.dry_run else []
    tensors = None
    if destination:
        output = MergeOutput(merged, destination, request.max_shard_bytes, request.dtype)
        layout = output.layout
        size_bytes, left_out = layout.size_bytes, output.left_out
        if not request.dry_run:
            inputs = [plan.model.checkpoint, *(own for a in plan.adapters for own in a.checkpoints)]
            inputs += [merged.base.checkpoint] if _has_other_base(merged) else []
            settings = chain([rounding, run.device], described(plan, layout))
            job = run.started(inputs, destination, settings, other_inputs(layout, hints))
            with job as (runner, claimed):
                assert claimed
                tasks = BatchedTasks(singly, [own.offsets for own in layout.plans.values()])
                measured = write_files(claimed, layout, tasks, runner.at("Merging"))
    else:
        size_bytes = sum(spec.size_bytes for spec in specs.values())
        left_out = plan.model.checkpoint.left_out(None)
        if not request.dry_run:
            tasks = BatchedTasks(singly, [specs])
            measured, tensors = write_memory(specs, tasks, run.runner.at("Merging"))

    loss = rounding_loss(measured, rounding)
    warnings = [
        *_rounding_warnings(loss, plan, not request.dry_run),
        *stochastic_warnings(rounding, plan),
        *lost_file_warnings(merged, request.is_folder),
        *(() if request.is_folder else _lost_config_warnings(plan)),
        *(_lost_format_warnings(merged) if request.is_file else ()),
    ]
    has_side_files = destination and request.is_folder
    return WrittenModel(
        size_bytes=size_bytes,
        left_out=tuple(dict.fromkeys([*left_out, *adapters_left_out(merged, request.is_folder)])),
        adapter_files=tuple(merged.files.from_adapters if has_side_files else ()),
        rounding_loss=loss,
        warnings=tuple(warnings),
        tensors=tensors,
    )


def _has_other_base(merged: MergedModel) -> bool:
    """Says whether the weights are read from other files than those that the output is like."""
    return merged.base.checkpoint.location is not merged.plan.model.checkpoint.location


def _rounding_warnings(loss: RoundingLoss | None, plan: MergePlan, ran: bool) -> Iterator[str]:
    """Warns of an update that was lost. New scales lose none, and their error is the format's."""
    has_new_scales = any(
        recipe.packed and recipe.has_new_scales for recipe in plan.recipes.values()
    )
    if plan.adapters and not (loss and has_new_scales):
        yield from rounding_warnings(loss, plan, ran)


def _lost_config_warnings(plan: MergePlan) -> Iterator[str]:
    """Names the changes to the config that an output without a `config.json` cannot hold."""
    changed = [key for key in plan.config_changes if key not in ("dtype", "torch_dtype")]
    if changed and not plan.model.checkpoint.is_gguf:
        yield (
            f"the result loads correctly only with a changed {CONFIG} ({', '.join(changed)}); name "
            "a folder as the output to have that written"
        )


def _lost_format_warnings(merged: MergedModel) -> Iterator[str]:
    """Warns of a single file in a format that only a config describes. fp8 describes itself."""
    model, scheme = merged.plan.model, merged.quantisation
    if scheme and stated_settings(model) and not scheme.endswith("fp8"):
        yield (
            f"the result loads only with the {CONFIG} of {model.label}, which describes its "
            "quantisation; name a folder as the output to have that copied"
        )
