"""Defines `lorafold.resize`, which lowers an adapter's ranks, and its report."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.files import ConfigSource
from lorafold.calibration.settings import CalibrationOptions, TextSource
from lorafold.call_log import took_effect
from lorafold.deferred import torch
from lorafold.errors import UsageError
from lorafold.execution.options import OutputRequest, RunOptions
from lorafold.matching.schedules import Schedule
from lorafold.matching.selection import Patterns, Selection
from lorafold.operations.calibrating_adapters import AdapterCalibration, CalibratedResult
from lorafold.operations.calls import operation
from lorafold.operations.each.api import writes_each
from lorafold.operations.evaluating import Evaluation
from lorafold.operations.inputs import open_one_adapter, parse_hints
from lorafold.operations.named_adapters import OneAdapter, parse_adapter
from lorafold.operations.resize.preparing import Adjustments, PreparedAdapter, prepare
from lorafold.operations.tables import SavedTable, TableSettler
from lorafold.operations.writing import AdapterWriter, WrittenAdapter
from lorafold.resizing.methods import ResizeMethod
from lorafold.resizing.modules import resize_modules_of
from lorafold.resizing.outcomes import relative_error
from lorafold.resizing.sizing import RankTarget
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.sources import Source


@dataclass(frozen=True, kw_only=True)
class ResizeReport(WrittenAdapter):
    """The report of `resize`: the written adapter, and how it compares with a plain SVD."""

    adapter: str
    dialect: str
    method: str
    size_before_bytes: int
    svd_error: float  # under --method svd, at the same ranks
    kl: float | None  # from the unreduced adapter, on the text of --evaluate
    svd_kl: float | None  # the same for a plain SVD at these ranks
    strength: float = 1.0  # the adapter's own, which is baked into the result
    skipped: tuple[str, ...] = ()
    tables: tuple[SavedTable, ...] = ()
    evaluation: Evaluation | None = None  # against the base with the original adapter
    calibration: AdapterCalibration | None = None


@writes_each
@operation
def resize(
    adapter: OneAdapter,
    output: str | os.PathLike[str] | None = None,
    *,
    rank: int | None = None,
    conv_rank: int | None = None,
    max_size: int | str | None = None,
    max_error: float | None = None,
    rule: str | None = None,
    pad: bool = False,
    tables: str = "auto",
    strength: float | str = 1.0,
    alpha: float | str | None = None,
    depth_by: str = "block",
    block_weights: str | Iterable[float] | None = None,
    only: Patterns = None,
    skip: Patterns = None,
    method: str = "svd",
    density: float | None = None,
    seed: int = 0,
    base: Source | None = None,
    calibrate: TextSource | Iterable[TextSource] | None = None,
    evaluate: TextSource | None = None,
    windows: int = 32,
    window_tokens: int = 256,
    tokenizer: str | os.PathLike[str] | None = None,
    config: ConfigSource | None = None,
    fused_parts: str | Iterable[int] | None = None,
    initial: Source | None = None,
    fan_in_fan_out: bool | None = None,
    qkv_order: str | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device = "auto",
    workers: int | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> ResizeReport:
    """Lowers an adapter's ranks, and writes it in the dialect that it was read in.

    `adapter` and `base` may each be a file, a folder, a Hub reference or a state dict. `adapter`
    may also be `(adapter, strength)`, which bakes the strength in. With no `output`, the report
    carries the tensors, and the config or metadata that go with them. `progress` is called with a
    stage, the bytes done and the bytes in all. The other options are those of the command line.

    With `each=True`, `adapter` is a folder of adapters, `output` mirrors its tree, and the result
    is an `EachReport`, which names the adapters that failed.

    Raises `LorafoldError`, and then leaves no output.
    """
    rank_target = RankTarget.parse(rank, conv_rank, max_size, max_error, rule)
    adjustments = Adjustments(
        schedule=Schedule.parse(strength, alpha, depth_by, block_weights),
        selection=None if only is None and skip is None else Selection(only, skip),
        tables=TableSettler(tables),
        fan_in_fan_out=fan_in_fan_out,
    )
    if rank_target == RankTarget() and not (pad or adjustments.changes(parse_adapter(adapter))):
        raise UsageError(
            "say how small the result should be: give --rank, --max-size, --max-error or --rule"
        )
    request = OutputRequest.parse(
        output, dtype=dtype, force=force, dry_run=dry_run, is_adapter=True
    )
    run = RunOptions.parse(device=device, workers=workers, progress=progress)
    writer = AdapterWriter(
        rank_target=rank_target, request=request, run=run, pad=pad, seed=seed, tables=tables
    )
    texts = CalibrationOptions.parse(
        calibrate=calibrate,
        evaluate=evaluate,
        tokenizer=tokenizer,
        windows=windows,
        window_tokens=window_tokens,
        device=device,
    )
    hints = parse_hints(config, fused_parts, initial, qkv_order)
    chosen = ResizeMethod(name=method, density=density, seed=seed)
    _require_compatible(chosen, rank_target, texts, tables)
    request.check([*hints.paths, *texts.paths])

    source, own_strength = open_one_adapter(adapter, HubAccess(progress=progress), hints)
    adjustments = replace(adjustments, strength=own_strength)
    return resize_opened(source, writer, chosen, adjustments, base=base, texts=texts)


def resize_opened(
    source: Adapter,
    writer: AdapterWriter,
    method: ResizeMethod,
    adjustments: Adjustments | None = None,
    *,
    base: Source | None = None,
    texts: CalibrationOptions | None = None,
) -> ResizeReport:
    """Resizes an adapter that is open already, and returns the report. `resize` ends in this."""
    adjustments = adjustments or Adjustments(tables=TableSettler("keep"))
    prepared = prepare(source, adjustments, base, texts if texts and texts.paths else None, writer)
    result, plain_svd, calibration = _reduce(prepared, method, writer)
    results = {"result": result} | ({} if plain_svd is result else {"plain SVD": plain_svd})
    evaluation = prepared.evaluator.run(results) if prepared.evaluator else None
    origin = replace(
        writer.mirrored(source, prepared.notes),
        skipped_squared_norm=prepared.skipped_squared_norm,
    )
    written = writer.store(result, origin, plain_svd=plain_svd)
    return ResizeReport(
        **vars(written),
        adapter=source.label,
        dialect=source.dialect,
        method=method.name,
        size_before_bytes=source.checkpoint.size_bytes,
        svd_error=written.error if plain_svd is result else relative_error(plain_svd),
        kl=evaluation.results[0].kl if evaluation else None,
        svd_kl=evaluation.results[-1].kl if evaluation else None,
        strength=adjustments.strength,
        skipped=prepared.skipped,
        tables=adjustments.tables.outcomes(prepared.adapter, written.modules, prepared.has_base),
        evaluation=evaluation,
        calibration=calibration,
    )


def _reduce(
    prepared: PreparedAdapter, method: ResizeMethod, writer: AdapterWriter
) -> CalibratedResult:
    """Chooses the ranks and computes the factors, and those of a plain SVD at the same ranks.

    The two are one object, unless the method is random or calibration has done better.
    """
    if method.is_random:
        took_effect("seed")
    adapter, calibrator = prepared.adapter, prepared.calibrator
    modules = resize_modules_of(adapter, writer.run.device, prepared.bases)
    reducer = writer.reducer(modules, is_read=bool(calibrator or prepared.evaluator))
    options = writer.output_options(adapter, writer.rank_target.highest(modules))
    result = reducer.sized(options, writer.rank_target, method)
    if calibrator:
        return calibrator.improved(result, writer)
    if not method.is_random:
        return CalibratedResult(result, result, None)
    kept = {each: plan.kept for each, plan in result.plan.module_plans.items()}
    return CalibratedResult(result, reducer.at(options, kept, ResizeMethod()), None)


def _require_compatible(
    method: ResizeMethod, rank_target: RankTarget, texts: CalibrationOptions, tables: str
) -> None:
    """Refuses options that cannot go together."""
    bounds_error = rank_target.max_error is not None
    if method.is_random and bounds_error:
        raise UsageError(f"--method {method.name} cannot keep to a --max-error; use --method svd")
    if texts.calibrate and (method.is_random or bounds_error):
        raise UsageError(
            "--calibrate goes with --method svd, and with --rank, --max-size or --rule, not "
            "--max-error"
        )
    if texts.calibrate and tables == "reduce" and rank_target.max_size_bytes:
        raise UsageError(
            "--calibrate does not weigh tables (saved embeddings and heads), so it cannot share "
            "--max-size out with --tables reduce; give --rank or --rule instead"
        )
