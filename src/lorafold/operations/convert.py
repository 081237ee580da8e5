"""Defines `lorafold.convert`, which writes an adapter in another dialect, and its report."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.files import ConfigSource
from lorafold.adapters.output_dialects import OutputDialect
from lorafold.calibration.settings import CalibrationOptions, TextSource
from lorafold.converting.baking import has_strength, unscaled_warnings
from lorafold.converting.conversion import ConvertedAdapter, convert_adapters
from lorafold.converting.inferred_base import BaseRequiredError
from lorafold.converting.options import ConvertOptions
from lorafold.deferred import torch
from lorafold.dialects.peft.memory_names import needs_renaming, outdated_name_warnings
from lorafold.dialects.writing import output_dialect_named
from lorafold.errors import UsageError
from lorafold.execution.options import OutputRequest, RunOptions
from lorafold.matching.parts import is_fused_otherwise
from lorafold.matching.schedules import Schedule
from lorafold.matching.selection import Patterns, Selection
from lorafold.merging.base_weights import require_fitting
from lorafold.models.model import Model
from lorafold.operations.calls import operation
from lorafold.operations.each.api import writes_each
from lorafold.operations.evaluating import Evaluation
from lorafold.operations.evaluating_adapters import AdapterEvaluator, open_base_for, write_evaluated
from lorafold.operations.inputs import open_one_adapter, parse_hints
from lorafold.operations.named_adapters import OneAdapter
from lorafold.operations.named_bases import named_base_if_any, required_base
from lorafold.operations.tables import NEEDS_BASE, SavedTable, TableSettler, highest_rank
from lorafold.operations.writing import AdapterWriter, WrittenAdapter
from lorafold.resizing.modules import resize_modules_of
from lorafold.resizing.sizing import RankTarget
from lorafold.serving import vllm
from lorafold.serving.vllm import Serving, VllmCheck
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
    strength: float = 1.0  # the adapter's own, which is baked into the result
    tables: tuple[SavedTable, ...] = ()
    serving: Serving | None = None  # with `for_`
    evaluation: Evaluation | None = None  # against the base with the original adapter


@writes_each
@operation
def convert(
    adapter: OneAdapter,
    output: str | os.PathLike[str] | None = None,
    *,
    to: str,
    for_: str | None = None,
    base: Source | None = None,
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
    evaluate: TextSource | None = None,
    window_tokens: int = 256,
    tokenizer: str | os.PathLike[str] | None = None,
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

    `adapter` may be `(adapter, strength)`, which bakes the strength in. With a size option, LoHa,
    LoKr and DoRA become plain LoRA. `for_="vllm"` gives an adapter that vLLM loads, or raises an
    error that names the parts that it cannot serve. With no `output`, the report carries the
    tensors, and the config or metadata that go with them. The other options are those of the
    command line.

    With `each=True`, `adapter` is a folder of adapters, `output` mirrors its tree, and the result
    is an `EachReport`, which names the adapters that failed.

    Raises `LorafoldError`, and then leaves no output.
    """
    target, settler = output_dialect_named(to), TableSettler(tables)
    rank_target = RankTarget.parse(rank, conv_rank, max_size, max_error, rule)
    _require_compatible(to, for_, tables, rank_target)
    request = OutputRequest.parse(
        output, dtype=dtype, force=force, dry_run=dry_run, is_adapter=True
    )
    run = RunOptions.parse(device=device, workers=workers, progress=progress)
    schedule = Schedule.parse(strength, alpha, depth_by, block_weights)
    texts = CalibrationOptions.for_evaluation(evaluate, tokenizer, window_tokens, device)
    hints = parse_hints(config, fused_parts, initial, qkv_order)

    opened = open_one_adapter(adapter, HubAccess(progress=progress), hints)
    model, [(source, own_strength)] = open_base_for(texts, base, [opened], hints, request, progress)
    if for_:
        vllm.require_language_model(source)
        rank_target, pad = _rank_target_for_vllm(source, rank_target), True
    writer = AdapterWriter(
        rank_target=rank_target, request=request, run=run, pad=pad, seed=seed, tables=tables
    )
    options = ConvertOptions(
        schedule=schedule,
        selection=Selection(only, skip),
        fan_in_fan_out=fan_in_fan_out,
        reduces=writer.reduces,
        is_one_file=request.is_file,
        spill=writer.spill,
        keeps_dora=not writer.reduces and not has_strength(schedule.of(source), own_strength),
    )
    evaluator = AdapterEvaluator.of_adapters(
        texts, model, [(source, own_strength)], options, progress
    )
    job = _Conversion(
        source=source,
        strength=own_strength,
        options=options,
        target=target,
        writer=writer,
        settler=settler,
        selects=only is not None or skip is not None,
        is_for_vllm=bool(for_),
    )
    result, known_base = job.planned(model)
    check = VllmCheck(result.adapter, known_base) if for_ else None
    if check:
        modules = resize_modules_of(result.adapter)
        highest = (
            rank_target.highest(modules).values() if writer.reduces else (m.rank for m in modules)
        )
        servable = check.servable(max(highest, default=0))
        result = replace(result, adapter=servable, warnings=[*result.warnings, *check.warnings()])
    written, evaluation = write_evaluated(writer, result, evaluator)
    return ConvertReport(
        **vars(written),
        adapter=source.label,
        dialect=source.dialect,
        to=to,
        size_before_bytes=source.checkpoint.size_bytes,
        skipped=tuple(result.skipped),
        strength=own_strength,
        tables=settler.outcomes(result.adapter, written.modules, known_base is not None),
        serving=check.serving(max(module.rank for module in written.modules)) if check else None,
        evaluation=evaluation,
    )


def _require_compatible(to: str, runtime: str | None, tables: str, asked: RankTarget) -> None:
    """Refuses options that cannot go together."""
    if runtime not in (None, "vllm"):
        raise UsageError(f"--for takes only vllm, not {runtime!r}; for llama.cpp use --to gguf")
    if runtime and to != "peft":
        raise UsageError(f"vLLM loads PEFT folders, so --for vllm goes with --to peft, not {to}")
    if runtime and tables == "keep":
        raise UsageError(
            "vLLM loads no saved embedding or head, so --for vllm cannot go with --tables keep; "
            "leave out --tables"
        )
    if runtime and (asked.rank or 0) > vllm.RANKS[-1]:
        raise UsageError(f"vLLM serves no rank above {vllm.RANKS[-1]}; pass a lower --rank")
    if tables == "reduce" and to != "peft":
        raise UsageError(f"--tables reduce goes with --to peft; convert its result to {to}")


def _rank_target_for_vllm(source: Adapter, asked: RankTarget) -> RankTarget:
    """Keeps ranks within vLLM's, and supplies one where an update has to become plain LoRA.

    That one is the size of the slot that the adapter would take in the server anyway.
    """
    if asked.rank or asked.needs_spectra:
        return replace(asked, rank=asked.rank or vllm.RANKS[-1])
    is_plain = not any(m.dora or m.is_of_other_method for m in source.modules)
    return asked if is_plain else replace(asked, rank=vllm.rank_limit(highest_rank(source)))


@dataclass(frozen=True, kw_only=True)
class _Conversion:
    """One adapter, with all that decides what it is converted into."""

    source: Adapter
    strength: float
    options: ConvertOptions
    target: OutputDialect
    writer: AdapterWriter
    settler: TableSettler
    selects: bool  # whether `--only` or `--skip` was given
    is_for_vllm: bool

    def planned(self, given: Model | None) -> tuple[ConvertedAdapter, Model | None]:
        """Returns the adapter to write, with its factors still to be computed, and any base.

        With no base `given`, the one that the adapter names is opened if it makes a difference.
        """
        source, settler, known = self.source, self.settler, given
        where = self.writer.request, self.writer.run.runner.progress
        matches_on_it = self.is_for_vllm or self.options.schedule.of(source).varies
        if not known and settler.needs_base(source):
            known = required_base(source, f"{source.label}: {NEEDS_BASE}", *where)
        elif not known and (matches_on_it or settler.wants_base(source)):
            known = named_base_if_any(source, *where)
        model = known if matches_on_it else given
        lean = settler.without_unchanged(source, known, any_tensor=self.is_for_vllm)
        try:
            result = self._converted(lean, model)
        except BaseRequiredError as error:
            if model:
                raise
            known = known or required_base(source, str(error), *where)
            result = self._converted(lean, known)
        reduced = settler.reduced(result.adapter, known, self._table_rank(result.adapter))
        warnings = [*result.warnings, *(unscaled_warnings(result.adapter) * self._has_strength)]
        return replace(result, adapter=reduced, warnings=warnings), known

    @property
    def _has_strength(self) -> bool:
        return has_strength(self.options.schedule.of(self.source), self.strength)

    def _table_rank(self, adapter: Adapter) -> int | None:
        """Returns the rank of reduced tables, or None if the size options choose it."""
        if self.writer.rank_target.rank or self.writer.rank_target.needs_spectra:
            return None
        return vllm.rank_limit(highest_rank(adapter)) if self.is_for_vllm else highest_rank(adapter)

    def _converted(self, source: Adapter, model: Model | None) -> ConvertedAdapter:
        """Returns the adapter in the target dialect.

        From PEFT to PEFT it keeps its own config, which can say more than one that is written anew,
        unless a name, a scale or the set of modules changes.
        """
        options = self.options
        is_copied = source.dialect == self.target.name == "peft" and not self._has_strength
        is_copied = is_copied and options.schedule.of(source).alpha is None
        is_copied = is_copied and _config_still_holds(source, self.writer)
        # Only a config that is written anew is sure to have the experts as vLLM reads them.
        is_copied = is_copied and not (self.is_for_vllm and any(m.experts for m in source.modules))
        is_copied = is_copied and not (
            model and (is_fused_otherwise(source, model) or needs_renaming(source, model))
        )
        if self.selects or not is_copied:
            result = convert_adapters([(source, self.strength)], model, options, self.target)
            if result.skipped or not is_copied:
                return result
        if model:
            require_fitting(model, source, options.fan_in_fan_out, "--skip")
        warnings = [] if model else outdated_name_warnings(source)
        return self.writer.mirrored(source, [*warnings, *options.selection.warnings()])


def _config_still_holds(source: Adapter, writer: AdapterWriter) -> bool:
    """Tells whether the adapter's own config describes the result too, with every scale known."""
    is_rebased = any(
        m.transform_without_dora.needs_base or (writer.reduces and (m.dora or m.is_of_other_method))
        for m in source.modules
    )
    is_scaled = all(module.scale.value is not None for module in source.modules)
    return is_scaled and not is_rebased and not source.unsupported_reason
