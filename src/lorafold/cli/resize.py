"""Declares the command `lorafold resize`, and turns its report into text."""

from collections.abc import Iterator
from typing import Annotated, Any

import lorafold
from lorafold.cli import options as o
from lorafold.cli import written
from lorafold.cli.running import run_command
from lorafold.cli.terminal import percent, value_range
from lorafold.wording import size_text

_METHODS = "svd (default, optimal), or random: gaussian, sparse."


@o.with_options(
    f"output {o.SIZES} method density seed base {o.TEXTS} {o.HINTS} dtype device workers plot "
    "dry_run force",
    method=o.option("--method", "NAME", _METHODS, words="svd gaussian sparse"),
    density=o.option("--density", "SHARE", "What a sparse projection keeps. Default 0.1.", float),
    base=o.option("--base", "BASE", "The base model, for calibration, DoRA and the like."),
    evaluate=o.option("--evaluate", "TEXT", "Report the KL to the unreduced adapter on this."),
)
def command(adapter: Annotated[str, o.argument("ADAPTER", o.SOURCE)], **options: Any) -> None:
    """Lower an adapter's ranks, and report the error.

    \b
    Examples:
      lorafold resize style.safetensors -o small.safetensors --max-size 20MB
      lorafold resize my-adapter --rank 8 --dry-run
    """
    run_command(lorafold.resize, adapter, options=options, lines=lines, figure="written")


def lines(report: "lorafold.ResizeReport", every_module: bool = False) -> Iterator[str]:
    """Yields the report of a resize as text. With `every_module`, its table leaves out none."""
    modules, error = report.modules, [written.error_text(report)]
    if report.method != "svd":
        error[0] += f" by {report.method} projection; the SVD has {percent(report.svd_error)}"
    if report.kl is not None:
        plain = f"; the plain SVD has {report.svd_kl:.3g}" if report.svd_kl != report.kl else ""
        error.append(f"KL {report.kl:.3g} nats a token from the unreduced adapter{plain}")
    ranks_before = value_range(module.rank_before for module in modules)
    yield from written.error_table(report, every_module)
    yield from written.summary(
        report,
        ("Resized", "Would resize"),
        report.dialect,
        adapter=report.adapter,
        rank=f"{value_range(m.rank for m in modules)}, from {ranks_before}",
        size=f"{size_text(report.size_bytes)}, from {size_text(report.size_before_bytes)}",
        error=error,
    )
