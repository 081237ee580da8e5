"""lorafold extract"""

from collections.abc import Iterator
from typing import Annotated

import lorafold
from lorafold.cli import options as o
from lorafold.cli import written
from lorafold.cli.terminal import percent, progress_bar, show
from lorafold.wording import counted, some


def command(
    base: Annotated[str, o.argument("BASE", "The model before fine-tuning.")],
    tuned: Annotated[str, o.argument("TUNED", "The model after it.")],
    output: o.Output = None,
    to: o.To = None,
    rank: o.Rank = None,
    conv_rank: o.ConvRank = None,
    max_size: o.MaxSize = None,
    max_error: o.MaxError = None,
    rule: o.Rule = None,
    pad: o.Pad = False,
    only: o.Only = None,
    skip: o.Skip = None,
    fan_in_fan_out: o.FanInFanOut = None,
    dtype: o.DType = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    workers: o.Workers = None,
    resume: o.Resume = False,
    ray: o.Ray = None,
    dry_run: o.DryRun = False,
    force: o.Force = False,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Make an adapter of a full fine-tune.

    \b
    Examples:
      lorafold extract base tuned -o my-adapter --rank 32
      lorafold extract sdxl.safetensors mine.safetensors -o lora.safetensors --max-size 100MB
    """
    o.require_output(output, dry_run)
    with progress_bar(quiet, resume) as progress:
        report = lorafold.extract(
            base,
            tuned,
            output,
            to=to,
            rank=rank,
            conv_rank=conv_rank,
            max_size=max_size,
            max_error=max_error,
            rule=rule,
            pad=pad,
            only=only,
            skip=skip,
            fan_in_fan_out=fan_in_fan_out,
            dtype=dtype,
            seed=seed,
            device=device,
            workers=workers,
            resume=resume,
            ray=ray,
            dry_run=dry_run,
            force=force,
            progress=progress,
        )
    show(report, as_json, _lines)


def _lines(report: "lorafold.ExtractReport") -> Iterator[str]:
    is_partial = abs(report.total_error - report.error) > 5e-4
    after = [
        ("unchanged", counted(report.unchanged, "tensor") if report.unchanged else ""),
        ("omitted", some([omission.name for omission in report.omitted])),
        ("in all", f"an error of {percent(report.total_error)} of the whole change" * is_partial),
    ]
    before = [("base", report.base), ("tuned", report.tuned)]
    return written.lines(report, ("Extracted", "Would extract"), before, after)
