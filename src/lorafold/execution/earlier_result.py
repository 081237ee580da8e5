"""Tells the earlier result in an output folder, which `--force` replaces, from all other files.

Each file that lorafold writes into a folder is marked: the fraction of a second in its time of
modification is a checksum of its name. A file that someone adds, edits or renames lacks the mark.
Where copying has lost the marks, the earlier result is the weights that a loader would take.
"""

from __future__ import annotations

import filecmp
import os
import re
import time
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from lorafold.adapters.files import ADAPTER_WEIGHTS_NAMES as ADAPTER_NAMES
from lorafold.adapters.files import PEFT_CONFIG
from lorafold.call_log import file_version
from lorafold.errors import OutputError
from lorafold.models.model import CONFIG
from lorafold.models.tokenizers import TEMPLATE, TOKENIZER
from lorafold.storage import pipelines
from lorafold.storage.checkpoints import WEIGHTS_NAMES, is_model_file, is_weights_file
from lorafold.wording import some

WORK_ENDING = ".lorafold"  # of the hidden folders that hold a run's unfinished files
FileVersions = Mapping[str, object]  # by the file's name within the folder

# What loaders look for in a folder. Of several that are there, they take the first.
_CHECKPOINTS = (pipelines.INDEX, *ADAPTER_NAMES, *WEIGHTS_NAMES)
_SHARD_OR_INDEX = re.compile(r"-\d+-of-\d+(?=\.\w+$)|\.index\.json$")
_SETTINGS = re.compile(
    rf"{TOKENIZER.pattern}|{TEMPLATE.pattern}|(generation_|(pre)?processor_)?config\.json"
    r"|modules\.json"
)
_NANOSECONDS = 10**9


def mark_files(folder: Path) -> None:
    """Marks every file in a finished output. No time of modification moves by a second or more."""
    for name in file_names(folder):
        now = time.time_ns()
        with suppress(OSError):  # some mounts keep their own times
            os.utime(folder / name, ns=(now, now - (now - _mark(name)) % _NANOSECONDS))


def _mark(name: str) -> int:
    return zlib.crc32(os.fsencode(name)) % 10**7 * 100  # NTFS counts in 100 nanoseconds


def _is_marked(folder: Path, name: str) -> bool:
    with suppress(OSError):
        return (folder / name).lstat().st_mtime_ns % _NANOSECONDS == _mark(name)
    return False


def file_names(folder: Path) -> Iterator[str]:
    """Yields the files at any depth, hidden ones too, but none of a run's or git's own."""
    for parent, folders, files in os.walk(folder):
        folders[:] = [n for n in folders if n != ".git" and not n.endswith(WORK_ENDING)]
        yield from (Path(parent, name).relative_to(folder).as_posix() for name in files)


def file_versions(folder: Path) -> FileVersions:
    """Returns what is in a folder now, so that a file that is saved there later can be told."""
    return {name: file_version(folder / name) for name in file_names(folder)}


def visible_names(folder: Path) -> list[str]:
    """Returns a folder's entries, without those that a new volume or an empty clone has too."""
    return [p.name for p in folder.iterdir() if p.name[0] != "." and p.name != "lost+found"]


def may_hold_a_result(folder: Path) -> bool:
    """Whether it has weights at its top, and is not a trainer's folder of checkpoints."""
    names = visible_names(folder)
    if any(name.startswith("checkpoint-") for name in names):
        return False
    return any(is_weights_file(n) or n == pipelines.INDEX or _is_marked(folder, n) for n in names)


@dataclass(frozen=True)
class FolderUpdate:
    """How a new result takes the place of the earlier one in a folder that exists."""

    removed: list[str]  # the earlier result's files
    added: list[str]  # the new result's files, except those that would replace a user's own
    warnings: list[str]


def plan_update(
    folder: Path, label: str, new: Collection[str], replaceable: FileVersions, staged: Path
) -> FolderUpdate:
    """Decides which files go and which come. Raises `OutputError` if another file is in the way.

    `new` are the names of the new result, whose files are in `staged` once they are written.
    `replaceable` is what the folder held when the run began, and is empty without `--force`.
    """
    present = file_versions(folder)
    old = [name for name in present if name in replaceable and replaceable[name] == present[name]]
    removed = _earlier_files(folder, old, new)
    others = sorted(present.keys() - removed)
    own = [name for name in others if name in new and not is_model_file(name)]
    blocking = [name for name in others if name in new and name not in own]
    blocking += [*_unwritable(folder, new, removed), *_preferred_by_loaders(others, new)]
    if blocking:
        raise OutputError(
            f"{label} holds {some(dict.fromkeys(blocking))}, which is no part of an earlier result "
            "but is in the way of the new one; move that away or choose another output"
        )
    warnings = []
    if differing := [name for name in own if not _is_same(folder / name, staged / name)]:
        warnings.append(f"{label} keeps its own {some(differing)}, and does not get the input's")
    if settings := list(filter(_SETTINGS.fullmatch, others)):
        warnings.append(
            f"{label} keeps {some(settings, 8)}, which this run did not write but loaders will "
            "read; delete what does not belong to the new result"
        )
    return FolderUpdate(sorted(removed), sorted(set(new) - set(own)), warnings)


def _earlier_files(folder: Path, old: Collection[str], new: Collection[str]) -> set[str]:
    files = {name for name in old if _is_marked(folder, name)}
    files |= {name for name in old if name in new and is_model_file(name)}
    checkpoints = {_whole_name(name) for name in new if is_weights_file(name)}
    files |= {name for name in old if _whole_name(name) in checkpoints}
    # With neither marks nor the new result's names, a folder's one checkpoint is the earlier one.
    for place in {PurePosixPath(name).parent for name in checkpoints}:
        here = {_whole_name(n) for n in old if PurePosixPath(n).parent == place}
        found = [name for name in _CHECKPOINTS[1:] if str(place / name) in here]
        if len(found) == 1 and not any(is_weights_file(name) for name in files & here):
            config = PEFT_CONFIG if found[0] in ADAPTER_NAMES else CONFIG
            wanted = (str(place / found[0]), str(place / config))
            files |= {name for name in old if _whole_name(name) in wanted}
    return files


def _whole_name(name: str) -> str:
    """Returns the name that a shard's or an index's checkpoint would have as one file."""
    return _SHARD_OR_INDEX.sub("", name)


def _unwritable(folder: Path, new: Collection[str], removed: Collection[str]) -> Iterator[str]:
    """Yields the folders where a new file belongs, and the files and links where a folder does."""
    yield from (name for name in new if (folder / name).is_dir())
    for parent in {str(parent) for name in new for parent in PurePosixPath(name).parents[:-1]}:
        if parent not in removed and (
            (folder / parent).is_symlink() or (folder / parent).is_file()
        ):
            yield parent


def _preferred_by_loaders(others: Collection[str], new: Collection[str]) -> Iterator[str]:
    """Yields the files that a loader would take instead of the new weights, or apply on top."""
    for name in map(PurePosixPath, {_whole_name(name) for name in new}):
        if name.name in _CHECKPOINTS:
            before = _CHECKPOINTS[: _CHECKPOINTS.index(name.name)]
            before += (PEFT_CONFIG,) if name.name in WEIGHTS_NAMES else ()
            rivals = {str(name.with_name(rival)) for rival in before}
            yield from (other for other in others if _whole_name(other) in rivals)


def _is_same(first: Path, second: Path) -> bool:
    with suppress(OSError):
        return filecmp.cmp(first, second, shallow=False)
    return False
