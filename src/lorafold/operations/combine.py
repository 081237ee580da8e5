"""`lorafold.combine`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace

from lorafold.adapters.bases import open_base
from lorafold.adapters.files import ConfigSource
from lorafold.converting.combining import CombineMethod
from lorafold.converting.conversion import convert_adapters
from lorafold.converting.locating import ConvertOptions
from lorafold.deferred import torch
from lorafold.dialects.writing import nearest_output_dialect, output_dialect_named
from lorafold.errors import UsageError
from lorafold.matching.schedules import Schedule
from lorafold.matching.selection import Patterns, Selection
from lorafold.merging.frozen_base import without_frozen_base
from lorafold.operations.calls import operation
from lorafold.operations.inputs import Adapters, hints_of, open_adapters, with_strengths
from lorafold.operations.reports import UsedAdapter
from lorafold.operations.writing import AdapterWriter, WrittenAdapter
from lorafold.resizing.sizing import RankTarget
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.sources import Source


@dataclass(frozen=True, kw_only=True)
class CombineReport(WrittenAdapter):
    adapters: tuple[UsedAdapter, ...]
    method: str
    to: str
    skipped: tuple[str, ...]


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
    writer = AdapterWriter.of(
        rank_target,
        output,
        dtype,
        device,
        progress,
        force=force,
        workers=workers,
        pad=pad,
        seed=seed,
        dry_run=dry_run,
    )
    schedule = Schedule.parse(strength, alpha, depth_by, block_weights)
    access, hints = HubAccess(progress=progress), hints_of(config, fused_parts, None, qkv_order)
    weighted = open_adapters(with_strengths(adapters), access, hints)
    if not weighted:
        raise UsageError("give at least one adapter")
    first, modules = weighted[0][0], [m for adapter, _ in weighted for m in adapter.modules]
    target = nearest_output_dialect(first.dialect) if to is None else output_dialect_named(to)
    reads_base = any(adapter.reads_base for adapter, _ in weighted)
    model = None if base is None else open_base(base, first, HubAccess(reads_base, progress))
    weighted = [(without_frozen_base(adapter, model), k) for adapter, k in weighted]
    writer.check([*hints.paths, *(path for a, _ in weighted for path in a.checkpoint.paths)])
    writer.check(model.checkpoint.paths if model else ())
    if method != "sum" and rank is None and not rank_target.needs_spectra:
        highest = max((module.rank or 1 for module in modules), default=1)
        writer = replace(writer, rank_target=replace(rank_target, rank=highest))

    options = ConvertOptions(
        schedule, Selection(only, skip), fan_in_fan_out, writer.reduces, writer.is_one_file
    )
    result = convert_adapters(weighted, model, options, target, mixer)
    return CombineReport(
        adapters=UsedAdapter.all_of(weighted),
        method=method,
        skipped=tuple(result.skipped),
        to=target.name,
        **writer.write(result),
    )
