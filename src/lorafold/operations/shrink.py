"""Defines `lorafold.shrink`, which narrows a model, and its report."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorafold.adapters.files import PlainConfig
from lorafold.architectures.core.widths import Widths
from lorafold.calibration.session import CalibrationSession, CalibrationSource
from lorafold.calibration.settings import CalibrationOptions, TextSource
from lorafold.deferred import torch
from lorafold.dialects.whole_models import naming_an_adapter
from lorafold.execution.options import OutputRequest
from lorafold.execution.outputs import write_memory
from lorafold.execution.runner import Runner
from lorafold.execution.tasks import copies
from lorafold.execution.threads import worker_count
from lorafold.models.model import updated
from lorafold.operations.calls import operation
from lorafold.operations.reports import Report, unreported
from lorafold.shrinking.healing.healer import Healer, Healing
from lorafold.shrinking.healing.settings import HealingOptions
from lorafold.shrinking.output import ShrinkOutput
from lorafold.shrinking.planning import ShrinkPlan, plan_shrink
from lorafold.shrinking.sizes import parse_request
from lorafold.shrinking.sources import ShrinkSource, open_shrink_source
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.sources import Source


@dataclass(frozen=True, kw_only=True)
class ShrinkReport(Report):
    """The report of `shrink`: the model's widths, size and perplexity, before and after."""

    model: str
    architecture: str
    method: str
    refit: bool
    output: str | None
    config_file: str | None  # written beside an output that is one file
    dry_run: bool
    widths_before: Widths
    widths: Widths
    parameters_before: int
    parameters: int
    size_before_bytes: int  # of the tensors
    size_bytes: int
    calibration: tuple[CalibrationSource, ...]
    perplexity_before: float | None
    perplexity: float | None
    healing: Healing | None = None
    config_changes: Mapping[str, object]
    left_out: tuple[str, ...]
    config: Mapping[str, Any] = unreported()
    tensors: Mapping[str, torch.Tensor] | None = unreported()


@operation
def shrink(
    model: Source,
    output: str | os.PathLike[str] | None = None,
    *,
    hidden: int | None = None,
    mlp: int | None = None,
    heads: int | None = None,
    method: str | None = None,
    calibrate: TextSource | Iterable[TextSource] | None = None,
    evaluate: TextSource | None = None,
    refit: bool = True,
    heal: int | str | None = None,
    heal_by: str = "auto",
    windows: int = 32,
    window_tokens: int = 256,
    config: PlainConfig | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device = "auto",
    workers: int | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> ShrinkReport:
    """Narrows a model, and writes weights and a config that the stock library loads.

    `model` may be a folder, a pipeline, a Hub reference, or a file or state dict with `config`.
    `calibrate` is one path or several, of text or JSON Lines. `heal` is a number of training steps,
    or "auto". With no `output`, the report carries the tensors and the config. The other options
    are those of the command line.

    Raises `LorafoldError`, and then leaves no output.
    """
    sizes = parse_request(hidden, mlp, heads)
    request = OutputRequest.parse(output, dtype=dtype, force=force, dry_run=dry_run)
    healing = HealingOptions.parse(heal, heal_by)
    texts = CalibrationOptions.parse(
        calibrate=calibrate,
        evaluate=evaluate,
        tokenizer=tokenizer,
        windows=windows,
        window_tokens=window_tokens,
        device=device,
        generates=bool(healing),
    )
    runner = Runner(progress=progress, workers=worker_count(workers)).at("Shrinking")
    if isinstance(model, str | os.PathLike):
        request.check([Path(model), *texts.paths])

    access = HubAccess(download=_reads_weights(request, texts), progress=progress)
    remedy = "make an adapter smaller with `lorafold resize`, or merge it and shrink the result"
    with naming_an_adapter(model, remedy):
        source = open_shrink_source(model, config, access)
    plan = plan_shrink(source, sizes, method, texts, refit, request.dtype)
    store = _checked_output(source, plan, request, texts)
    outcome = _narrow(
        source, plan, store, request=request, texts=texts, healing=healing, runner=runner
    )
    return _report(source, plan, store, outcome, request)


@dataclass(frozen=True, kw_only=True)
class _ShrinkOutcome:
    """The measurements of a run of `shrink`, and its tensors if they stay in memory."""

    session: CalibrationSession
    perplexity_before: float | None
    perplexity: float | None
    healing: Healing | None
    tensors: Mapping[str, torch.Tensor] | None


def _reads_weights(request: OutputRequest, texts: CalibrationOptions) -> bool:
    return not request.dry_run or texts.evaluate is not None


def _new_config(source: ShrinkSource, plan: ShrinkPlan) -> dict[str, Any]:
    return updated(source.model.config, plan.config_changes)


def _checked_output(
    source: ShrinkSource, plan: ShrinkPlan, request: OutputRequest, texts: CalibrationOptions
) -> ShrinkOutput | None:
    """Lays out the output, if there is one. Refuses it if it costs an input, or lacks room."""
    if not request.destination:
        return None
    changes_output = plan.widths.hidden < source.width_table.widths.hidden or plan.rotates_stream
    store = ShrinkOutput(source, request.destination, _new_config(source, plan), changes_output)
    store.check(texts.paths)
    if not request.dry_run:
        store.check_space(plan.specs)
    return store


def _narrow(
    source: ShrinkSource,
    plan: ShrinkPlan,
    store: ShrinkOutput | None,
    *,
    request: OutputRequest,
    texts: CalibrationOptions,
    healing: HealingOptions | None,
    runner: Runner,
) -> _ShrinkOutcome:
    """Computes the narrower tensors, evaluates the model before and after, and writes them.

    Even a dry run reads the texts and the tokenizer, so that it finds their faults.
    """
    session = CalibrationSession(source, texts, runner.progress, source.config_location)
    computes, config = _reads_weights(request, texts), _new_config(source, plan)
    healer = Healer(plan, session, healing) if healing else None
    in_memory = before = after = healed = None
    runs_text = texts.paths or healer
    with session.started(request.path if computes else None) if runs_text else nullcontext():
        if computes:
            original = {name: part.tensor for name, part in source.parts.items()}
            before = session.perplexity("Evaluating the original", original, source.model.config)
            tensors, healed = healer.healed(config) if healer else (plan.tensors(session), None)
            after = session.perplexity("Evaluating the result", tensors, config)
        if request.is_in_memory:
            _, in_memory = write_memory(plan.specs, lambda n: copies(n, tensors[n]), runner)
        elif store and not request.dry_run:
            store.write(tensors, runner)
    return _ShrinkOutcome(
        session=session,
        perplexity_before=before,
        perplexity=after,
        healing=healed,
        tensors=in_memory,
    )


def _report(
    source: ShrinkSource,
    plan: ShrinkPlan,
    store: ShrinkOutput | None,
    outcome: _ShrinkOutcome,
    request: OutputRequest,
) -> ShrinkReport:
    config_file = store.config_destination if store else None
    parts, session = source.parts, outcome.session
    counted = parts.keys() - [name for name in source.tied if name in parts][1:]  # a tie, once
    return ShrinkReport(
        model=source.pipeline.label if source.pipeline else source.model.label,
        architecture=source.width_table.name,
        method=plan.method,
        refit=plan.refits,
        output=request.label,
        config_file=config_file.label if config_file else None,
        dry_run=request.dry_run,
        widths_before=source.width_table.widths,
        widths=plan.widths,
        parameters_before=sum(parts[name].tensor.count for name in counted),
        parameters=sum(plan.specs[name].count for name in counted),
        size_before_bytes=sum(tensor.size_bytes for tensor in source.model.weights.values()),
        size_bytes=sum(spec.size_bytes for spec in plan.specs.values()),
        calibration=session.sources,
        perplexity_before=outcome.perplexity_before,
        perplexity=outcome.perplexity,
        healing=outcome.healing,
        config_changes=plan.config_changes,
        left_out=(*source.obsolete, *(store.left_out() if store else [])),
        warnings=(
            *session.warnings,
            *plan.warnings(session.options.generates),
            *(store.warnings() if store else ()),
        ),
        config=_new_config(source, plan),
        tensors=outcome.tensors,
    )
