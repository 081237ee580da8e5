"""Everything that is shown. Names come from files, so they are printed as text, never as markup."""

from __future__ import annotations

import json
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, TypeVar

import typer

if TYPE_CHECKING:
    from lorafold.operations.reports import Report
    from lorafold.storage.hub import Progress

_Report = TypeVar("_Report", bound="Report")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_COLOURS = {"error": "red", "warning": "yellow", "assumed": "cyan"}
_signals: list[int] = []


def interrupt(signal: int, frame: object) -> None:
    """Is also remembered, since torch swallows an interrupt that comes during its import."""
    _signals.append(signal)
    raise KeyboardInterrupt


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def complain(kind: str, message: str) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=True)
    text = Text.assemble((f"{kind}: ", f"bold {_COLOURS[kind]}"), printable(message))
    console.print(text, soft_wrap=True)


@contextmanager
def progress_bar(quiet: bool, resumes: bool = False) -> Iterator[Progress]:
    """Also reports Ctrl-C, once the bar is gone."""
    try:
        with nullcontext() if quiet or not sys.stderr.isatty() else _bar() as bar:

            def progress(stage: str, done: int, total: int) -> None:
                if _signals:
                    raise KeyboardInterrupt
                if bar:
                    bar(stage, done, total)

            yield progress
    except KeyboardInterrupt:
        complain(
            "error", f"interrupted; {'run it again to go on' if resumes else 'nothing was written'}"
        )
        raise typer.Exit(130) from None


@contextmanager
def _bar() -> Iterator[Progress]:
    from rich import progress as parts
    from rich.console import Console

    bar = parts.Progress(
        parts.TextColumn("{task.description}", markup=False),
        parts.BarColumn(),
        parts.DownloadColumn(),
        parts.TransferSpeedColumn(),
        parts.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
    )
    stages: dict[str, parts.TaskID] = {}

    def update(stage: str, done: int, total: int) -> None:
        if stage not in stages:
            for earlier in stages.values():
                bar.update(earlier, visible=False)
            stages[stage] = bar.add_task(printable(stage), total=total)
        bar.update(stages[stage], completed=done, total=total, visible=True)

    with bar:
        yield update


def show(report: _Report, as_json: bool, lines: Callable[[_Report], Iterable[str]]) -> None:
    """The report goes to stdout, and its warnings to stderr."""
    if as_json:
        print(json.dumps(report.as_dict(), indent=2))
    else:
        for line in lines(report):
            typer.echo(printable(line))
    for warning in report.warnings:
        complain("warning", warning)


def facts(rows: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Labelled lines; those with nothing to say are left out."""
    filled = [row for row in rows if row[1]]
    indent = max((len(label) for label, _ in filled), default=0) + 4
    for label, text in filled:
        yield from textwrap.wrap(
            printable(text),
            max(shutil.get_terminal_size().columns, 60),
            initial_indent=f"  {label}".ljust(indent),
            subsequent_indent=" " * indent,
            break_long_words=False,
            break_on_hyphens=False,
        )


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """The first column is aligned left, and the others right. No cell is ever cut."""
    cells = [list(header), *([cell(value) for value in row] for row in rows)]
    full = (row for row in cells if len(row) > 1)  # a lone cell is a heading
    widths = [max(map(len, column)) for column in zip(*full, strict=True)]
    for first, *rest in cells:
        aligned = (text.rjust(width) for text, width in zip(rest, widths[1:], strict=False))
        yield "  ".join([first.ljust(widths[0]), *aligned]).rstrip()


def cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.01 or share < 1e-6 else f"{100 * share:.2g}%"


def span(values: Iterable[float | None]) -> str:
    """`8`, or `4 to 16`."""
    known = [value for value in values if value is not None]
    return " to ".join(dict.fromkeys(map(cell, (min(known), max(known))))) if known else ""
