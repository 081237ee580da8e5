"""Declares the command `lorafold convert`, and turns its report into text."""

from collections.abc import Iterator
from typing import Annotated, Any

import lorafold
from lorafold.cli import options as o
from lorafold.cli import written
from lorafold.cli.running import run_command
from lorafold.errors import UsageError
from lorafold.wording import size_text, some


@o.with_options(
    f"output to base {o.SIZES} alpha depth_by only skip {o.HINTS} dtype seed device workers plot "
    "dry_run force"
)
def command(adapter: Annotated[str, o.argument("ADAPTER", o.SOURCE)], **options: Any) -> None:
    """Write an adapter in another dialect, with the same update.

    \b
    Examples:
      lorafold convert style.safetensors -o new.safetensors --to diffusers
      lorafold convert lokr.safetensors -o new.safetensors --to kohya --rank 32
    """
    if options["to"] is None:
        raise UsageError(f"name the dialect with --to: {', '.join(o.dialect_names())}")
    run_command(lorafold.convert, adapter, options=options, lines=_lines, figure="written")


def _lines(report: "lorafold.ConvertReport") -> Iterator[str]:
    yield from written.error_table(report)
    yield from written.summary(
        report,
        ("Converted", "Would convert"),
        report.to,
        adapter=f"{report.adapter} ({report.dialect})",
        skipped=some(report.skipped),
        size=f"{size_text(report.size_bytes)}, from {size_text(report.size_before_bytes)}",
    )
