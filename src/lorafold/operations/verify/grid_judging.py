"""Judges a quantised weight against the error of its own rounding.

Rounding to nearest may lose nearly all of a small update, so the share that a weight shows tells
little. What counts is how its codes differ from those that the exact merge would get on its grid.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from lorafold.deferred import torch
from lorafold.operations.verify.comparing import SLACK
from lorafold.operations.verify.judging import (
    ALTERED,
    INVISIBLE,
    MERGED,
    RESCALED,
    Finding,
    status_at,
)
from lorafold.operations.verify.quantised import OTHER_STRENGTHS, GridSums

# Stochastic rounding has twice the squared error of nearest, and calibration may have more.
_MOST_ERROR = 9
# A fit gives a few layers far more, where some inputs are huge. The typical layer stays near 2.
_MOST_FITTED_ERROR, _USUAL_FITTED_ERROR = 100, 3
_REQUANTISED_ERROR = 0.25  # of values that were on such a grid already
_CLOSE, _CLOSE_IF_FITTED = 0.02, 0.1
_ONE_SIDED = 0.8  # the net share of the gaps with one direction, above which they are no fit's
_EXPLAINED = 0.4  # the share of the gaps that may be left at a strength which explains them
_NOT_NEAREST = 0.25  # the size of the gaps, relative to the usual squared error
_ALL_ONE_WAY = 0.995  # the net share of the gaps with one direction that only a multiple reaches
_RANDOM_ERROR, _CLEAR_CHANGE = 3.5, 10  # squared, in roundings


def most_error(weights: Sequence[GridSums]) -> float:
    """Returns the squared error that any of a checkpoint's weights may have, in roundings."""
    usual = [not is_nearest(s) and s.missed <= _USUAL_FITTED_ERROR * s.rounding for s in weights]
    return _MOST_FITTED_ERROR if sum(usual) > 0.8 * len(usual) else _MOST_ERROR


def is_within_rounding(sums: GridSums, was_on_grid: bool, limit: float) -> bool:
    """Says whether a weight that no update changes has the right values.

    `was_on_grid` says that the base has it in the same format, and `limit` is `most_error`.
    """
    return bool(sums.missed <= sums.rounding * (_REQUANTISED_ERROR if was_on_grid else limit))


def is_nearest(sums: GridSums) -> bool:
    """Says whether nearly all codes are the nearest ones, so that the check is a close one."""
    return bool(sums.gaps <= _NOT_NEAREST * torch.minimum(sums.rounding, sums.missed))


def grid_findings(sums: GridSums, limit: float = _MOST_ERROR) -> list[Finding]:
    """Returns a finding for each update of one quantised weight."""
    inverse, sizes = torch.linalg.pinv(sums.gram, rtol=1e-6, hermitian=True), sums.gram.diagonal()
    explained = sums.shown @ inverse @ sums.shown
    allowed = limit * sums.rounding + SLACK**2 * (explained + sizes.sum())
    # Updates that are nearly parallel cannot be told apart, so their sum is judged instead.
    overlap = inverse.diagonal() * sizes
    if len(sizes) > 1 and ((overlap[sizes > 0] - 1).abs() > 0.5).any():
        (whole,) = grid_findings(sums.as_one(), limit)
        return [Finding(whole.status, whole.share, size) for size in sizes.tolist()]
    found = [_finding(sums, inverse, number) for number in range(len(sizes))]
    if sums.moved - explained <= allowed:
        return found
    return [Finding(ALTERED, finding.share, finding.weight or 1e-30) for finding in found]


def _finding(sums: GridSums, inverse: torch.Tensor, number: int) -> Finding:
    if not (size := sums.gram[number, number].item()):
        return Finding(MERGED, 1.0, size)
    shown, visible, excess = (
        (inverse[number] @ own).item() for own in (sums.shown, sums.visible, sums.excess)
    )
    noise, chance = (
        4 * math.sqrt(own[number]) / size for own in (sums.excess_variance, sums.shown_variance)
    )
    margin, lost = _CLOSE * visible + noise, max(0.0, 1 - visible)
    other = _other_strength(sums)
    # A fit moves codes both ways, or mostly toward the update if rounding would lose that.
    is_two_sided = abs(sums.excess[number]) < _ONE_SIDED * sums.swing[number]
    may_be_fitted = other is None and (is_two_sided or lost > _CLOSE_IF_FITTED)
    is_right = sums.moved > 0 and (
        abs(excess) <= margin  # as rounding to nearest gives
        or (other is None and abs(excess - lost) <= _CLOSE + noise)  # as stochastic rounding gives
        or (may_be_fitted and -_CLOSE_IF_FITTED * visible <= excess <= lost + _CLOSE_IF_FITTED)
    )
    if is_right and (shown > chance or visible > 2 * margin):
        return Finding(MERGED, 1.0, size)
    if is_right or (visible <= 0 and not sums.gaps):
        return Finding(INVISIBLE, 0.0, size)
    share = shown if visible < 0.5 else 1 + excess / visible
    if other is not None and (visible < 0.9 or not other) and len(sums.gram) == 1:
        share = other
    status = status_at(share)
    is_foreign = status == RESCALED and not _is_multiple(sums, inverse, number)
    return Finding(ALTERED if is_foreign else status, share, size)


def _is_multiple(sums: GridSums, inverse: torch.Tensor, number: int) -> bool:
    """Says whether the codes show a multiple of an update, and not just a change that is like it.

    Under nearest rounding, a multiple moves every code the same way along the update. Other
    rounding hides that, so the change must then be far larger than all that it leaves unexplained.
    """
    if abs(sums.excess[number]) >= _ALL_ONE_WAY * sums.swing[number]:
        return True
    explained = sums.shown @ inverse @ sums.shown
    is_explained = sums.moved - explained <= _RANDOM_ERROR * sums.rounding + SLACK**2 * explained
    return bool(is_explained and explained >= _CLEAR_CHANGE * sums.rounding)


def _other_strength(sums: GridSums) -> float | None:
    """Returns any other multiple of the updates at which nearest rounding explains the codes."""
    best = int(sums.other_gaps.argmin())
    if sums.other_gaps[OTHER_STRENGTHS.index(0)] == sums.other_gaps[best]:
        best = OTHER_STRENGTHS.index(0)
    return OTHER_STRENGTHS[best] if sums.other_gaps[best] < _EXPLAINED * sums.gaps else None


def overall_finding(weights: Iterable[GridSums]) -> Finding | None:
    """Judges all adapted weights as one, which shows a wrong strength that none of them shows."""
    adapted = [sums.as_one() for sums in weights if len(sums.gram)]
    return grid_findings(sum(adapted[1:], adapted[0]))[0] if adapted else None
