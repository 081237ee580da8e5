"""Declares the command `lorafold extract`, and turns its report into text."""

from collections.abc import Iterator
from typing import Annotated, Any

import lorafold
from lorafold.cli import options as o
from lorafold.cli import written
from lorafold.cli.calibration import calibration_facts
from lorafold.cli.running import run_command
from lorafold.cli.terminal import percent
from lorafold.wording import counted, some


@o.with_options(
    f"output to {o.SIZES} only skip {o.TEXTS} fan_in_fan_out dtype seed device "
    "workers resume ray plot dry_run force",
    common="output rank max_size max_error to dry_run force",
    rank=o.rank("Give this, --max-size, --max-error or --rule."),
    to=o.to("Default: peft; for a diffusion model, kohya in a file or diffusers in a folder."),
    dtype=o.dtype("the fine-tune's"),
    calibrate=o.calibrate("Fit the adapter to the fine-tune's answers, and not to its weights."),
    evaluate=o.evaluate("whether the adapter answers like the fine-tune"),
)
def command(
    base: Annotated[str, o.argument("BASE", f"The model before fine-tuning: {o.SOURCE}.")],
    tuned: Annotated[str, o.argument("TUNED", "The model after fine-tuning.")],
    **options: Any,
) -> None:
    """Make an adapter from a fine-tuned model and its base.

    Examples:
      # Make a PEFT adapter of rank 32
      lorafold extract base tuned -o adapter --rank 32
      # Make the best LoRA that fits into 100 MB from two diffusion checkpoints
      lorafold extract sdxl.ckpt mine.ckpt -o lora.safetensors --max-size 100MB
    """
    run_command(lorafold.extract, base, tuned, options=options, lines=_lines, figure="written")


def _lines(report: "lorafold.ExtractReport") -> Iterator[str]:
    is_partial = abs(report.total_error - report.error) > 5e-4
    in_all = f"; {percent(report.error)} in the LoRA modules alone" if is_partial else ""
    verb = "Would extract" if report.dry_run else "Extracted"
    unchanged = f"{counted(report.unchanged_tensors, 'tensor')}, the same in both models"
    omitted = [omission.name for omission in report.omitted]
    return written.lines(
        report,
        f"{verb} an adapter of {written.amount(report)}",
        base=report.base,
        tuned=report.tuned,
        format=report.to,
        unchanged=unchanged if report.unchanged_tensors else "",
        omitted=f"the changes to {some(omitted)}" if omitted else "",
        error=written.error_text(report, "the fine-tune's change") + in_all,
        **calibration_facts(report.calibration),
    )
