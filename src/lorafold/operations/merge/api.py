"""Defines `lorafold.merge`, which folds adapters into a base."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace

from lorafold.adapters.files import ConfigSource
from lorafold.calibration.settings import CalibrationOptions, TextSource
from lorafold.deferred import torch
from lorafold.dialects.peft.live import LiveModel
from lorafold.errors import UsageError
from lorafold.execution.collecting import paused_collection
from lorafold.execution.options import OutputRequest, RunOptions
from lorafold.matching.schedules import Schedule
from lorafold.matching.selection import Patterns, Selection
from lorafold.merging.formats.quantize import SAME, parse_quantize
from lorafold.merging.merged_model import (
    plan_merged_model,
)
from lorafold.merging.planning import MergeOptions
from lorafold.merging.writing import write_merged_model
from lorafold.operations.calls import operation
from lorafold.operations.inputs import open_alone, open_inputs, parse_hints
from lorafold.operations.merge.calibrating import calibrated
from lorafold.operations.merge.report import MergeReport, merge_report
from lorafold.operations.merge.streaming import (
    download_adapters,
    for_streaming,
    opened_stream,
    streamed,
)
from lorafold.operations.named_adapters import Adapters
from lorafold.quantisation.rounding import Rounding
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.sources import Source


@operation
def merge(
    base: Source | LiveModel,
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
    like: Source | None = None,
    calibrate: TextSource | Iterable[TextSource] | None = None,
    evaluate: TextSource | None = None,
    windows: int = 32,
    window_tokens: int = 256,
    tokenizer: str | os.PathLike[str] | None = None,
    rounding: str = "nearest",
    seed: int = 0,
    max_shard_size: int | str | None = None,
    device: str | torch.device = "auto",
    workers: int | None = None,
    stream: bool = False,
    resume: bool = False,
    ray: str | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> MergeReport:
    """Folds adapters into a base, and writes a model that stands in for the base.

    `base` and each adapter may be a file, a folder, a Hub reference or a state dict. `adapters` is
    one of these or a list, in which an entry may be `(adapter, strength)`. With no adapters, `base`
    is itself an adapter whose config names its base, or a model that `quantize` or `like` only
    quantises. With no `output`, the report carries the tensors. `progress` is called with a stage,
    the bytes done and the bytes in all. With `stream`, a base on the Hub is read by byte ranges
    and not kept. The other options are those of the command line.

    Raises `LorafoldError`, and then leaves no output.
    """
    schedule = Schedule.parse(strength, alpha, depth_by, block_weights)
    request = OutputRequest.parse(
        output, dtype=dtype, force=force, dry_run=dry_run, max_shard_size=max_shard_size
    )
    new_type = parse_quantize(quantize, like, request.dtype is not None)
    options = MergeOptions(
        schedule=schedule,
        selection=Selection(only, skip),
        allow_unmatched=allow_unmatched,
        fan_in_fan_out=fan_in_fan_out,
        dtype=request.dtype,
        keeps_formats=new_type == SAME,
        quantize=None if new_type == SAME else new_type,
        is_file=request.is_file,
    )
    how_to_round = Rounding(rounding, seed)
    texts = CalibrationOptions.parse(calibrate, evaluate, tokenizer, windows, window_tokens, device)
    run = RunOptions.parse(
        device=device, workers=workers, progress=progress, ray=ray, resume=resume
    )
    if (resume or ray) and request.is_in_memory:
        raise UsageError("--resume and --ray need an output on the disk; name one")
    hints = parse_hints(config, fused_parts, initial, qkv_order)
    run = for_streaming(run) if stream else run

    with opened_stream(request, run) if stream else nullcontext() as ranges:
        access = HubAccess(download=not dry_run, progress=progress, stream=ranges)
        if like is not None:
            remedy = "--like takes a quantised copy of the base"
            options = replace(options, like=open_alone(like, access, request, remedy))
        changes_format = bool(options.like or options.quantize)
        with paused_collection():
            model, weighted = open_inputs(base, adapters, hints, access, request, changes_format)
            if ranges and not dry_run:
                download_adapters(weighted, model)
            merged = plan_merged_model(model, weighted, options)
        if ranges and not dry_run:
            ranges.reads_everything = True
            run = replace(run, streamed_commits=ranges.commits)
        with calibrated(merged, model, texts, how_to_round, request, run) as (fitted, scores):
            written = write_merged_model(fitted, how_to_round, request, run, hints)
    return merge_report(
        merged,
        written,
        scores,
        base=model,
        weighted=weighted,
        schedule=schedule,
        depth_by=depth_by,
        request=request,
        streamed=streamed(ranges, model, options.like) if ranges else None,
    )
