"""`lorafold.shrink`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorafold.adapters.files import ConfigSource
from lorafold.architectures.core.widths import Widths
from lorafold.calibration.session import CalibrationSession, CalibrationSource
from lorafold.calibration.settings import CalibrationOptions, TextSource
from lorafold.deferred import torch
from lorafold.execution.outputs import write_memory
from lorafold.execution.runner import Runner
from lorafold.execution.staging import Destination
from lorafold.execution.tasks import copies
from lorafold.execution.threads import worker_count
from lorafold.models.model import updated
from lorafold.operations.calls import operation
from lorafold.operations.reports import Report, unreported
from lorafold.quantisation.rounding import parse_dtype
from lorafold.shrinking.output import ShrinkOutput
from lorafold.shrinking.planning import plan_shrink
from lorafold.shrinking.sizes import parse_request
from lorafold.shrinking.sources import open_shrink_source
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.sources import Source


@dataclass(frozen=True, kw_only=True)
class ShrinkReport(Report):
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
    windows: int = 32,
    window_tokens: int = 256,
    config: ConfigSource | None = None,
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
    `calibrate` is one path or several, of text or JSON Lines. With no `output`, the report carries
    the tensors and the config. The other options are those of the command line.

    Raises `LorafoldError`, and then leaves no output.
    """
    request, new_dtype = parse_request(hidden, mlp, heads), parse_dtype(dtype)
    settings = CalibrationOptions.parse(
        calibrate, evaluate, tokenizer, windows, window_tokens, device
    )
    destination = None if output is None else Destination.of(output, force)
    runner = Runner(progress, worker_count(workers)).at("Shrinking")
    if destination and isinstance(model, str | os.PathLike):
        destination.check([Path(model), *settings.paths])
    computes = not dry_run or evaluate is not None
    source = open_shrink_source(model, config, HubAccess(download=computes, progress=progress))
    plan = plan_shrink(source, request, method, settings, refit, new_dtype)
    old, specs = source.architecture.widths, plan.specs
    new_config, store = updated(source.model.config, plan.config_changes), None
    if destination:
        store = ShrinkOutput(
            source, destination, new_config, plan.widths.hidden < old.hidden or plan.turns
        )
        store.check(settings.paths)
        if not dry_run:
            store.check_space(specs)

    before = {name: part.tensor for name, part in source.parts.items()}
    session = CalibrationSession(source, settings, progress, source.config_location)
    results = score_before = score = None
    # Even a dry run tries the texts and the tokenizer.
    near = destination.path if destination and computes else None
    with session.started(near) if settings.paths else nullcontext():
        if computes:
            score_before = session.perplexity(
                "Evaluating the original", before, source.model.config
            )
            tensors = plan.tensors(session)
            score = session.perplexity("Evaluating the result", tensors, new_config)
        if store and not dry_run:
            store.write(tensors, runner)
        elif not dry_run:
            _, results = write_memory(specs, lambda name: copies(name, tensors[name]), runner)

    config_file = store.config_destination if store else None
    counted = before.keys() - [name for name in source.tied if name in before][1:]
    return ShrinkReport(
        model=source.pipeline.label if source.pipeline else source.model.label,
        architecture=source.architecture.name,
        method=plan.method,
        refit=plan.refits,
        output=destination.label if destination else None,
        config_file=config_file.label if config_file else None,
        dry_run=dry_run,
        widths_before=old,
        widths=plan.widths,
        parameters_before=sum(before[name].count for name in counted),
        parameters=sum(specs[name].count for name in counted),
        size_before_bytes=sum(tensor.size_bytes for tensor in source.model.weights.values()),
        size_bytes=sum(spec.size_bytes for spec in specs.values()),
        calibration=session.sources,
        perplexity_before=score_before,
        perplexity=score,
        config_changes=plan.config_changes,
        left_out=(*source.obsolete, *(store.left_out() if store else [])),
        warnings=(*session.warnings, *plan.warnings(), *(store.warnings() if store else ())),
        config=new_config,
        tensors=results,
    )
