"""lorafold convert"""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import lorafold
from lorafold.cli import options as o
from lorafold.cli import written
from lorafold.cli.running import perform
from lorafold.errors import UsageError
from lorafold.wording import size_text, some


@o.taking(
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
        raise UsageError(f"name the dialect with --to: {', '.join(o.DIALECTS.split())}")
    perform(partial(lorafold.convert, adapter), options, _lines, "written")


def _lines(report: "lorafold.ConvertReport") -> Iterator[str]:
    yield from written.errors(report)
    yield from written.summary(
        report,
        ("Converted", "Would convert"),
        report.to,
        adapter=f"{report.adapter} ({report.dialect})",
        skipped=some(report.skipped),
        size=f"{size_text(report.size_bytes)}, from {size_text(report.size_before_bytes)}",
    )
