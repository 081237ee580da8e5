"""Reports what a lower rank cost each module, and what the user should know about the result."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from lorafold.adapters.families import detect_layout
from lorafold.methods.updates import FullRankUpdate
from lorafold.resizing.methods import ResizedFactors
from lorafold.resizing.reducer import ResizedAdapter
from lorafold.resizing.sizing import RankTarget
from lorafold.wording import counted, some


@dataclass(frozen=True, kw_only=True)
class ResizedModule:
    """One module in the report of a command that writes an adapter, with its ranks and error."""

    name: str
    kind: str
    rank_before: int
    rank: int
    norm: float  # of its scaled update; for an alpha of 1 where the files leave alpha open
    error: float  # |new update - old update| / |old update|, for the factors as stored
    svd_error: float  # likewise under --method svd, at the same rank


def relative_error(part: ResizedFactors | ResizedAdapter) -> float:
    """Returns the norm of the error over that of the update, or 0 for a zero update."""
    return math.sqrt(part.squared_error / part.squared_norm) if part.squared_norm else 0.0


def resized_modules(result: ResizedAdapter, best: ResizedAdapter) -> Iterator[ResizedModule]:
    """Yields the report's entry for each module. `best` is the plain SVD at the same ranks."""
    plain = {resizable.module: reduction for resizable, reduction in best.reductions.items()}
    for resizable, reduction in result.reductions.items():
        yield ResizedModule(
            name=resizable.module.name,
            kind="dense" if isinstance(resizable.update, FullRankUpdate) else resizable.module.kind,
            rank_before=resizable.module.rank or 0,
            rank=result.plan.module_plans[resizable].rank,
            norm=math.sqrt(reduction.squared_norm),
            error=relative_error(reduction),
            svd_error=relative_error(plain[resizable.module]),
        )


def warnings_of(
    result: ResizedAdapter, best: ResizedAdapter, rank_target: RankTarget
) -> Iterator[str]:
    """Yields the warnings about a result. `best` is the plain SVD at the same ranks."""
    plan, adapter, error = result.plan, result.plan.output_options.adapter, relative_error(result)
    yield from adapter.warnings
    if error > 1 and best is not result and not result.is_calibrated:
        yield (
            f"the result is worse than no adapter: its error is {error:.0%} of the update, where "
            f"--method svd has {relative_error(best):.0%}; use that method, or a higher --rank"
        )
    if rank_target.max_error is not None and error > rank_target.max_error:
        yield (
            f"the error is above --max-error, at {error:.3g}, since the ranks are capped or the "
            "type is too coarse; allow a higher --rank, or a wider --dtype"
        )
    if zero := [s.module.name for s, r in result.reductions.items() if not r.squared_norm]:
        yield f"the update of {counted(len(zero), 'module')} is zero: {some(zero)}"
    if rank_target != RankTarget() and not any(
        module_plan.specs for module_plan in plan.module_plans.values()
    ):
        cause = "no module has a rank above the one asked for"
        cause = "no lower rank meets the goal" if rank_target.needs_spectra else cause
        cause = "the adapter is within --max-size already" if rank_target.max_size_bytes else cause
        yield f"{cause}, so the factors are unchanged"
    are_mixed = len({module_plan.rank for module_plan in plan.module_plans.values()}) > 1
    warning = plan.scale_settings.mixed_ranks_warning
    if warning and are_mixed and not detect_layout(adapter).name_table:
        yield warning
    yield from plan.scale_settings.warnings
