"""Fits a merge's rounding to a text, and measures the result on another."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lorafold.calibration.settings import CalibrationOptions
from lorafold.errors import UnsupportedError
from lorafold.execution.options import OutputRequest, RunOptions
from lorafold.merging.merged_model import MergedModel
from lorafold.models.model import Model
from lorafold.quantisation.rounding import Rounding


@dataclass(frozen=True)
class TextScores:
    """What running text through a merged model showed."""

    warnings: tuple[str, ...] = ()


@contextmanager
def calibrated(
    merged: MergedModel,
    base: Model,
    texts: CalibrationOptions,
    rounding: Rounding,
    request: OutputRequest,
    run: RunOptions,
) -> Iterator[tuple[MergedModel, TextScores]]:
    """Yields the merge to write, whose fitted tensors last until the `with` block ends."""
    if texts.paths:
        raise UnsupportedError("merge does not run text yet")
    yield merged, TextScores()
