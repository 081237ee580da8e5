"""What an extraction did, and what its adapter cannot hold."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lorafold.adapters.dialects.peft.reading import PREFIX
from lorafold.layouts.transformers import RENAMED_ON_LOADING
from lorafold.operations.extract.differences import changed_settings
from lorafold.operations.writing import WrittenAdapter
from lorafold.weights.models import Model
from lorafold.wording import counted, some


@dataclass(frozen=True)
class Omission:
    name: str
    error: float  # the norm of its change, over that of the whole fine-tune's


@dataclass(frozen=True, kw_only=True)
class ExtractReport(WrittenAdapter):
    base: str
    tuned: str
    to: str
    unchanged_tensors: int
    omitted: tuple[Omission, ...]  # changed tensors that the adapter does not hold
    total_error: float  # of the whole change: low-rank, carried and omitted


def warnings_of(
    report: ExtractReport, missing: Sequence[str], base: Model, tuned: Model
) -> Iterator[str]:
    names = [module.name for module in report.modules]
    names += [key.removeprefix(PREFIX) for key in report.carried]
    if report.to == "peft" and (renamed := list(filter(RENAMED_ON_LOADING.search, names))):
        yield (
            f"transformers 5 renames {some(renamed)} on loading, so PEFT would fail or apply only "
            "a part of this adapter; `lorafold merge` applies all of it"
        )
    if changed := changed_settings(base.config, tuned.config):
        yield (
            f"the two configs differ in {some(changed, 8)}, which no adapter holds; use the "
            "fine-tune's settings with it"
        )
    if omitted := report.omitted:
        worst = sorted(omitted, key=lambda omission: -omission.error)
        yield (
            f"the adapter lacks the change of {counted(len(omitted), 'tensor')} "
            f"({some([omission.name for omission in worst])}), which is "
            f"{math.hypot(*(omission.error for omission in omitted)):.1%} of the whole"
        )
    if missing:
        yield f"{report.tuned} lacks {some(missing)}, which the adapter leaves as in the base"
