"""Runs a command: checks its options, calls the library, and shows and draws the report."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import typer

from lorafold.cli import each, plots
from lorafold.cli.progress import progress_bar
from lorafold.cli.terminal import print_notice, show
from lorafold.errors import UsageError

if TYPE_CHECKING:
    from lorafold.operations.reports import Report

_Report = TypeVar("_Report", bound="Report")


def run_command(
    function: Callable[..., _Report],
    *arguments: object,
    options: Mapping[str, Any],
    lines: Callable[[_Report], Iterable[str]],
    figure: str = "",
) -> _Report:
    """Calls a public function under a progress bar, shows its report, and returns that.

    `options` has every option of the command, as None if the user did not give it. `--json`,
    `--quiet` and `--plot` are handled here. The others that were given go to `function`, after
    `arguments`, so its own defaults hold for the rest. `lines` turns the report into text, and
    `figure` names the module in `plots` that draws it. With `--each`, the command ends here.
    """
    given = {name: value for name, value in options.items() if value not in (None, [])}
    as_json, quiet = given.pop("json", False), given.pop("quiet", False)
    plot_path = given.pop("plot", None)
    if "output" in options and "output" not in given and not given.get("dry_run"):
        raise UsageError(
            "say where to write the result with -o OUT, or pass --dry-run to write nothing"
        )
    if given.get("each"):
        if plot_path:
            raise UsageError(
                "--plot draws one adapter, so it does not go with --each; leave one out"
            )
        _run_each(function, arguments, given, as_json=as_json, quiet=quiet)
    plots.check(plot_path)
    with progress_bar(quiet=quiet, resumes="resume" in given) as progress:
        report = function(*arguments, **given, progress=progress)
    show(report, lines, as_json=as_json)
    plots.draw(figure, report, plot_path)
    return report


def _run_each(
    function: Callable[..., Any],
    arguments: Iterable[object],
    given: Mapping[str, Any],
    *,
    as_json: bool,
    quiet: bool,
) -> NoReturn:
    """Runs a command on a folder, names each adapter that failed, and exits with 1 if any did."""
    writes = "output" in given and not given.get("dry_run")
    with progress_bar(quiet=quiet, resumes=writes, counts_adapters=True) as progress:
        report = function(*arguments, **given, progress=progress)
    show(report, each.lines, as_json=as_json)
    for problem in each.problems(report):
        print_notice("error", problem)
    raise typer.Exit(1 if report.failed else 0)
