"""Shows an adapter that convert, extract or combine has written."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from lorafold.cli.terminal import facts, percent, span, table
from lorafold.wording import counted, size_text, some

if TYPE_CHECKING:
    from lorafold.operations.rewriting.writing import WrittenAdapter

_WORST = 5
_EXACT = 1e-6  # float32's own rounding


def lines(
    report: WrittenAdapter,
    verbs: tuple[str, str],
    before: Iterable[tuple[str, str]],
    after: Iterable[tuple[str, str]],
) -> Iterator[str]:
    """`verbs` are for a run and for a dry run, and the facts go around those that all have."""
    modules, carried, is_exact = report.modules, report.carried, report.error < _EXACT
    if not is_exact:
        every = report.dry_run or len(modules) <= 2 * _WORST
        shown = modules if every else sorted(modules, key=lambda m: -m.error)[:_WORST]
        title = "module" if every else f"the {_WORST} largest errors (--json has all)"
        yield from table(
            (title, "rank", "error"), ((m.name, m.rank, percent(m.error)) for m in shown)
        )
        yield ""
    into = f" into {report.output}" if report.output else ""
    yield f"{verbs[report.dry_run]}{into} ({report.to})"
    ranks = f"{len(modules):,} of rank {span(module.rank for module in modules)}"
    yield from facts(
        [
            *before,
            ("modules", ranks if modules else ""),
            ("size", size_text(report.size_bytes)),
            ("error", "none" if is_exact else f"{percent(report.error)} of the update"),
            ("carried", f"{counted(len(carried), 'tensor')}: {some(carried)}" if carried else ""),
            *after,
        ]
    )
