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
from lorafold.wording import some


@o.with_options(
    f"output each {o.SIZES} tables {o.SCHEDULE} only skip method density seed base "
    f"{o.TEXTS} {o.HINTS} dtype device workers plot dry_run force",
    common="output rank max_size max_error each dry_run force",
    rank=o.rank("Give this, --max-size, --max-error or --rule."),
    tables=adjusting.TABLES,
    method=o.option(
        "--method",
        "NAME",
        "How to lower a rank: svd has the least error, and gaussian and sparse are random "
        "projections. Default: svd.",
        words="svd gaussian sparse",
    ),
    density=o.option(
        "--density", "SHARE", "The share of a sparse projection that is not 0. Default: 0.1.", float
    ),
    dtype=o.dtype("each tensor keeps its own"),
    calibrate=o.calibrate("Keep what matters most to the model's answers."),
    evaluate=o.evaluate("whether the result answers like the original adapter"),
)
def command(adapter: Annotated[str, adjusting.ADAPTER], **options: Any) -> None:
    """Make an adapter smaller by lowering its ranks.

    Examples:
      # Fit an adapter into 20 MB, with the least error
      lorafold resize style.safetensors -o small.safetensors --max-size 20MB
      # See what rank 8 would lose, and write nothing
      lorafold resize my-adapter --rank 8 --dry-run
      # Keep only the attention modules, and bake in a strength of 0.7
      lorafold resize my-adapter:0.7 -o attention --only self_attn
      # Resize every adapter in a folder
      lorafold resize loras --each -o small-loras --rank 8
    """
    own_lines = partial(lines, strength=adjusting.strength_facts(adapter, dict(options)))
    run_command(lorafold.resize, adapter, options=options, lines=own_lines, figure="written")


def lines(
    report: "lorafold.ResizeReport", every_module: bool = False, strength: Iterable[str] = ()
) -> Iterator[str]:
    """Yields the report of a resize as text. With `every_module`, its table leaves out none."""
    is_random = report.method != "svd"
    ranks = value_range(module.rank for module in report.modules)
    ranks_before = value_range(module.rank_before for module in report.modules)
    return written.lines(
        report,
        f"{'Would resize' if report.dry_run else 'Resized'} {written.amount(report)}",
        every_module,
        adapter=f"{report.adapter} ({report.dialect} format)",
        strength=strength,
        skipped=some(report.skipped),
        saved_weights=adjusting.table_facts(report.tables),
        method=f"{report.method} projection; the SVD's error is {percent(report.svd_error)}"
        * is_random,
        rank=written.change(ranks_before, ranks),
        size=written.size_change(report.size_before_bytes, report.size_bytes),
        **calibration_facts(report.calibration),
    )
