"""Declares the command `lorafold metadata`, and turns its report into text."""

import json
import shutil
import textwrap
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any

import lorafold
from lorafold.cli import options as o
from lorafold.cli.running import run_command
from lorafold.cli.terminal import facts, printable, whereabouts
from lorafold.wording import some

_VALUE_LINES = 3  # a list of tags or a chat template would fill the screen


@o.with_options(
    "output set remove strip dry_run force",
    common="output strip set remove dry_run force",
    output=o.output("Where to write the copy: a file of the same format, or a folder."),
    set=o.option("--set", "KEY=VALUE", "Add or replace an entry. May repeat.", list[str]),
    remove=o.option(
        "--remove", "REGEX", "Remove the entries whose keys match. May repeat.", list[str]
    ),
    strip=o.switch(
        "--strip", "Remove what may be private: paths, lists of datasets and tags, and comments."
    ),
)
def command(
    file: Annotated[str, o.argument("FILE", f"The adapter or model: {o.SOURCE}.")], **options: Any
) -> None:
    """Show a file's metadata, or write an edited copy.

    Examples:
      # Show what the trainer recorded
      lorafold metadata trained.safetensors
      # Write a copy to publish, without paths, dataset lists and comments
      lorafold metadata trained.safetensors -o public.safetensors --strip
    """
    edits = any(options[name] for name in ("set", "remove", "strip"))
    if not edits and options["output"] is None:
        del options["output"]  # showing needs none
    run_command(lorafold.metadata, file, options=options, lines=partial(_lines, edits=edits))


def _lines(report: "lorafold.MetadataReport", edits: bool) -> Iterator[str]:
    return _changes(report) if edits else _headers(report)


def _changes(report: "lorafold.MetadataReport") -> Iterator[str]:
    touched = (report.removed, report.changed, report.added, report.edited_files, report.left_out)
    how = " with new metadata" if any(touched) else ", whose metadata needed no change"
    deed = f"{'Would copy' if report.dry_run else 'Copied'} {report.source}{how}"
    yield f"{deed}."
    yield whereabouts(report.output, report.size_bytes, report.dry_run)
    kept = sorted(report.metadata.keys() - {*report.changed, *report.added})
    yield from facts(
        report,
        [
            ("removed", ", ".join(report.removed)),
            ("changed", ", ".join(report.changed)),
            ("added", ", ".join(report.added)),
            ("kept", some(kept, 8)),
            ("edited", some(report.edited_files, 8)),
            ("not copied", some(report.left_out, 8)),
        ],
    )


def _headers(report: "lorafold.MetadataReport") -> Iterator[str]:
    """Yields each header once, under the names of all the files that have it."""
    from lorafold.publishing.provenance import KEY

    count = len(report.metadata)
    yield f"{report.source} has {count or 'no'} metadata {'entry' if count == 1 else 'entries'}."
    yield from facts(report, [("made by", report.recipe.text if report.recipe else "")])
    groups: dict[tuple[str, ...], list[str]] = {}
    for file in report.files:
        is_shown = report.recipe and not report.recipe.problem
        entries = {k: v for k, v in file.metadata.items() if not (k == KEY and is_shown)}
        groups.setdefault(tuple(_entries(entries)), []).append(file.name)
    for lines, names in groups.items():
        if lines:
            yield from ["", some(names)] if len(groups) > 1 else [""]
            yield from lines
    if any(line.endswith(" ...") for lines in groups for line in lines):
        yield from ("", "Values that end in ... are cut short. --json has them whole.")


def _entries(entries: Mapping[str, object]) -> Iterator[str]:
    from rich.cells import chop_cells  # East Asian characters take two columns

    width = max(shutil.get_terminal_size().columns, 60) - 4
    for key, value in sorted(entries.items()):
        text = f"{key}: {value if isinstance(value, str) else _spelled(value)}"
        wrapped = textwrap.wrap(printable(text[: 8 * width]), width, break_on_hyphens=False)
        lines = [part for line in wrapped for part in chop_cells(line, width)]
        if len(lines) > _VALUE_LINES or len(text) > 8 * width:
            *lines, last = lines[:_VALUE_LINES]
            lines.append(f"{chop_cells(last, width - 4)[0]} ...")
        yield from (" " * (4 if index else 2) + line for index, line in enumerate(lines))


def _spelled(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr, skipkeys=True)
