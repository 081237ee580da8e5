"""What `shrink` returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lorafold.calibration.session import CalibrationSource
from lorafold.deferred import torch
from lorafold.layouts.widths.base import Widths
from lorafold.operations.reports import Report, unreported


@dataclass(frozen=True, kw_only=True)
class ShrinkReport(Report):
    model: str
    architecture: str
    method: str
    refit: bool
    output: str | None
    config_file: str | None  # written beside an output that is one file
    dry_run: bool
    widths_before: Widths
    widths: Widths
    parameters_before: int
    parameters: int
    size_before_bytes: int  # of the tensors
    size_bytes: int
    calibration: tuple[CalibrationSource, ...]
    perplexity_before: float | None
    perplexity: float | None
    config_changes: Mapping[str, object]
    left_out: tuple[str, ...]
    config: Mapping[str, Any] = unreported()
    tensors: Mapping[str, torch.Tensor] | None = unreported()
