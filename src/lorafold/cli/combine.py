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
    common="output method rank to dry_run force",
    method=o.option(
        "--method",
        "NAME",
        "How to combine: sum adds the updates exactly; ties averages their largest values where "
        "the signs agree; dare adds a random share of each, scaled up. Default: sum.",
        words="sum ties dare",
    ),
    density=o.option(
        "--density", "SHARE", "The share of values that ties and dare keep. Default: 0.5.", float
    ),
    rank=o.rank("Default: the sum of the ranks, or for ties and dare the highest of them."),
    to=o.to("Default: the first adapter's, or the nearest to it."),
    base=o.option(
        "--base",
        "BASE",
        "The model that the adapters were trained on, for jobs that read it, such as DoRA. "
        "Default: none, but --evaluate takes the one that their configs name.",
    ),
    dtype=o.dtype("that of the adapters, or float32 where it would round twice"),
    evaluate=o.evaluate("whether the result answers like all the adapters together"),
)
def command(
    adapters: Annotated[
        list[str],
        o.argument(
            "ADAPTER[:STRENGTH]...",
            f"The adapters, in any formats. Each is {o.SOURCE}. ADAPTER:0.7 gives one a strength.",
        ),
    ],
    **options: Any,
) -> None:
    """Combine several adapters into one adapter.

    Examples:
      # Add one adapter at 0.8, and subtract another at 0.3
      lorafold combine style.safetensors:0.8 noise.safetensors:-0.3 -o both
      # Combine two adapters by TIES, into one of rank 16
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
