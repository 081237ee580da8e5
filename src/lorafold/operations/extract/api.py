"""`lorafold.extract`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from lorafold.adapters.adapter import Training
from lorafold.adapters.sheets import Sheet
from lorafold.adapters.writing import target_named
from lorafold.deferred import torch
from lorafold.errors import MismatchError, UnsupportedError, UsageError
from lorafold.execution.journal import Record
from lorafold.execution.runner import Memo
from lorafold.execution.runs import Run
from lorafold.layouts.diffusion.families import Survey
from lorafold.matching.selection import Patterns, Selection
from lorafold.operations.extract.differences import Difference, differences
from lorafold.operations.extract.report import ExtractReport, Omission, warnings_of
from lorafold.operations.extract.sorting import Sorting
from lorafold.operations.writing import Writer
from lorafold.reducing.sizing import Sizing
from lorafold.rewriting.adapters import Rewritten
from lorafold.rewriting.respelling import Respelling
from lorafold.storage.hub import Access, Progress
from lorafold.storage.sources import Source
from lorafold.weights.models import Model
from lorafold.weights.opening import open_model
from lorafold.weights.quantised import refuse_quantised
from lorafold.weights.tokenizers import tokenizer_files
from lorafold.wording import some

_Value = TypeVar("_Value")
_TASKS = {"ForCausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM"}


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
    sizing = Sizing.parse(rank, conv_rank, max_size, max_error, rule)
    if sizing == Sizing():
        raise UsageError("say how large: give --rank, --max-size, --max-error or --rule")
    writer = Writer.of(
        sizing,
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
    asked, selection = None if to is None else target_named(to), Selection(only, skip)
    writer.check(())
    old, new = (open_model(source, Access(progress=progress)) for source in (base, tuned))
    for model in (old, new):
        refuse_quantised(model)
        writer.check(model.checkpoint.paths)
    if old.is_interleaved or new.is_interleaved:
        raise UnsupportedError(
            "llama.cpp reorders the rows of these models; use the safetensors ones"
        )
    target = asked or target_named(_usual_dialect(new, writer.is_one_file))
    paired, missing = differences(old, new)
    if resume and not writer.destination and not dry_run:
        raise UsageError("--resume needs an output on the disk")
    plan = [sizing, pad, target.name, only, skip, fan_in_fan_out, writer.dtype, seed, writer.device]
    with Run(writer.runner, ray, resume).started(
        [old.checkpoint, new.checkpoint],
        None if dry_run else writer.destination,
        [*plan, old.config, new.config],
    ) as (runner, claimed):
        writer = replace(writer, destination=claimed or writer.destination, runner=runner)
        report = _extracted(old, Sorting(new, target, selection, fan_in_fan_out), paired, writer)
    return replace(report, warnings=(*report.warnings, *warnings_of(report, missing, old, new)))


def _extracted(
    old: Model, sorting: Sorting, paired: Sequence[Difference], writer: Writer
) -> ExtractReport:
    new, target = sorting.tuned, sorting.target
    runner = writer.runner.at("Comparing")

    def measured(
        measure: Callable[[Difference], _Value], items: Sequence[Difference]
    ) -> list[_Value]:
        keys = [f"{measure.__name__} {item.name}" for item in items]
        memo = Memo[_Value](keys, Record, lambda record: record.value)
        return runner.map(measure, items, lambda item: item.tuned.size_bytes, memo=memo)

    zero = measured(Difference.is_zero, paired)
    if all(zero):
        raise MismatchError(f"{new.label} has the same weights as {old.label}")
    sorting.sort([difference for difference, same in zip(paired, zero, strict=True) if not same])
    if not sorting.changes:
        names = some([difference.name for difference in sorting.omitted])
        raise MismatchError(f"--to {target.name}, --only and --skip leave none of {names}")
    respelling = Respelling(new.label, sorting.survey, target, has_base=True)
    training = _training(old, new, sorting.saved_modules)
    sheet = Sheet(new.label, target.name, sorting.survey.naming, True, training, base=old)
    adapter = target.write(respelling.spelled(respelling.split(sorting.changes)), sheet)
    others = [*sorting.omitted, *sorting.carried]
    norms = measured(Difference.norm, others)

    files = tokenizer_files(new.checkpoint) if target.replaces else {}
    left_out = new.checkpoint.left_out(None)
    fields = writer.write(Rewritten(adapter, list(respelling.warnings()), (), left_out, files))
    whole = math.hypot(*norms, *(module.norm for module in fields["modules"])) or 1.0
    omitted = [Omission(d.name, n / whole) for d, n in zip(sorting.omitted, norms, strict=False)]
    errors = [module.norm * module.error / whole for module in fields["modules"]]
    return ExtractReport(
        base=old.label,
        tuned=new.label,
        to=target.name,
        unchanged_tensors=sum(zero),
        omitted=tuple(omitted),
        total_error=math.hypot(*errors, *(omission.error for omission in omitted)),
        **fields,
    )


def _usual_dialect(tuned: Model, is_one_file: bool) -> str:
    naming = Survey.of(tuned.weights).naming
    if naming or tuned.is_pipeline:
        return "kohya" if is_one_file else "diffusers"
    return "peft"


def _training(base: Model, tuned: Model, saved_modules: Sequence[str]) -> Training:
    task = next((task for end, task in _TASKS.items() if tuned.architecture.endswith(end)), None)
    return Training(
        base=base.label if base.checkpoint.is_folder else None,
        task=task,
        model_class=None if task else tuned.architecture or None,
        saved_modules=tuple(dict.fromkeys(saved_modules)),
    )
