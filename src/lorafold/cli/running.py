"""The course of every command: check, call the library, show its report, draw it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from lorafold.cli import plots
from lorafold.cli.progress import progress_bar
from lorafold.cli.terminal import show
from lorafold.errors import UsageError

if TYPE_CHECKING:
    from lorafold.operations.reports import Report

_Report = TypeVar("_Report", bound="Report")


def perform(
    call: Callable[..., _Report],
    options: Mapping[str, Any],
    lines: Callable[[_Report], Iterable[str]],
    figure: str = "",
) -> _Report:
    """An option that is None was not given. `figure` names a module in `plots`."""
    given = {name: value for name, value in options.items() if value not in (None, [])}
    as_json, quiet, plot = (given.pop(name, None) for name in ("json", "quiet", "plot"))
    if "output" in options and "output" not in given and not given.get("dry_run"):
        raise UsageError("name the output with -o, or pass --dry-run")
    plots.check(plot)
    with progress_bar(bool(quiet), "resume" in given) as progress:
        report = call(**given, progress=progress)
    show(report, bool(as_json), lines)
    plots.draw(figure, report, plot)
    return report
