"""Declares the command `lorafold resize`, and turns its report into text."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Annotated, Any

import lorafold
from lorafold.cli import adjusting, written
from lorafold.cli import options as o
from lorafold.cli.calibration import calibration_facts
from lorafold.cli.running import run_command
from lorafold.cli.terminal import percent, value_range
from lorafold.wording import size_text, some

_METHODS = "svd (default, optimal), or random: gaussian, sparse."


@o.with_options(
    f"output each {o.SIZES} tables {o.SCHEDULE} only skip method density seed base "
    f"{o.TEXTS} {o.HINTS} dtype device workers plot dry_run force",
    tables=adjusting.TABLES,
    method=o.option("--method", "NAME", _METHODS, words="svd gaussian sparse"),
    density=o.option("--density", "SHARE", "What a sparse projection keeps. Default 0.1.", float),
    base=o.option("--base", "BASE", "The base model. Default: the one that the adapter names."),
)
def command(adapter: Annotated[str, adjusting.ADAPTER], **options: Any) -> None:
    """Lower an adapter's ranks, and report the error.

    \b
    Examples:
      lorafold resize style.safetensors -o small.safetensors --max-size 20MB
      lorafold resize my-adapter --rank 8 --dry-run
      lorafold resize my-adapter:0.7 -o attention --only self_attn
      lorafold resize loras --each -o small-loras --rank 8
    """
    own_lines = partial(lines, strength=adjusting.strength_facts(adapter, dict(options)))
    run_command(lorafold.resize, adapter, options=options, lines=own_lines, figure="written")


def lines(
    report: "lorafold.ResizeReport", every_module: bool = False, strength: Iterable[str] = ()
) -> Iterator[str]:
    """Yields the report of a resize as text. With `every_module`, its table leaves out none."""
    modules, error = report.modules, [written.error_text(report)]
    if report.method != "svd":
        error[0] += f" by {report.method} projection; the SVD has {percent(report.svd_error)}"
    ranks_before = value_range(module.rank_before for module in modules)
    yield from written.error_table(report, every_module)
    yield from written.summary(
        report,
        ("Resized", "Would resize"),
        report.dialect,
        adapter=report.adapter,
        strength=strength,
        skipped=some(report.skipped),
        tables=adjusting.table_facts(report.tables),
        rank=f"{value_range(m.rank for m in modules)}, from {ranks_before}",
        size=f"{size_text(report.size_bytes)}, from {size_text(report.size_before_bytes)}",
        error=error,
        **calibration_facts(report.calibration),
    )
