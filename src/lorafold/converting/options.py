"""The options that `convert` and `combine` share."""

from __future__ import annotations

from dataclasses import dataclass, field

from lorafold.matching.schedules import Schedule
from lorafold.matching.selection import Selection
from lorafold.storage.spill import Spill


@dataclass(frozen=True, kw_only=True)
class ConvertOptions:
    """The options of `convert` and `combine` that decide which updates the output gets."""

    schedule: Schedule
    selection: Selection
    fan_in_fan_out: bool | None
    reduces: bool
    is_one_file: bool
    spill: Spill = field(default_factory=Spill)
    keeps_dora: bool = False
    keeps_ties: bool = False  # whether the target changes a tied table under all its names
