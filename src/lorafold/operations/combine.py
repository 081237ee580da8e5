"""Defines `lorafold.combine`, which makes one adapter of several, and its report."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.files import ConfigSource
from lorafold.adapters.noise_levels import kept_apart
from lorafold.adapters.output_dialects import OutputDialect
from lorafold.calibration.settings import CalibrationOptions, TextSource
from lorafold.converting.baking import has_strength, unscaled_warnings
from lorafold.converting.combining import CombineMethod
from lorafold.converting.conversion import convert_adapters
from lorafold.converting.options import ConvertOptions
from lorafold.deferred import torch
from lorafold.dialects.writing import nearest_output_dialect, output_dialect_named
from lorafold.errors import UsageError
from lorafold.execution.options import OutputRequest, RunOptions
from lorafold.matching.schedules import Schedule
from lorafold.matching.selection import Patterns, Selection
from lorafold.operations.calls import operation
from lorafold.operations.evaluating import Evaluation
from lorafold.operations.evaluating_adapters import AdapterEvaluator, open_base_for, write_evaluated
from lorafold.operations.inputs import open_adapters, parse_hints
from lorafold.operations.named_adapters import Adapters, parse_adapters
from lorafold.operations.reports import UsedAdapter
from lorafold.operations.writing import AdapterWriter, WrittenAdapter
from lorafold.resizing.sizing import RankTarget
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.sources import Source


@dataclass(frozen=True, kw_only=True)
class CombineReport(WrittenAdapter):
    """The report of `combine`: the written adapter, and the adapters that it was made of."""

    adapters: tuple[UsedAdapter, ...]
    method: str
    to: str
    skipped: tuple[str, ...]
    evaluation: Evaluation | None = None  # against the base with all the adapters


@operation
def combine(
    adapters: Adapters,
    output: str | os.PathLike[str] | None = None,
    *,
    method: str = "sum",
    density: float | None = None,
    to: str | None = None,
    base: Source | None = None,
    rank: int | None = None,
    conv_rank: int | None = None,
    max_size: int | str | None = None,
    max_error: float | None = None,
    rule: str | None = None,
    pad: bool = False,
    strength: float | str = 1.0,
    alpha: float | str | None = None,
    depth_by: str = "block",
    block_weights: str | Iterable[float] | None = None,
    only: Patterns = None,
    skip: Patterns = None,
    evaluate: TextSource | None = None,
    window_tokens: int = 256,
    tokenizer: str | os.PathLike[str] | None = None,
    config: ConfigSource | None = None,
    fused_parts: str | Iterable[int] | None = None,
    fan_in_fan_out: bool | None = None,
    qkv_order: str | None = None,
    dtype: str | torch.dtype | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    workers: int | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> CombineReport:
    """Writes one adapter that does what several do together.

    `adapters` is a list, in which an entry may be `(adapter, strength)`. With no `output`, the
    report carries the tensors, and the config or metadata that go with them. The other options are
    those of the command line.

    Raises `LorafoldError`, and then leaves no output.
    """
    mixer = CombineMethod(method, density, seed)
    rank_target = RankTarget.parse(rank, conv_rank, max_size, max_error, rule)
    request = OutputRequest.parse(
        output, dtype=dtype, force=force, dry_run=dry_run, is_adapter=True
    )
    run = RunOptions.parse(device=device, workers=workers, progress=progress)
    schedule = Schedule.parse(strength, alpha, depth_by, block_weights)
    hints = parse_hints(config, fused_parts, None, qkv_order)
    texts = CalibrationOptions.for_evaluation(evaluate, tokenizer, window_tokens, device)

    weighted = open_adapters(parse_adapters(adapters), HubAccess(progress=progress), hints)
    target = _output_dialect(to, weighted)
    placed = kept_apart([adapter for adapter, _ in weighted])
    weighted = [(adapter, weight) for adapter, (_, weight) in zip(placed, weighted, strict=True)]
    if method != "sum":
        rank_target = _with_default_rank(rank_target, weighted)
    model, weighted = open_base_for(texts, base, weighted, hints, request, progress)
    writer = AdapterWriter(rank_target=rank_target, request=request, run=run, pad=pad, seed=seed)
    options = ConvertOptions(
        schedule=schedule,
        selection=Selection(only, skip),
        fan_in_fan_out=fan_in_fan_out,
        reduces=writer.reduces,
        is_one_file=request.is_file,
        spill=writer.spill,
    )
    evaluator = AdapterEvaluator.of_adapters(texts, model, weighted, options, progress)
    result = convert_adapters(weighted, model, options, target, mixer)
    warnings = [*result.warnings, *mixer.warnings()]
    for adapter, weight in weighted:
        if has_strength(schedule.of(adapter), weight):
            warnings += unscaled_warnings(adapter, set(result.skipped))
    result = replace(result, warnings=warnings)
    written, evaluation = write_evaluated(writer, result, evaluator)
    return CombineReport(
        **vars(written),
        adapters=UsedAdapter.all_of(weighted),
        method=method,
        to=target.name,
        skipped=tuple(result.skipped),
        evaluation=evaluation,
    )


def _output_dialect(to: str | None, weighted: Sequence[tuple[Adapter, float]]) -> OutputDialect:
    """Returns the dialect that `--to` names, or else the one nearest to the first adapter's."""
    if not weighted:
        raise UsageError("give at least one adapter")
    first, _ = weighted[0]
    return nearest_output_dialect(first.dialect) if to is None else output_dialect_named(to)


def _with_default_rank(asked: RankTarget, weighted: Sequence[tuple[Adapter, float]]) -> RankTarget:
    """Limits the layers that no size option covers to the highest rank among the adapters.

    TIES and DARE give updates of full rank. `--conv-rank` is the one option that covers only some.
    """
    if asked.rank is not None or asked.needs_spectra:
        return asked
    ranks = (module.rank or 1 for adapter, _ in weighted for module in adapter.modules)
    return replace(asked, rank=max(ranks, default=1))
