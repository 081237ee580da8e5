"""Prints reports, tables and messages. Names come from files, so none is read as markup."""

from __future__ import annotations

import json
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

import typer

from lorafold.errors import OutputError
from lorafold.wording import size_text

if TYPE_CHECKING:
    from lorafold.operations.reports import Report

_Report = TypeVar("_Report", bound="Report")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {"error": "red", "warning": "yellow", "assumed": "cyan"}
_NOTE_WIDTH = 20  # the least room for the last column of a listing


def printable(text: str) -> str:
    """Returns the text with its control characters escaped, so that it cannot steer a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def print_notice(kind: str, message: str) -> None:
    """Prints a message to stderr, labelled by its `kind`: error, warning or assumed."""
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=True)
    line = f"{kind}: {printable(message)}"
    text = Text("\n".join(wrapped(line, "", "  ")) if sys.stderr.isatty() else line)
    text.stylize(f"bold {_COLOURS[kind]}", 0, len(kind) + 1)
    console.print(text, soft_wrap=True)


def show(report: _Report, lines: Callable[[_Report], Iterable[str]], as_json: bool = False) -> None:
    """Prints a report to stdout, as its `lines` or as JSON, and its warnings to stderr."""
    try:
        if as_json:
            typer.echo(json.dumps(report.as_dict(), indent=2))
        else:
            for line in lines(report):
                is_long = len(line := printable(line)) > columns() and not line.startswith(" ")
                typer.echo("\n".join(wrapped(line, "", "")) if is_long else line)
    except BrokenPipeError:  # as after `| head`
        raise
    except OSError as error:
        raise failure_after(report, "cannot print the report", error) from error
    finally:
        for warning in report.warnings:
            print_notice("warning", warning)


def failure_after(report: object, what: str, error: OSError) -> OutputError:
    """Returns the error for a step that follows the work, which says that the output is there."""
    output = None if getattr(report, "dry_run", True) else getattr(report, "output", None)
    written = f"; {output} was written, and is complete" if output else ""
    return OutputError(f"{what}: {error.strerror or error}{written}")


def whereabouts(output: str | None, size_bytes: int, dry_run: bool) -> str:
    """Returns the line after a verdict, which says where the result is, or that there is none."""
    size = size_text(size_bytes)
    if not dry_run:
        return f"The result is in {output} ({size})."
    place = f"be in {output} ({size})" if output else f"take {size}"
    return f"The result would {place}. Nothing was written."


def facts(report: Report, rows: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Yields a report's labelled lines, and then the commits that it read from the Hub."""
    commits = (("Hub commit", f"{repo} at {sha[:7]}") for repo, sha in report.hub_commits.items())
    return labelled((*rows, *commits))


def labelled(rows: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Yields each text beside its label, and leaves out the labels that have no text.

    A text with a name that is too long to stand beside its label goes below it.
    """
    filled = [(label, printable(text)) for label, text in rows if text.strip()]
    indent = max((len(label) for label, _ in filled), default=0) + 4
    for label, text in filled:
        if indent + max(map(len, text.split())) <= columns():
            yield from wrapped(text, f"  {label}".ljust(indent), " " * indent)
        else:
            yield from [f"  {label}"] * bool(label) + wrapped(text, "    ", "    ")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Yields a table's lines, with the first column aligned left and the others right.

    No cell is ever cut: a name that would make its row too wide gets a line of its own.
    """
    cells = [list(header), *([_cell_text(value) for value in row] for row in rows)]
    full = [row for row in cells if len(row) > 1]  # a lone cell is a heading
    _, *widths = (max(map(len, column)) for column in zip(*full, strict=True))
    room = columns() - sum(width + 2 for width in widths)
    left = min(room, max(len(row[0]) for row in full))
    for first, *rest in cells:
        if rest and len(first) > left:
            yield first
            first = ""
        aligned = (text.rjust(width) for text, width in zip(rest, widths, strict=False))
        yield "  ".join([first.ljust(left), *aligned]).rstrip()


def listing(
    header: Sequence[str], rows: Iterable[Sequence[str]], numbers: Collection[int]
) -> Iterator[str]:
    """Yields a table whose first column has names, and whose last one has text that wraps.

    The columns in `numbers` are aligned right. A name that is too long gets a line of its own, and
    so does a note that has a word too long for its column.
    """
    from rich.cells import cell_len  # East Asian characters take two columns

    cells = [[*map(printable, row), *[""] * (len(header) - len(row))] for row in (header, *rows)]
    *widths, note_width = (max(map(cell_len, column)) for column in zip(*cells, strict=True))
    room = columns() - sum(width + 2 for width in widths[1:]) - 2
    limit = room - min(note_width, _NOTE_WIDTH)
    widths[0] = max(n for row in cells if (n := cell_len(row[0])) <= limit or row is cells[0])
    room = max(room - widths[0], 1)
    indent = " " * (sum(widths) + 2 * len(widths))
    for *row, note in cells:
        if cell_len(row[0]) > widths[0]:
            yield row[0]
            row[0] = ""
        gaps = (" " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True))
        padded = [gap + row[i] if i in numbers else row[i] + gap for i, gap in enumerate(gaps)]
        first, *others = wrapped(note, "", "", room) if len(note) > room else [note]
        is_too_wide = max(map(cell_len, [first, *others])) > room
        yield "  ".join([*padded, "" if is_too_wide else first]).rstrip()
        yield from wrapped(note, "  ", "  ") if is_too_wide else (indent + n for n in others)


def columns() -> int:
    """Returns the terminal's width, at least 60. In a pipe it is 80, unless COLUMNS is set."""
    return max(shutil.get_terminal_size().columns, 60)


def wrapped(text: str, first_indent: str, indent: str, width: int = 0) -> list[str]:
    """Wraps text to the terminal. Names and paths stay whole, so that they can be copied."""
    return textwrap.wrap(
        text,
        width or columns(),
        initial_indent=first_indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _cell_text(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def percent(share: float) -> str:
    """Returns a share as a percentage, with two significant digits if it is below 1%."""
    return f"{share:.1%}" if share >= 0.01 or share < 1e-6 else f"{100 * share:.2g}%"


def value_range(values: Iterable[float | None]) -> str:
    """Returns the range of the known values, as `4 to 16` or just `8`, or "" if there are none."""
    known = [value for value in values if value is not None]
    return " to ".join(dict.fromkeys(map(_cell_text, (min(known), max(known))))) if known else ""
