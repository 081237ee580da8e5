"""Judges from a comparison's sums what became of each update, and of the merge as a whole."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.operations.verify.comparing import SLACK, LeastSquaresSums
from lorafold.operations.verify.quantised import GridSums

MERGED, NOT_MERGED, TWICE, RESCALED = "merged", "not merged", "merged twice", "another scale"
ALTERED, INVISIBLE = "altered", "too small to tell"
PARTLY, OTHERS = "partly merged", "other tensors changed"

_CLOSE = 0.01
_ROUGHLY = 0.1


@dataclass(frozen=True)
class Finding:
    """The verdict on one update, or on several together."""

    status: str
    share: float  # of the update that was applied
    weight: float  # the update's squared norm


def findings(stats: LeastSquaresSums) -> list[Finding]:
    """Returns a finding for each update of one weight.

    Their shares are fitted together by least squares, since the updates may overlap.
    """
    inverse = torch.linalg.pinv(stats.gram, rtol=1e-6, hermitian=True)
    sizes = stats.gram.diagonal()
    shown, nearest = inverse @ stats.shown, inverse @ stats.nearest
    explained = float(shown @ stats.shown)
    allowed = stats.allowance + SLACK**2 * (explained + sizes.sum())
    is_explained, is_clean = stats.moved - explained <= allowed, not stats.outliers
    # Updates that are nearly parallel cannot be told apart, so their sum is judged instead.
    overlap = inverse.diagonal() * sizes
    if is_clean and len(sizes) > 1 and ((overlap[sizes > 0] - 1).abs() > 0.5).any():
        (whole,) = findings(stats.as_one())
        if whole.status == MERGED:
            return [Finding(MERGED, whole.share, size) for size in sizes.tolist()]
    found = []
    for share, usual, size, variance in zip(
        shown.tolist(), nearest.tolist(), sizes.tolist(), stats.variance.tolist(), strict=True
    ):
        noise = 4 * math.sqrt(variance) / size if size else 0.0
        # Rounding to nearest loses part of a small update, and rounding at random does not.
        is_nearest = abs(share - usual) <= _CLOSE + min(noise, _ROUGHLY) * usual
        is_random = is_clean and stats.moved > 0 and abs(share - 1) <= _CLOSE + min(noise, 0.5)
        share = share / usual if usual > _ROUGHLY and (is_nearest or not is_random) else share
        if is_clean and (not size or (usual <= _CLOSE and not stats.moved)):
            status, share = (INVISIBLE, 0.0) if size else (MERGED, 1.0)
        elif not is_explained:
            status = ALTERED
        elif is_nearest or is_random:
            status = MERGED
        else:
            status = status_at(share) if stats.is_multiple else ALTERED
        found.append(Finding(status, share, size))
    if not is_clean and all(finding.status == MERGED for finding in found):
        return [Finding(ALTERED, finding.share, finding.weight) for finding in found]
    return found


def status_at(share: float) -> str:
    """Returns the verdict on an update that was applied so many times, which is not once."""
    near = {NOT_MERGED: abs(share), TWICE: abs(share - 2) / 2}
    return next((status for status, gap in near.items() if gap < _ROUGHLY / 2), RESCALED)


def share_kept(results: Iterable[LeastSquaresSums | GridSums | int]) -> float | None:
    """Returns the share of the updates that survived rounding, or None if they are all zero.

    It is the figure of a merge's report, but measured over all weights.
    """
    sums = [result.as_one() for result in results if not isinstance(result, int)]
    meant = sum(stats.gram.item() for stats in sums)
    return sum(stats.shown.item() for stats in sums) / meant if meant else None


def pooled(parts: Sequence[Finding]) -> Finding:
    """Returns one finding for several, as for a module in several weights or for all modules."""
    weight = sum(part.weight for part in parts)
    share = sum(part.share * part.weight for part in parts) / weight if weight else 1.0
    statuses = {part.status for part in parts if part.weight} - {INVISIBLE}
    if len(statuses) <= 1:
        status = statuses.pop() if statuses else INVISIBLE if weight else MERGED
    elif ALTERED in statuses:
        status = ALTERED
    else:
        status = PARTLY if {MERGED, NOT_MERGED} & statuses else RESCALED
    return Finding(status, share, weight)


def with_overall(of_modules: Finding, overall: Finding) -> Finding:
    """Corrects the pooled finding of quantised modules by that of all their sums together.

    A small update shows in few codes, so a single module may be too small to tell.
    """
    is_open = of_modules.status in (MERGED, INVISIBLE)
    if is_open and overall.status != INVISIBLE:
        return overall
    return (
        overall if overall.status == NOT_MERGED and abs(of_modules.share) < _CLOSE else of_modules
    )
