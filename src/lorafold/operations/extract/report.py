"""Defines the report of `extract`, and the warnings about what its adapter cannot hold."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lorafold.dialects.peft.memory_names import has_own_code
from lorafold.operations.calibrating_adapters import AdapterCalibration
from lorafold.operations.evaluating import Evaluation
from lorafold.operations.extract.classifier import DifferenceClassifier
from lorafold.operations.extract.differences import changed_integers
from lorafold.operations.extract.models import ModelPair
from lorafold.operations.writing import WrittenAdapter
from lorafold.resizing.sizing import RankTarget
from lorafold.wording import counted, some


@dataclass(frozen=True)
class Omission:
    """A changed tensor that the extracted adapter does not hold."""

    name: str
    error: float  # the norm of its change, over that of the whole fine-tune's


@dataclass(frozen=True, kw_only=True)
class ExtractReport(WrittenAdapter):
    """The report of `extract`: the written adapter, and how much of the fine-tune it lacks."""

    base: str
    tuned: str
    to: str
    unchanged_tensors: int
    omitted: tuple[Omission, ...]  # changed tensors that the adapter does not hold
    total_error: float  # of the whole change: low-rank, carried and omitted
    evaluation: Evaluation | None = None  # against the fine-tune
    calibration: AdapterCalibration | None = None


def option_warnings(
    report: ExtractReport, rank_target: RankTarget, classifier: DifferenceClassifier
) -> Iterator[str]:
    """Names the options that had no effect, or not all of it."""
    yield from classifier.selection.warnings()
    if classifier.overruled:
        flag = "--fan-in-fan-out" if classifier.fan_in_fan_out else "--no-fan-in-fan-out"
        yield (
            f"{flag} has no effect on {some(classifier.overruled)}, which the model's class stores "
            "the other way round"
        )
    if (
        rank_target.max_error is not None
        and report.error <= rank_target.max_error < report.total_error
    ):
        yield (
            f"--max-error bounds only the low-rank modules; with what is omitted or rounded, the "
            f"error is {report.total_error:.3g}"
        )


def loss_warnings(
    report: ExtractReport, missing: Sequence[str], models: ModelPair
) -> Iterator[str]:
    """Names the changes that the adapter lacks, or that its loader may not apply."""
    if omitted := report.omitted:
        worst = sorted(omitted, key=lambda omission: -omission.error)
        yield (
            f"the adapter lacks the change of {counted(len(omitted), 'tensor')} "
            f"({some([omission.name for omission in worst])}), which is "
            f"{math.hypot(*(omission.error for omission in omitted)):.1%} of the whole change; "
            f"--only or --skip left them out, or --to {report.to} cannot hold them"
        )
    if integers := changed_integers(models.base, models.tuned):
        yield (
            f"{report.tuned} has other whole numbers in {some(integers)}, which the adapter does "
            "not hold; use the fine-tune itself if they matter"
        )
    renamed = [name for name, stored in models.sources.items() if stored != (name,)]
    if models.skeleton and renamed and has_own_code(models.tuned):
        yield (
            f"the adapter has the names of transformers' own {models.skeleton.architecture}, not "
            f"those of the code that {report.tuned} comes with; load the base without "
            "trust_remote_code"
        )
    if missing:
        yield f"{report.tuned} lacks {some(missing)}, which the adapter leaves as in the base"
