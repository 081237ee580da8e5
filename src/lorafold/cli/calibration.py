"""Shows what `--calibrate` did for an adapter."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lorafold.wording import counted

if TYPE_CHECKING:
    from lorafold.operations.calibrating_adapters import AdapterCalibration


def calibration_facts(calibration: AdapterCalibration | None) -> dict[str, str]:
    """Returns the lines for a summary by their labels, or none if nothing was calibrated."""
    if calibration is None:
        return {}
    tokens = counted(sum(source.tokens for source in calibration.sources), "token")
    measure = "KL" if calibration.measure == "kl" else "squared error of the last hidden states"
    checked = f"{measure} {calibration.loss:.3g} on held-back text"
    if calibration.result == "svd":
        how = f"on {tokens}, which gained nothing, so the result is the plain SVD"
    else:
        steps = counted(calibration.steps, "step")
        how = f"weighted on {tokens}" + (f", then distilled for {steps}" * bool(calibration.steps))
        checked += f", against the plain SVD's {calibration.svd_loss:.3g} (lower is better)"
    return {"calibrated": how, "checked": checked}
