"""Defines `lorafold.convert`, which writes an adapter in another dialect, and its report."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.files import ConfigSource
from lorafold.adapters.output_dialects import OutputDialect
from lorafold.converting.conversion import ConvertedAdapter, convert_adapters
from lorafold.converting.locating import ConvertOptions
from lorafold.deferred import torch
from lorafold.dialects.peft.memory_names import needs_renaming, outdated_name_warnings
from lorafold.dialects.reading import open_adapter
from lorafold.dialects.writing import output_dialect_named
from lorafold.execution.options import OutputRequest, RunOptions
from lorafold.matching.parts import is_fused_otherwise
from lorafold.matching.schedules import Schedule
from lorafold.matching.selection import Patterns, Selection
from lorafold.merging.base_weights import require_fitting
from lorafold.models.model import Model
from lorafold.operations.calls import operation
from lorafold.operations.inputs import open_optional_base, parse_hints
from lorafold.operations.writing import AdapterWriter, WrittenAdapter
from lorafold.resizing.sizing import RankTarget
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.sources import Source


@dataclass(frozen=True, kw_only=True)
class ConvertReport(WrittenAdapter):
    """The report of `convert`: the written adapter, and the one that it was converted from."""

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
    target = output_dialect_named(to)
    rank_target = RankTarget.parse(rank, conv_rank, max_size, max_error, rule)
    request = OutputRequest.parse(
        output, dtype=dtype, force=force, dry_run=dry_run, is_adapter=True
    )
    run = RunOptions.parse(device=device, workers=workers, progress=progress)
    writer = AdapterWriter(rank_target=rank_target, request=request, run=run, pad=pad, seed=seed)
    options = ConvertOptions(
        schedule=Schedule.parse(1.0, alpha, depth_by, None),
        selection=Selection(only, skip),
        fan_in_fan_out=fan_in_fan_out,
        reduces=writer.reduces,
        is_one_file=request.is_file,
        keeps_dora=not writer.reduces,
    )
    hints = parse_hints(config, fused_parts, initial, qkv_order)

    source = open_adapter(adapter, HubAccess(progress=progress), hints)
    model, [(source, _)] = open_optional_base(base, [(source, 1.0)], hints, request, progress)
    selects = only is not None or skip is not None
    result = _converted(source, model, options, target, writer=writer, selects=selects)
    return ConvertReport(
        **vars(writer.write(result)),
        adapter=source.label,
        dialect=source.dialect,
        to=to,
        size_before_bytes=source.checkpoint.size_bytes,
        skipped=tuple(result.skipped),
    )


def _converted(
    source: Adapter,
    model: Model | None,
    options: ConvertOptions,
    target: OutputDialect,
    *,
    writer: AdapterWriter,
    selects: bool,
) -> ConvertedAdapter:
    """Returns the adapter in the target dialect, with its factors still to be computed.

    From PEFT to PEFT it keeps its own config, which can say more than one that is written anew,
    unless a name, a scale or the set of modules changes. `selects` is whether `--only` or `--skip`
    was given.
    """
    is_copied = source.dialect == target.name == "peft" and options.schedule.alpha is None
    is_copied = is_copied and _config_still_holds(source, writer)
    is_copied = is_copied and not (
        model and (is_fused_otherwise(source, model) or needs_renaming(source, model))
    )
    if selects or not is_copied:
        result = convert_adapters([(source, 1.0)], model, options, target)
        if result.skipped or not is_copied:
            return result
    if model:
        require_fitting(model, source, options.fan_in_fan_out, "--skip")
    warnings = [] if model else outdated_name_warnings(source)
    return writer.mirrored(source, [*warnings, *options.selection.warnings()])


def _config_still_holds(source: Adapter, writer: AdapterWriter) -> bool:
    """Tells whether the adapter's own config describes the result too, with every scale known."""
    is_rebased = any(
        m.transform_without_dora.needs_base or (writer.reduces and (m.dora or m.is_of_other_method))
        for m in source.modules
    )
    is_scaled = all(module.scale.value is not None for module in source.modules)
    return is_scaled and not is_rebased and not source.unsupported_reason
