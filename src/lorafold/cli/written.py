"""Shows an adapter that resize, convert, extract or combine has written."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from lorafold.cli.evaluation import evaluation_lines
from lorafold.cli.terminal import facts, percent, table, value_range
from lorafold.wording import counted, size_text, some

if TYPE_CHECKING:
    from lorafold.operations.writing import WrittenAdapter

_WORST = 5
_EXACT = 1e-6  # float32's own rounding


def error_table(report: WrittenAdapter, every_module: bool = False) -> Iterator[str]:
    """Yields a table of the modules' errors, or nothing if the result is exact.

    Of many modules it shows the worst, unless this is a dry run or `every_module` is set.
    """
    modules = report.modules
    if all(module.error < _EXACT for module in modules) and not every_module:
        return
    every_module = every_module or report.dry_run or len(modules) <= 2 * _WORST
    shown = modules if every_module else sorted(modules, key=lambda m: -m.error)[:_WORST]
    title = "module" if every_module else f"the {_WORST} largest errors (--json has all)"
    header = [title, "rank", "error", *["SVD's"] * any(m.svd_error != m.error for m in modules)]
    rows = ((m.name, m.rank, percent(m.error), percent(m.svd_error)) for m in shown)
    yield from table(header, (row[: len(header)] for row in rows))
    yield ""


def summary(
    report: WrittenAdapter, verbs: tuple[str, str], dialect: str, **own: str | Iterable[str]
) -> Iterator[str]:
    """Yields the headline and the labelled facts of a written adapter, and any evaluation.

    `verbs` begin the headline of a run and of a dry run. The facts in `own` come first, or replace
    the usual ones of the same label.
    """
    modules, carried = report.modules, report.carried
    into = f" into {report.output}" if report.output else ""
    # Methods other than plain LoRA are carried over tensor by tensor.
    amount = counted(len(modules), "module") if modules else counted(len(carried), "tensor")
    yield f"{verbs[report.dry_run]} {amount}{into} ({dialect})"
    usual = {
        "rank": value_range(module.rank for module in modules),
        "size": size_text(report.size_bytes),
        "error": error_text(report),
        "carried": f"{counted(len(carried), 'tensor')}: {some(carried)}" if carried else "",
        "left_out": some(report.left_out, 8),
    }
    found = {label: text for label, text in own.items() if label not in usual} | usual | own
    rows = (
        (label.replace("_", " "), text)
        for label, texts in found.items()
        for text in ([texts] if isinstance(texts, str) else texts)
    )
    yield from facts(report, rows)
    yield from evaluation_lines(getattr(report, "evaluation", None))


def error_text(report: WrittenAdapter) -> str:
    """Returns the headline error, which counts what was skipped and what an extraction omits."""
    error = getattr(report, "total_error", report.error)
    included = ", counting what was skipped" if getattr(report, "skipped", ()) else ""
    return "none" if error < _EXACT else f"{percent(error)} of the update{included}"
