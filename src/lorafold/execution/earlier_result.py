"""Tells the earlier result in an output folder, which `--force` replaces, from all other files.

Each file that lorafold writes into a folder is marked: the fraction of a second in its time of
modification is a checksum of its name. A file that someone adds, edits or renames lacks the mark.
Copying loses the marks, and the first release made none. So an unmarked checkpoint counts as the
earlier result too, with its config and tokenizer, if it is of the kind that is being written.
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
from lorafold.storage.checkpoints import INDEX_ENDING, WEIGHTS_NAMES, is_model_file, is_weights_file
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
_MODEL, _MISNAMED_ADAPTER = "a model", "an adapter under a model's name"  # kinds of checkpoint
_FACTOR_KEY = re.compile(rb"[._](lora[._]|hada_w|lokr_w)")
_HEADER_BYTES = 2**20  # safetensors and torch archives both begin with their keys


def mark_files(folder: Path) -> None:
    """Marks every file in a finished output. No time of modification moves by a second or more."""
    for name in file_names(folder):
        now = time.time_ns()
        with suppress(OSError):  # some mounts keep their own times
            os.utime(folder / name, ns=(now, now - (now - _mark(name)) % _NANOSECONDS))


def _mark(name: str) -> int:
    """Returns the nanoseconds that mark a file of that name."""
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
    """Tells whether a folder has weights at its top, and is no trainer's folder of checkpoints."""
    names = visible_names(folder)
    if any(name.startswith("checkpoint-") for name in names):
        return False
    return any(is_weights_file(n) or n == pipelines.INDEX or _is_marked(folder, n) for n in names)


@dataclass(frozen=True)
class FolderUpdate:
    """The files that go and come when a new result takes the earlier one's place in a folder."""

    removed: list[str]  # the earlier result's files
    added: list[str]  # the new result's files, except those that would replace a user's own
    warnings: list[str]


@dataclass(frozen=True, kw_only=True)
class NewResult:
    """The files that are about to go into a folder."""

    names: Collection[str]
    staged: Path  # the folder that has them, once they are written
    is_adapter: bool  # or else it is a model


def plan_update(
    folder: Path, label: str, new: NewResult, replaceable: FileVersions
) -> FolderUpdate:
    """Decides which files go and which come. Raises `OutputError` if another file is in the way.

    `replaceable` is what the folder held when the run began, and is empty without `--force`.
    """
    present = file_versions(folder)
    old = {name for name in present if name in replaceable and replaceable[name] == present[name]}
    marked = {name for name in old if _is_marked(folder, name)}
    removed = marked | _unmarked_weights(folder, old, marked, new)
    removed |= _unmarked_settings(folder, old, removed, new)
    others = sorted(present.keys() - removed)
    own = [name for name in others if name in new.names and not is_model_file(name)]
    blocking = [name for name in others if name in new.names and name not in own]
    blocking += _unwritable(folder, new.names, removed)
    blocking += _preferred_by_loaders(others, new.names)
    if PEFT_CONFIG in new.names and PEFT_CONFIG not in present and CONFIG in others:
        # transformers would from then on apply the new adapter to that model.
        blocking += [name for name in others if _checkpoint_name(name) in WEIGHTS_NAMES]
    if blocking:
        raise OutputError(
            f"{label} holds {some(dict.fromkeys(blocking))}, which is no part of an earlier result "
            "but is in the way of the new one; move that away or choose another output"
        )

    def differing(names: Collection[str]) -> list[str]:
        return [name for name in sorted(names) if not _is_same(folder / name, new.staged / name)]

    warnings = []
    if marked and (edited := differing(removed - marked)):
        warnings.append(
            f"--force replaced {some(edited, 8)} in {label}, which had been edited or added since "
            "lorafold wrote the earlier result"
        )
    if kept := differing(own):
        warnings.append(
            f"{label} keeps its own {some(kept)}, and does not get the new one; to get the new "
            "one, move that away and run the command again with --force"
        )
    if settings := list(filter(_SETTINGS.fullmatch, others)):
        warnings.append(
            f"{label} keeps {some(settings, 8)}, which this run did not write but loaders will "
            "read; delete what does not belong to the new result"
        )
    return FolderUpdate(sorted(removed), sorted(set(new.names) - set(own)), warnings)


def _unmarked_weights(folder: Path, old: set[str], marked: set[str], new: NewResult) -> set[str]:
    """Returns the files of those unmarked checkpoints that the new result takes the place of."""
    written = {_checkpoint_name(name) for name in new.names if is_weights_file(name)}
    present = {_checkpoint_name(name) for name in old if is_weights_file(name)}
    ours = {_checkpoint_name(name) for name in marked if is_weights_file(name)}
    kinds = {name: kind for name in present if (kind := _kind_on_disk(folder, name))}
    # The same name is enough, unless one checkpoint is a model and the other an adapter.
    replaced = {n for n in present & written if n not in kinds or _is_like(kinds[n], new)}
    # Under another name, it has to be the one checkpoint there that the same loader would take.
    for name in written:
        if any(_parent(other) == _parent(name) for other in ours | replaced):
            continue
        wanted = {_kind(name)} - {_MODEL} if new.is_adapter else {_kind(name)}
        if PEFT_CONFIG in old and PEFT_CONFIG in new.names:  # as the first release could leave it
            wanted.add(_MISNAMED_ADAPTER)
        rivals = [n for n, kind in kinds.items() if _parent(n) == _parent(name) and kind in wanted]
        replaced |= set(rivals) if len(rivals) == 1 else set()
    return {
        name
        for name in old
        if (checkpoint := _checkpoint_name(name)) in replaced
        # No loader takes a further shard beside a marked checkpoint, so that one can stay.
        if checkpoint not in ours
        or name in new.names
        or name in (checkpoint, checkpoint + INDEX_ENDING)
    }


def _unmarked_settings(folder: Path, old: set[str], removed: set[str], new: NewResult) -> set[str]:
    """Returns the unmarked configs and tokenizer files that go with the `removed` weights.

    Unless weights like the new ones go from its folder, or from one above it, a `config.json` may
    be anything of the user's.
    """
    going = {_checkpoint_name(name) for name in removed if is_weights_file(name)}
    written = set(map(_checkpoint_name, new.names))
    homes = {_parent(n) for n in going if n in written or _is_like(_kind_on_disk(folder, n), new)}
    homes |= {home.parent for home in homes if str(home.parent / pipelines.INDEX) in old}
    candidates = {n for n in new.names if is_model_file(n) and not is_weights_file(n)}
    # An unmarked checkpoint takes its config with it, even if the new result has none.
    unmarked = {_checkpoint_name(name) for name in removed if not _is_marked(folder, name)}
    candidates |= {_config_of(folder, name) for name in unmarked - written if _kind(name)}
    # A checkpoint of another kind that stays keeps its config, and whatever files the two share.
    kinds = {_kind_on_disk(folder, name) for name in going}
    for name in {_checkpoint_name(name) for name in old - removed} - going:
        if (kind := _kind_on_disk(folder, name)) and kind not in kinds:
            of_others = {str(_parent(name) / config) for config in (CONFIG, PEFT_CONFIG)}
            of_others.discard(_config_of(folder, name))
            candidates -= {n for n in candidates if _parent(n) == _parent(name)} - of_others
    return {name for name in candidates & old if homes.intersection(PurePosixPath(name).parents)}


def _kind(checkpoint: str) -> str | None:
    """Returns `_MODEL`, or for an adapter the stem that its loader looks for, by the name alone.

    It is None for a name that no loader looks for.
    """
    path = PurePosixPath(checkpoint)
    if path.name in WEIGHTS_NAMES:
        return _MODEL
    return path.stem if path.name in ADAPTER_NAMES else None


def _kind_on_disk(folder: Path, checkpoint: str) -> str | None:
    """Returns the same as `_kind`, but tells an adapter that has a model's name by its keys."""
    kind = _kind(checkpoint)
    if kind == _MODEL and not (folder / _parent(checkpoint) / CONFIG).exists():
        with suppress(OSError), (folder / checkpoint).open("rb") as stream:
            return _MISNAMED_ADAPTER if _FACTOR_KEY.search(stream.read(_HEADER_BYTES)) else kind
    return kind


def _is_like(kind: str | None, new: NewResult) -> bool:
    """Tells whether a kind of checkpoint and the new result are both models, or both adapters."""
    return kind is not None and (kind != _MODEL) == new.is_adapter


def _config_of(folder: Path, checkpoint: str) -> str:
    is_model = _kind_on_disk(folder, checkpoint) == _MODEL
    return str(_parent(checkpoint) / (CONFIG if is_model else PEFT_CONFIG))


def _parent(name: str) -> PurePosixPath:
    return PurePosixPath(name).parent


def _checkpoint_name(name: str) -> str:
    """Returns the name that a shard's or an index's checkpoint would have as one file."""
    return _SHARD_OR_INDEX.sub("", name)


def _unwritable(folder: Path, new: Collection[str], removed: Collection[str]) -> Iterator[str]:
    """Yields each folder in a new file's place, and each file or link in a new folder's."""
    yield from (name for name in new if (folder / name).is_dir())
    for parent in {str(parent) for name in new for parent in PurePosixPath(name).parents[:-1]}:
        if parent not in removed and (
            (folder / parent).is_symlink() or (folder / parent).is_file()
        ):
            yield parent


def _preferred_by_loaders(others: Collection[str], new: Collection[str]) -> Iterator[str]:
    """Yields the files that a loader would take instead of the new weights, or apply on top."""
    for name in map(PurePosixPath, {_checkpoint_name(name) for name in new}):
        if name.name in _CHECKPOINTS:
            before = _CHECKPOINTS[: _CHECKPOINTS.index(name.name)]
            before += (PEFT_CONFIG,) if name.name in WEIGHTS_NAMES else ()
            rivals = {str(name.with_name(rival)) for rival in before}
            yield from (other for other in others if _checkpoint_name(other) in rivals)


def _is_same(first: Path, second: Path) -> bool:
    with suppress(OSError):
        return filecmp.cmp(first, second, shallow=False)
    return False
