"""Defines `lorafold.extract`, which makes an adapter of the difference between two models."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from lorafold.architectures.core.detection import DetectedLayout
from lorafold.calibration.settings import CalibrationOptions, TextSource
from lorafold.call_log import call_log, took_effect
from lorafold.converting.conversion import ConvertedAdapter
from lorafold.deferred import torch
from lorafold.dialects.single_file.binding import require_known_qkv_order
from lorafold.dialects.whole_models import open_whole_model
from lorafold.dialects.writing import output_dialect_named
from lorafold.errors import MismatchError, UnsupportedError, UsageError
from lorafold.execution.journal import JournalRecord
from lorafold.execution.options import OutputRequest, RunOptions
from lorafold.execution.runner import JournalFormat, Runner
from lorafold.matching.selection import Patterns, Selection
from lorafold.models.model import Model
from lorafold.operations.calls import operation
from lorafold.operations.extract.building import build_adapter
from lorafold.operations.extract.calibrating import TextRuns
from lorafold.operations.extract.classifier import DifferenceClassifier
from lorafold.operations.extract.differences import Difference, differences
from lorafold.operations.extract.models import pair_models
from lorafold.operations.extract.report import (
    ExtractReport,
    Omission,
    loss_warnings,
    option_warnings,
)
from lorafold.operations.extract.settings import carried_files, settings_warnings
from lorafold.operations.writing import AdapterWriter
from lorafold.quantisation.schemes import refuse_quantised
from lorafold.resizing.sizing import RankTarget
from lorafold.storage.files import File
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.sources import Source
from lorafold.wording import some

_Value = TypeVar("_Value")


@operation
def extract(
    base: Source,
    tuned: Source,
    output: str | os.PathLike[str] | None = None,
    *,
    to: str | None = None,
    rank: int | None = None,
    conv_rank: int | None = None,
    max_size: int | str | None = None,
    max_error: float | None = None,
    rule: str | None = None,
    pad: bool = False,
    only: Patterns = None,
    skip: Patterns = None,
    calibrate: TextSource | Iterable[TextSource] | None = None,
    evaluate: TextSource | None = None,
    windows: int = 32,
    window_tokens: int = 256,
    tokenizer: str | os.PathLike[str] | None = None,
    fan_in_fan_out: bool | None = None,
    dtype: str | torch.dtype | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    workers: int | None = None,
    resume: bool = False,
    ray: str | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> ExtractReport:
    """Writes the adapter that turns `base` into `tuned`, as nearly as its size allows.

    Each model may be a file, a folder, a Hub reference or a state dict. With no `output`, the
    report carries the tensors, and the config or metadata that go with them. The other options are
    those of the command line.

    Raises `LorafoldError`, and then leaves no output.
    """
    rank_target = _for_all_layers(RankTarget.parse(rank, conv_rank, max_size, max_error, rule))
    request = OutputRequest.parse(
        output, dtype=dtype, force=force, dry_run=dry_run, is_adapter=True
    )
    run = RunOptions.parse(
        device=device, workers=workers, progress=progress, ray=ray, resume=resume
    )
    writer = AdapterWriter(rank_target=rank_target, request=request, run=run, pad=pad, seed=seed)
    asked, selection = None if to is None else output_dialect_named(to), Selection(only, skip)
    texts = CalibrationOptions.parse(calibrate, evaluate, tokenizer, windows, window_tokens, device)
    if texts.calibrate and rank_target.max_error is not None:
        raise UsageError("--calibrate goes with --rank, --max-size or --rule, not --max-error")

    request.check(texts.paths)  # before a download, which may be long
    old, new = _open_models(base, tuned, request, progress)
    target = asked or output_dialect_named(_usual_dialect(new, request.is_file))
    models = pair_models(old, new, is_for_peft=target.name == "peft")
    paired, missing = differences(models.base, models.tuned, models.ignored)
    text_runs = TextRuns.of(texts, old, new, fan_in_fan_out, progress)
    plan = [target.name, only, skip, fan_in_fan_out, old.config, new.config]
    with writer.started([old.checkpoint, new.checkpoint], plan) as writer:
        classifier = DifferenceClassifier(models, target, selection, fan_in_fan_out)
        files = carried_files(new) if target.replaces and request.destination else {}
        warnings = list(settings_warnings(old, new, files))
        unchanged = _classify(paired, classifier, writer.run.runner)
        report = _write(
            classifier, writer, text_runs, files=files, tuned=new, unchanged_tensors=unchanged
        )
    warnings += option_warnings(report, rank_target, classifier)
    warnings += loss_warnings(report, missing, models)
    return replace(report, warnings=(*report.warnings, *warnings))


def _for_all_layers(asked: RankTarget) -> RankTarget:
    """Returns a target that limits every layer, since factors of full rank outgrow their weight."""
    if asked.rank is not None or asked.needs_spectra:
        return asked
    if asked.conv_rank is None:
        raise UsageError(
            "say how large the adapter may be: give --rank, --max-size, --max-error or --rule"
        )
    took_effect("conv_rank")
    call_log().warnings.append(
        f"--conv-rank is the only size option, so linear layers are also kept to rank "
        f"{asked.conv_rank}; give --rank to set theirs"
    )
    return replace(asked, rank=asked.conv_rank)


def _open_models(
    base: Source, tuned: Source, request: OutputRequest, progress: Progress | None
) -> tuple[Model, Model]:
    """Opens both models, and refuses those whose stored values cannot simply be subtracted."""
    remedy = (
        "extract takes a base and its fine-tuned model. To make an adapter smaller, use "
        "`lorafold resize`"
    )
    access = HubAccess(progress=progress)
    old, new = (open_whole_model(source, access, remedy) for source in (base, tuned))
    for model in (old, new):
        refuse_quantised(model)
        request.check(model.checkpoint.paths)
    if any(model.gguf_layout and model.gguf_layout.has_stacks for model in (old, new)):
        raise UnsupportedError(
            f"{old.label} or {new.label} is a GGUF file with stacked tensors, such as experts, and "
            "does not show how transformers stores them; use the safetensors models"
        )
    require_known_qkv_order(old, new)
    return old, new


def _usual_dialect(tuned: Model, is_one_file: bool) -> str:
    name_table = DetectedLayout.of(tuned.weights).name_table
    if name_table or tuned.is_pipeline:
        return "kohya" if is_one_file else "diffusers"
    return "peft"


def _classify(
    paired: Sequence[Difference], classifier: DifferenceClassifier, runner: Runner
) -> int:
    """Hands the tensors that have changed to the classifier, and returns how many have not."""
    models = classifier.models
    zero = _measure(Difference.is_zero, paired, runner)
    if all(zero):
        raise MismatchError(
            f"{models.tuned.label} has the same weights as {models.base.label}, so there is "
            "nothing to extract; give the base first and its fine-tuned model second"
        )
    classifier.classify([d for d, is_zero in zip(paired, zero, strict=True) if not is_zero])
    if not classifier.changes:
        names = some([difference.name for difference in classifier.omitted])
        dialect = classifier.target.name
        raise MismatchError(
            f"--to {dialect}, --only and --skip leave none of the tensors that changed ({names}); "
            "check the patterns, or choose another format with --to"
        )
    return sum(zero)


def _write(
    classifier: DifferenceClassifier,
    writer: AdapterWriter,
    text_runs: TextRuns,
    *,
    files: dict[str, File],
    tuned: Model,
    unchanged_tensors: int,
) -> ExtractReport:
    """Writes the adapter with `files` beside it, and reports how much of the change it lacks."""
    target, left_out = classifier.target, tuned.checkpoint.left_out(None)
    adapter, warnings = build_adapter(classifier, writer.spill)
    norms = _measure(Difference.norm, [*classifier.omitted, *classifier.carried], writer.run.runner)
    rounding = [
        d.rounding_error(writer.request.dtype, is_added=not target.replaces and not d.is_new)
        for d in classifier.carried
    ]
    converted = ConvertedAdapter(adapter=adapter, warnings=warnings, left_out=left_out, files=files)
    written, evaluation, calibration = text_runs.write(writer, converted)

    whole = math.hypot(*norms, *(module.norm for module in written.modules)) or 1.0
    omitted = [Omission(d.name, n / whole) for d, n in zip(classifier.omitted, norms, strict=False)]
    losses = [*(module.norm * module.error for module in written.modules), *rounding]
    errors = [loss / whole for loss in losses]
    return ExtractReport(
        **vars(written),
        base=classifier.models.base.label,
        tuned=tuned.label,
        to=target.name,
        unchanged_tensors=unchanged_tensors,
        omitted=tuple(omitted),
        total_error=math.hypot(*errors, *(omission.error for omission in omitted)),
        evaluation=evaluation,
        calibration=calibration,
    )


def _measure(
    measure: Callable[[Difference], _Value], items: Sequence[Difference], runner: Runner
) -> list[_Value]:
    """Applies `measure` to each difference in parallel, or takes its result from the journal."""
    keys = [f"{measure.__name__} {item.name}" for item in items]
    saved_as = JournalFormat[_Value](keys, JournalRecord, lambda record: record.value)
    return runner.at("Comparing").map(
        measure, items, lambda d: d.tuned.size_bytes, journal_format=saved_as
    )
