"""Shows the progress bar, and handles Ctrl-C."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

import typer

from lorafold.call_log import BEFORE_COMMIT
from lorafold.cli.terminal import print_notice, printable

if TYPE_CHECKING:
    from lorafold.storage.hub import Progress


_signals: list[int] = []  # remembered, since torch swallows an interrupt during its import
_committing = threading.Event()
# The stages that count the bytes of files, by their first word. The others count steps, tokens or
# passes through a model, so they show only the share that is done.
_BYTE_STAGES = ("Downloading", "Merging", "Verifying", "Shrinking", "Copying", "Writing")


def interrupt(signal: int, frame: object) -> None:
    """Handles Ctrl-C. Once the output is being moved into place, the command finishes instead."""
    if not _committing.is_set():
        _signals.append(signal)
        raise KeyboardInterrupt


def _stop_if_interrupted() -> None:
    if _signals:
        raise KeyboardInterrupt


def _begin_commit() -> None:
    _stop_if_interrupted()
    _committing.set()


@contextmanager
def progress_bar(
    quiet: bool, resumes: bool = False, counts_adapters: bool = False
) -> Iterator[Progress]:
    """Yields the library's progress callback, and reports a Ctrl-C once the bar is gone.

    A job that `counts_adapters`, and not bytes, has many outputs. So Ctrl-C stops it even after the
    first has been moved into place.
    """
    token = BEFORE_COMMIT.set(_stop_if_interrupted if counts_adapters else _begin_commit)
    try:
        with nullcontext() if quiet or not sys.stderr.isatty() else _bar(counts_adapters) as bar:

            def progress(stage: str, done: int, total: int) -> None:
                _stop_if_interrupted()
                if bar:
                    bar(stage, done, total)

            yield progress
    except KeyboardInterrupt:
        print_notice(
            "error", f"interrupted; {'run it again to go on' if resumes else 'nothing was written'}"
        )
        raise typer.Exit(130) from None
    finally:
        BEFORE_COMMIT.reset(token)


@contextmanager
def _bar(counts_adapters: bool) -> Iterator[Progress]:
    from rich import progress as parts
    from rich.console import Console
    from rich.text import Text

    class Amount(parts.ProgressColumn):
        """Shows a count of adapters, or bytes and their speed, or else a percentage."""

        def render(self, task: parts.Task) -> Text:
            if counts_adapters:
                return parts.MofNCompleteColumn().render(task)
            if not task.description.startswith(_BYTE_STAGES):
                return parts.TaskProgressColumn().render(task)
            columns = parts.DownloadColumn(), parts.TransferSpeedColumn()
            return Text(" ").join(column.render(task) for column in columns)

    bar = parts.Progress(
        parts.TextColumn("{task.description}", markup=False),
        parts.BarColumn(),
        Amount(),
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
