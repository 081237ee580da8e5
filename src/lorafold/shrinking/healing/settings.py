"""The options of healing, and the choice between its two forms."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.calibration.training import TrainingLength
from lorafold.errors import UsageError
from lorafold.wording import parse_count

WINDOWS_PER_STEP = 2
FORMS = ("auto", "model", "block")
_MOST_AUTOMATIC_STEPS = 90
_LEAST_AUTOMATIC_GAIN = 0.01
_CHECK_EVERY = 30


@dataclass(frozen=True)
class HealingOptions:
    """The checked values of `--heal` and `--heal-by`."""

    length: TrainingLength
    form: str  # one of FORMS

    @staticmethod
    def parse(heal: int | str | None, heal_by: str) -> HealingOptions | None:
        """Checks the options as a user gave them. Returns None if no healing is asked for."""
        if heal_by not in FORMS:
            raise UsageError(f"--heal-by is auto, model or block, not {heal_by!r}")
        if heal is None:
            return None
        if isinstance(heal, str) and heal != "auto" and not heal.isdecimal():
            raise UsageError(f"--heal is a number of training steps, or auto, not {heal!r}")
        steps, least_gain = _MOST_AUTOMATIC_STEPS, _LEAST_AUTOMATIC_GAIN
        if heal != "auto":
            steps = parse_count(int(heal) if isinstance(heal, str) else heal, "--heal")
            least_gain = 0
        check_every = max(_CHECK_EVERY, steps // 16)
        length = TrainingLength(steps=steps, check_every=check_every, least_gain=least_gain)
        return HealingOptions(length, heal_by)
