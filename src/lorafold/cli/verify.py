"""Declares the command `lorafold verify`, and turns its report into text."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import lorafold
from lorafold.cli import evaluation
from lorafold.cli import options as o
from lorafold.cli.running import run_command
from lorafold.cli.terminal import facts, table
from lorafold.wording import some

_SHOWN = 10


@o.with_options(
    f"{o.SCHEDULE} only skip allow_unmatched {evaluation.OPTIONS} {o.HINTS} device workers ray"
)
def command(
    merged: Annotated[str, o.argument("MERGED", "The checkpoint to check.")],
    base: Annotated[
        str, o.argument("BASE", "The model before the merge, or an adapter that names it.")
    ],
    adapters: Annotated[
        list[str] | None, o.argument("ADAPTER[:STRENGTH]...", "What it should hold.")
    ] = None,
    **options: Any,
) -> None:
    """Tell whether a checkpoint holds an adapter.

    The exit status is 0 only for a faithful merge.

    \b
    Examples:
      lorafold verify merged base my-adapter:0.8
      lorafold verify merged.pth rwkv.pth rwkv-lora.pth --alpha 32
    """
    report = run_command(
        lorafold.verify, merged, base, adapters or (), options=options, lines=_lines
    )
    if not report.faithful:
        raise typer.Exit(1)


def _lines(report: "lorafold.VerifyReport") -> Iterator[str]:
    odd = [module for module in report.modules if module.status != "merged"]
    if odd:
        title = "module" if len(odd) <= _SHOWN else f"the first {_SHOWN} (--json has all)"
        rows = [(m.name, m.expected_strength, round(m.strength, 3), m.status) for m in odd[:_SHOWN]]
        yield from table((title, "expected", "found", "status"), rows)
        yield ""
    yield f"{report.merged}: {_verdict(report)}"
    counts = Counter(module.status for module in report.modules)
    yield from facts(
        report,
        [
            ("modules", ", ".join(f"{count:,} {status}" for status, count in counts.items())),
            ("applied", _times_applied(report.applied) if report.modules else ""),
            (
                "rounding",
                "" if report.kept is None else f"{report.kept:.1%} of the update survived",
            ),
            ("not replaced", some(report.not_replaced)),
            ("changed", some(report.changed)),
            ("missing", some(report.missing)),
            ("unexpected", some(report.unexpected)),
        ],
    )
    yield from evaluation.evaluation_lines(report.evaluation)


def _verdict(report: "lorafold.VerifyReport") -> str:
    if report.adapters:
        return "a faithful merge" if report.faithful else report.verdict
    return f"{'a' if report.faithful else 'not a'} faithful copy of {report.base}"


def _times_applied(times: float) -> str:
    number = f"{round(times, 4) + 0.0:.3g}"  # adding zero turns -0 into 0
    words = {"0": "none of the update", "1": "the update once", "2": "the update twice"}
    return words.get(number, f"{number} times the update")
