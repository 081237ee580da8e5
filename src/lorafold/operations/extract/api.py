"""`lorafold.extract`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from lorafold.adapters.adapter import Adapter, TrainingInfo
from lorafold.adapters.builder import AdapterBuilder
from lorafold.architectures.core.detection import DetectedLayout
from lorafold.converting.conversion import ConvertedAdapter
from lorafold.converting.renaming import Renamer
from lorafold.deferred import torch
from lorafold.dialects.peft.memory_names import is_llama_style, unchecked_warnings
from lorafold.dialects.peft.writing import is_for_diffusers, write_named
from lorafold.dialects.single_file.binding import require_known_qkv_order
from lorafold.dialects.writing import output_dialect_named
from lorafold.errors import MismatchError, OutputError, UnsupportedError, UsageError
from lorafold.execution.journal import JournalRecord
from lorafold.execution.runner import JournalCodec
from lorafold.execution.runs import Job
from lorafold.matching.selection import Patterns, Selection
from lorafold.models.model import Model
from lorafold.models.opening import open_model
from lorafold.operations.calls import operation
from lorafold.operations.extract.differences import Difference, differences
from lorafold.operations.extract.models import ModelPair, in_memory, with_ties
from lorafold.operations.extract.report import ExtractReport, Omission, option_warnings, warnings_of
from lorafold.operations.extract.settings import carried_files, settings_warnings
from lorafold.operations.extract.sorting import DifferenceClassifier
from lorafold.operations.writing import AdapterWriter
from lorafold.quantisation.schemes import refuse_quantised
from lorafold.resizing.sizing import RankTarget
from lorafold.storage.files import File
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.sources import Source
from lorafold.wording import size_text, some

_Value = TypeVar("_Value")
_TASKS = {"ForCausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM"}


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
    rank_target = RankTarget.parse(rank, conv_rank, max_size, max_error, rule)
    if rank_target == RankTarget():
        raise UsageError("say how large: give --rank, --max-size, --max-error or --rule")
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
    asked, selection = None if to is None else output_dialect_named(to), Selection(only, skip)
    writer.check(())
    old, new = (open_model(source, HubAccess(progress=progress)) for source in (base, tuned))
    for model in (old, new):
        refuse_quantised(model)
        writer.check(model.checkpoint.paths)
    if old.is_interleaved or new.is_interleaved:
        raise UnsupportedError(
            "llama.cpp reorders the rows of these models; use the safetensors ones"
        )
    require_known_qkv_order(old, new)
    target = asked or output_dialect_named(_usual_dialect(new, writer.is_one_file))
    is_for_transformers = target.name == "peft" and not _is_diffusion_model(new)
    models = with_ties(in_memory(old, new) if is_for_transformers else ModelPair(old, new))
    paired, missing = differences(models.base, models.tuned, models.ignored)
    if resume and not writer.destination and not dry_run:
        raise UsageError("--resume needs an output on the disk")
    plan = [
        rank_target,
        pad,
        target.name,
        only,
        skip,
        fan_in_fan_out,
        writer.dtype,
        seed,
        writer.device,
    ]
    with Job(writer.runner, ray, resume).started(
        [old.checkpoint, new.checkpoint],
        None if dry_run else writer.destination,
        [*plan, old.config, new.config],
    ) as (runner, claimed):
        writer = replace(writer, destination=claimed or writer.destination, runner=runner)
        classifier = DifferenceClassifier(models, target, selection, fan_in_fan_out)
        files = carried_files(new) if target.replaces and output is not None else {}
        notes = list(settings_warnings(old, new, files))
        report = _extracted(classifier, paired, writer, files, new.checkpoint.left_out(None))
    notes += [
        *option_warnings(report, rank_target, classifier),
        *warnings_of(report, missing, models),
    ]
    return replace(report, warnings=(*report.warnings, *notes))


def _extracted(
    classifier: DifferenceClassifier,
    paired: Sequence[Difference],
    writer: AdapterWriter,
    files: dict[str, File],
    left_out: Sequence[str],
) -> ExtractReport:
    old, new, target = classifier.models.base, classifier.tuned, classifier.target
    runner = writer.runner.at("Comparing")

    def measured(
        measure: Callable[[Difference], _Value], items: Sequence[Difference]
    ) -> list[_Value]:
        keys = [f"{measure.__name__} {item.name}" for item in items]
        memo = JournalCodec[_Value](keys, JournalRecord, lambda record: record.value)
        return runner.map(measure, items, lambda item: item.tuned.size_bytes, memo=memo)

    zero = measured(Difference.is_zero, paired)
    if all(zero):
        raise MismatchError(f"{new.label} has the same weights as {old.label}")
    classifier.sort([difference for difference, same in zip(paired, zero, strict=True) if not same])
    if not classifier.changes:
        names = some([difference.name for difference in classifier.omitted])
        raise MismatchError(f"--to {target.name}, --only and --skip leave none of {names}")
    adapter, warnings = _adapter(classifier)
    norms = measured(Difference.norm, [*classifier.omitted, *classifier.carried])
    rounding = [
        difference.rounding(writer.dtype, is_added=not target.replaces and not difference.is_new)
        for difference in classifier.carried
    ]

    _require_within_size(adapter, writer)
    fields = writer.write(ConvertedAdapter(adapter, warnings, (), left_out, files))
    whole = math.hypot(*norms, *(module.norm for module in fields["modules"])) or 1.0
    omitted = [Omission(d.name, n / whole) for d, n in zip(classifier.omitted, norms, strict=False)]
    losses = [*(module.norm * module.error for module in fields["modules"]), *rounding]
    errors = [loss / whole for loss in losses]
    return ExtractReport(
        base=old.label,
        tuned=new.label,
        to=target.name,
        unchanged_tensors=sum(zero),
        omitted=tuple(omitted),
        total_error=math.hypot(*errors, *(omission.error for omission in omitted)),
        **fields,
    )


def _adapter(classifier: DifferenceClassifier) -> tuple[Adapter, list[str]]:
    """Returns the adapter with its factors still to be made, and warnings about its names."""
    models, target, label = classifier.models, classifier.target, classifier.tuned.label
    training = _training(models.base, models.tuned, classifier.saved_modules)
    builder = AdapterBuilder(
        label, target.name, classifier.detected.name_table, True, training, base=models.base
    )
    if models.skeleton:
        return write_named(classifier.changes, builder, models.skeleton), []
    renamer = Renamer(label, classifier.detected, target, has_base=True)
    changes = renamer.spelled(renamer.split(classifier.changes))
    warnings = list(renamer.warnings())
    if target.name != "peft":
        return target.write(changes, builder), warnings
    if models.unchecked and (models.tuned.model_type or not is_for_diffusers(changes, builder)):
        names = [change.name for change in changes]
        # A state dict comes from a model in memory. With no config, Llama's names are enough.
        is_trusted = not models.tuned.checkpoint.location
        is_trusted = is_trusted or (not models.tuned.model_type and is_llama_style(names))
        warnings += unchecked_warnings(names, models.unchecked, is_trusted)
    return write_named(changes, builder, None), warnings


def _require_within_size(adapter: Adapter, writer: AdapterWriter) -> None:
    """With no factors, there is no rank that --max-size could lower."""
    limit_bytes = writer.rank_target.max_size_bytes
    if not limit_bytes or any("up" in module.tensors for module in adapter.modules):
        return
    if writer.output_options(adapter, {}).plan({}).size_bytes > limit_bytes:
        raise OutputError(
            f"{adapter.label} changes only tensors that are stored whole, which take more than "
            f"--max-size {size_text(limit_bytes)}; leave some out with --skip"
        )


def _is_diffusion_model(model: Model) -> bool:
    is_named_so = model.is_pipeline or "_class_name" in model.config
    return not model.model_type and bool(is_named_so or DetectedLayout.of(model.weights).name_table)


def _usual_dialect(tuned: Model, is_one_file: bool) -> str:
    name_table = DetectedLayout.of(tuned.weights).name_table
    if name_table or tuned.is_pipeline:
        return "kohya" if is_one_file else "diffusers"
    return "peft"


def _training(base: Model, tuned: Model, saved_modules: Sequence[str]) -> TrainingInfo:
    task = next((task for end, task in _TASKS.items() if tuned.architecture.endswith(end)), None)
    return TrainingInfo(
        base=base.label if base.checkpoint.is_folder else None,
        task=task,
        model_class=None if task else tuned.architecture or None,
        saved_modules=tuple(dict.fromkeys(saved_modules)),
    )
