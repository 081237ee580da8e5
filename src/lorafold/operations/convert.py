"""`lorafold.convert`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.bases import open_base
from lorafold.adapters.files import ConfigSource
from lorafold.converting.conversion import convert_adapters
from lorafold.converting.locating import ConvertOptions
from lorafold.deferred import torch
from lorafold.dialects.peft.memory_names import needs_renaming, outdated_name_warnings
from lorafold.dialects.reading import open_adapter
from lorafold.dialects.writing import output_dialect_named
from lorafold.matching.schedules import Schedule
from lorafold.matching.selection import Patterns, Selection
from lorafold.merging.base_weights import require_fitting
from lorafold.merging.frozen_base import without_frozen_base
from lorafold.operations.calls import operation
from lorafold.operations.inputs import hints_of
from lorafold.operations.writing import AdapterWriter, WrittenAdapter
from lorafold.resizing.sizing import RankTarget
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.sources import Source


@dataclass(frozen=True, kw_only=True)
class ConvertReport(WrittenAdapter):
    adapter: str
    dialect: str
    to: str
    size_before_bytes: int
    skipped: tuple[str, ...]


@operation
def convert(
    adapter: Source,
    output: str | os.PathLike[str] | None = None,
    *,
    to: str,
    base: Source | None = None,
    rank: int | None = None,
    conv_rank: int | None = None,
    max_size: int | str | None = None,
    max_error: float | None = None,
    rule: str | None = None,
    pad: bool = False,
    alpha: float | str | None = None,
    depth_by: str = "block",
    only: Patterns = None,
    skip: Patterns = None,
    config: ConfigSource | None = None,
    fused_parts: str | Iterable[int] | None = None,
    initial: Source | None = None,
    fan_in_fan_out: bool | None = None,
    qkv_order: str | None = None,
    dtype: str | torch.dtype | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    workers: int | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> ConvertReport:
    """Writes an adapter in the dialect `to`, with the same update.

    With a size option, LoHa, LoKr and (given `base`) DoRA become plain LoRA. With no `output`, the
    report carries the tensors, and the config or metadata that go with them. The other options are
    those of the command line.

    Raises `LorafoldError`, and then leaves no output.
    """
    target, rank_target = (
        output_dialect_named(to),
        RankTarget.parse(rank, conv_rank, max_size, max_error, rule),
    )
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
    schedule, selection = Schedule.parse(1.0, alpha, depth_by, None), Selection(only, skip)
    hints = hints_of(config, fused_parts, initial, qkv_order)
    source = open_adapter(adapter, HubAccess(progress=progress), hints)
    model = (
        None if base is None else open_base(base, source, HubAccess(source.reads_base, progress))
    )
    source = without_frozen_base(source, model)
    writer.check(
        [*hints.paths, *source.checkpoint.paths, *(model.checkpoint.paths if model else ())]
    )

    is_copied = source.dialect == to == "peft" and alpha is None and _stays(source, writer)
    is_copied = is_copied and not (model and needs_renaming(source, model))
    if not is_copied or only is not None or skip is not None:
        options = ConvertOptions(
            schedule,
            selection,
            fan_in_fan_out,
            writer.reduces,
            writer.is_one_file,
            keeps_dora=not writer.reduces,
        )
        result = convert_adapters([(source, 1.0)], model, options, target)
        is_copied = is_copied and not result.skipped
    if is_copied:
        if model:
            require_fitting(model, source, fan_in_fan_out, "--skip")
        warnings = [] if model else outdated_name_warnings(source)
        result = writer.mirrored(source, [*warnings, *selection.warnings()])
    return ConvertReport(
        adapter=source.label,
        dialect=source.dialect,
        to=to,
        size_before_bytes=source.checkpoint.size_bytes,
        skipped=tuple(result.skipped),
        **writer.write(result),
    )


def _stays(source: Adapter, writer: AdapterWriter) -> bool:
    """A PEFT folder keeps its own config, which can say more than one that is written anew."""
    is_rebased = any(m.initial or (m.magnitude and writer.reduces) for m in source.modules)
    is_scaled = all(module.scale.value is not None for module in source.modules)
    return is_scaled and not is_rebased and not source.unsupported_reason
