"""What a reduction cost each module, and what the user should know about its result."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from lorafold.adapters.families import survey_of
from lorafold.methods.updates import Computed
from lorafold.resizing.methods import Reduction
from lorafold.resizing.reducer import Result
from lorafold.resizing.sizing import Sizing
from lorafold.wording import counted, some


@dataclass(frozen=True)
class ResizedModule:
    name: str
    kind: str
    rank_before: int
    rank: int
    norm: float  # of its scaled update; for an alpha of 1 where the files leave alpha open
    error: float  # |new update - old update| / |old update|, for the factors as stored
    svd_error: float  # likewise under --method svd, at the same rank


def relative_error(part: Reduction | Result) -> float:
    return math.sqrt(part.squared_error / part.squared_norm) if part.squared_norm else 0.0


def resized_modules(result: Result, best: Result) -> Iterator[ResizedModule]:
    plain = {subject.module: reduction for subject, reduction in best.reductions.items()}
    for subject, reduction in result.reductions.items():
        yield ResizedModule(
            subject.module.name,
            "dense" if isinstance(subject.update, Computed) else subject.module.kind,
            subject.module.rank or 0,
            result.draft.slots[subject].rank,
            math.sqrt(reduction.squared_norm),
            relative_error(reduction),
            relative_error(plain[subject.module]),
        )


def warnings_of(result: Result, best: Result, sizing: Sizing) -> Iterator[str]:
    draft, adapter, error = result.draft, result.draft.form.adapter, relative_error(result)
    yield from adapter.warnings
    if error > 1 and best is not result:
        yield (
            f"the result is worse than no adapter: its error is {error:.0%} of the update, where "
            f"--method svd has {relative_error(best):.0%}"
        )
    if sizing.max_error is not None and error > sizing.max_error:
        yield f"the error is above --max-error, at {error:.3g}, since the rank or type is capped"
    if zero := [s.module.name for s, r in result.reductions.items() if not r.squared_norm]:
        yield f"the update of {counted(len(zero), 'module')} is zero: {some(zero)}"
    if sizing != Sizing() and not any(slot.specs for slot in draft.slots.values()):
        cause = "no module has a rank above the one asked for"
        cause = "no lower rank meets the goal" if sizing.needs_spectra else cause
        cause = "the adapter is within --max-size already" if sizing.max_size_bytes else cause
        yield f"{cause}, so the factors are unchanged"
    is_served = (
        adapter.dialect == "peft" and draft.revision.config and not survey_of(adapter).naming
    )
    if is_served and len({slot.rank for slot in draft.slots.values()}) > 1:
        yield (
            "the ranks are mixed, which PEFT loads rightly but not every runtime does; --pad "
            "writes one rank, which vLLM and llama.cpp read alike"
        )
    yield from draft.revision.warnings
