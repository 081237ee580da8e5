"""Exchanges files within a folder that has to stay itself, in a way that can be undone.

The folder may be a mount point or someone's working folder, so it cannot be renamed. The old files
move to `old` in the run's work folder, and the new ones come from `new`. Meanwhile a record lists
the new ones, so that a run that fails or is killed in between can be rolled back.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from lorafold.execution.earlier_result import FolderUpdate, file_names
from lorafold.execution.journal import flush
from lorafold.storage.checkpoints import INDEX_ENDING, is_weights_file
from lorafold.storage.pipelines import INDEX

_RECORD = "exchange.json"
_VERSION = 1


def exchange(folder: Path, work: Path, update: FolderUpdate) -> None:
    """Carries out an update. The weights go first and come last, so they never load half-way."""
    draft = work / f"{_RECORD}.new"
    draft.write_text(json.dumps({"version": _VERSION, "added": update.added}))
    flush(draft)
    draft.replace(work / _RECORD)
    flush(work)
    _move(sorted(update.removed, key=_entry_points_last, reverse=True), folder, work / "old")
    _move(sorted(update.added, key=_entry_points_last), work / "new", folder)
    for parent in {(folder / name).parent for name in (*update.removed, *update.added)}:
        flush(parent)
    (work / _RECORD).unlink()
    flush(work)


def is_half_done(work: Path) -> bool:
    """Tells whether an exchange began and did not end."""
    return (work / _RECORD).exists()


def roll_back(folder: Path, work: Path) -> None:
    """Gives the folder the files that it had before an exchange that is half done."""
    record = json.loads((work / _RECORD).read_text())
    arrived = [n for n in record["added"] if (folder / n).exists()]
    arrived = [n for n in arrived if not (work / "new" / n).exists()]
    _move(sorted(arrived, key=_entry_points_last, reverse=True), folder, work / "new")
    _move(sorted(file_names(work / "old"), key=_entry_points_last), work / "old", folder)
    (work / _RECORD).unlink()


def _entry_points_last(name: str) -> tuple[bool, bool, bool]:
    """Returns a sort key that puts last the files by which loaders find a checkpoint."""
    return name == INDEX, name.endswith(INDEX_ENDING), is_weights_file(name)


def _move(names: Iterable[str], source: Path, target: Path) -> None:
    """Moves files from one tree to another, and removes the subfolders that this leaves empty."""
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(target / name)
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (source / parent).rmdir()
