"""Declares the command `lorafold combine`, and turns its report into text."""

from collections.abc import Iterator
from typing import Annotated, Any

import lorafold
from lorafold.cli import evaluation, written
from lorafold.cli import options as o
from lorafold.cli.running import run_command
from lorafold.wording import counted, some


@o.with_options(
    f"output method density to base {o.SIZES} {o.SCHEDULE} only skip {evaluation.OPTIONS} "
    "config fused_parts fan_in_fan_out qkv_order dtype seed device workers plot dry_run force",
    method=o.option(
        "--method", "NAME", "sum (default, exact), ties or dare.", words="sum ties dare"
    ),
    density=o.option("--density", "SHARE", "What ties and dare keep. Default 0.5.", float),
)
def command(
    adapters: Annotated[list[str], o.argument("ADAPTER[:STRENGTH]...", "In any dialects.")],
    **options: Any,
) -> None:
    """Make one adapter of several.

    \b
    Examples:
      lorafold combine style.safetensors:0.8 noise.safetensors:-0.3 -o both
      lorafold combine code maths -o both --method ties --density 0.3 --rank 16
    """
    run_command(lorafold.combine, adapters, options=options, lines=_lines, figure="written")


def _lines(report: "lorafold.CombineReport") -> Iterator[str]:
    verb = "Would combine" if report.dry_run else "Combined"
    adapters = report.adapters
    return written.lines(
        report,
        f"{verb} {counted(len(adapters), 'adapter')} into one of {written.amount(report)}",
        inputs=[f"{a.source} ({a.dialect} format) at strength {a.strength:g}" for a in adapters],
        method=report.method,
        format=report.to,
        skipped=some(report.skipped),
        error=written.error_text(
            report, "the summed update" if report.method == "sum" else f"what {report.method} gives"
        ),
    )
