"""Shows an adapter that resize, convert, extract or combine has written."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from lorafold.cli.evaluation import evaluation_lines
from lorafold.cli.terminal import facts, percent, table, value_range, whereabouts
from lorafold.wording import counted, size_text, some

if TYPE_CHECKING:
    from lorafold.operations.writing import WrittenAdapter

_WORST = 5
_EXACT = 1e-6  # float32's own rounding


def lines(
    report: WrittenAdapter, deed: str, every_module: bool = False, /, **own: str | Iterable[str]
) -> Iterator[str]:
    """Yields the verdict, the labelled facts, the modules' errors, and any evaluation.

    `deed` begins the verdict. The facts in `own` come first, or replace the usual ones of the same
    label. With `every_module`, the table of errors leaves out none.
    """
    error = _whole_error(report)
    loss = "with no error" if error < _EXACT else f"with an error of {percent(error)}"
    yield f"{deed}, {loss}."
    yield whereabouts(report.output, report.size_bytes, report.dry_run)
    others = f"{counted(len(report.carried), 'tensor')} ({size_text(report.carried_bytes)})"
    others += f": {some(report.carried)}"
    usual = {
        "rank": value_range(module.rank for module in report.modules),
        "size": size_text(report.size_bytes),
        "error": error_text(report),
        "also_holds" if report.modules else "holds": others if report.carried else "",
        "not_copied": some(report.left_out, 8),
    }
    found = {label: text for label, text in own.items() if label not in usual} | usual | own
    rows = (
        ("" if index else label.replace("_", " "), text)
        for label, texts in found.items()
        for index, text in enumerate([texts] if isinstance(texts, str) else texts)
    )
    yield from facts(report, rows)
    yield from _error_table(report, every_module)
    yield from evaluation_lines(getattr(report, "evaluation", None))


def amount(report: WrittenAdapter) -> str:
    """Returns the number of modules, or of tensors if all were copied, as a LoKr's are."""
    modules = report.modules
    return counted(len(modules), "module") if modules else counted(len(report.carried), "tensor")


def error_text(report: WrittenAdapter, whole: str = "the update") -> str:
    """Returns the error of the whole adapter, and says what that is a share of."""
    if (error := _whole_error(report)) < _EXACT:
        return "none"
    included = ", counting what was skipped" if getattr(report, "skipped", ()) else ""
    return f"{percent(error)} of {whole} (by Frobenius norm){included}"


def size_change(before_bytes: int, after_bytes: int) -> str:
    """Returns a size beside the earlier one, such as `1.0 MB (was 4.0 MB)`."""
    return change(size_text(before_bytes), size_text(after_bytes))


def change(before: str, after: str) -> str:
    """Returns a figure beside the earlier one, or "" if there is no figure."""
    return after and f"{after} ({'unchanged' if before == after else f'was {before}'})"


def _whole_error(report: WrittenAdapter) -> float:
    """Returns the error that also counts what was skipped, and what an extraction omits."""
    return getattr(report, "total_error", report.error)


def _error_table(report: WrittenAdapter, every_module: bool) -> Iterator[str]:
    """Yields a table of the modules' errors, or nothing if the result is exact.

    Of many modules it shows the worst, unless this is a dry run or `every_module` is set.
    """
    modules = report.modules
    if all(module.error < _EXACT for module in modules) and not every_module:
        return
    yield ""
    shown = list(modules)
    if not (every_module or report.dry_run or len(modules) <= 2 * _WORST):
        shown = sorted(modules, key=lambda module: -module.error)[:_WORST]
        yield f"The {_WORST} modules with the largest errors (--json has all):"
    header = ["module", "rank", "error"]
    header += ["plain SVD's error"] * any(m.svd_error != m.error for m in modules)
    rows = ((m.name, m.rank, percent(m.error), percent(m.svd_error)) for m in shown)
    yield from table(header, (row[: len(header)] for row in rows))
