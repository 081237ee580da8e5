"""Lists the checkpoints in a trainer's run folder, in the order in which they were saved."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lorafold.adapters.files import ADAPTER_WEIGHTS_NAMES
from lorafold.errors import InputError
from lorafold.storage.checkpoints import INDEX_ENDING, WEIGHTS_NAMES
from lorafold.storage.containers import ARCHIVE, container_for
from lorafold.storage.hub import HubAccess
from lorafold.storage.opening import open_checkpoint
from lorafold.storage.pipelines import INDEX
from lorafold.storage.sources import local_path
from lorafold.wording import some

_NUMBERED = re.compile(r"(?P<unit>checkpoint|step|epoch|iter)[-_]?(?P<number>\d+)")
_FILE_STEMS = (
    _NUMBERED,  # mmpretrain
    re.compile(r"(?P<number>\d+)_(?P<name>adapters)"),  # mlx-lm
    re.compile(r"(?P<name>adapter)_(?P<number>\d+)"),  # torchtune, before it wrote folders
    re.compile(r"(?P<name>.+)-(?P<unit>step)(?P<number>\d+)"),  # kohya, by steps
    re.compile(r"(?P<name>.+)(?<!-of)-(?P<number>\d{6})"),  # kohya, by epochs
    re.compile(r"(?P<name>.+)_(?P<number>\d{9})(?P<tail>_\w+)?"),  # ai-toolkit
)
_TRAINER_STATE = re.compile(r"(optimi[sz]er|scheduler|rng_state|random_states)([-_]\d+)?")
_FINAL_FOLDERS = ("final", "final_checkpoint", "checkpoint-final")
_INNER_FOLDERS = ("adapter_model", "unet", "transformer")  # where some scripts put the weights
_USUAL_FILES = (*ADAPTER_WEIGHTS_NAMES, *WEIGHTS_NAMES, INDEX)


class RunCheckpoint(NamedTuple):
    """One checkpoint of a run, with the step or epoch in its name. The final one has none."""

    path: str
    step: int | None


class _NumberedFile(NamedTuple):
    """A file of weights whose name has a step or an epoch."""

    name: str
    series: str  # the name without its number and ending, which the final file has
    unit: str
    number: int


def checkpoints_in(source: object) -> list[RunCheckpoint]:
    """Returns the checkpoints of a local run folder, the final one last, or [] if it is no run."""
    if not isinstance(source, str | os.PathLike):
        return []
    label = os.fspath(source)
    if not label or not os.path.isdir(folder := local_path(label)):
        return []
    try:
        names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise InputError(f"cannot list {label}: {error.strerror or error}") from error
    found = _in_folders(folder, names) or _in_files(folder, names, label)
    return [RunCheckpoint(str(Path(label, name)), step) for name, step in found]


def _in_folders(folder: Path, names: list[str]) -> list[tuple[str, int | None]]:
    """Lists checkpoints that are folders. The empty name stands for the run's own folder."""
    numbered = sorted(
        (found["unit"], int(found["number"]), name)
        for name in names
        if (found := _NUMBERED.fullmatch(name)) and (folder / name).is_dir()
    )
    if not numbered:
        return []
    if numbered[0][0] != numbered[-1][0]:
        raise _unordered(str(folder), numbered[0][2], numbered[-1][2])
    finals = [name for name in _FINAL_FOLDERS if (folder / name).is_dir()]
    finals = finals or [""] * _has_weights(folder)
    steps = [*((name, number) for _, number, name in numbered), *((n, None) for n in finals[:1])]
    return [(_with_inner_folder(folder, name), step) for name, step in steps]


def _with_inner_folder(folder: Path, name: str) -> str:
    inner = [own for own in _INNER_FOLDERS if _has_weights(folder / name / own)]
    has_adapter = any((folder / name / own).exists() for own in (*ADAPTER_WEIGHTS_NAMES, INDEX))
    return str(Path(name, inner[0])) if len(inner) == 1 and not has_adapter else name


def _has_weights(folder: Path) -> bool:
    return any(
        (folder / (name + end)).exists() for name in _USUAL_FILES for end in ("", INDEX_ENDING)
    )


def _in_files(folder: Path, names: list[str], label: str) -> list[tuple[str, int | None]]:
    """Lists checkpoints that are files. Of one that was saved twice, the safetensors is taken."""
    weights = [name for name in names if container_for(name) and (folder / name).is_file()]
    weights.sort(key=lambda name: container_for(name) is not ARCHIVE)
    by_stem = {Path(name).stem: name for name in weights}
    files = list(_numbered_files(by_stem))
    series = sorted({file.series for file in files})
    if not files or (_has_weights(folder) and series not in (["adapters"], ["adapter"])):
        return []
    if len(series) > 1:
        raise InputError(
            f"{label} holds the checkpoints of several runs ({some(series)}); name the files of "
            "the one to compare"
        )
    steps = {file.name: file.number for file in files}
    if len({file.unit for file in files}) > 1:
        steps = _recorded_steps(folder, files, label)
    final = [(by_stem[series[0]], None)] if series[0] in by_stem else []
    return [*sorted(steps.items(), key=lambda entry: entry[1]), *final]


def _numbered_files(by_stem: dict[str, str]) -> Iterator[_NumberedFile]:
    for stem, name in by_stem.items():
        found = next(filter(None, (pattern.fullmatch(stem) for pattern in _FILE_STEMS)), None)
        if found and not _TRAINER_STATE.fullmatch(stem):
            parts = found.groupdict("")
            series = parts.get("name", "") + parts.get("tail", "")
            yield _NumberedFile(name, series, parts.get("unit", ""), int(parts["number"]))


def _recorded_steps(folder: Path, files: list[_NumberedFile], label: str) -> dict[str, int]:
    """Returns each file's step where some are named by epoch, from the header that kohya writes."""
    steps = {file.name: file.number for file in files if file.unit == "step"}
    for file in (file for file in files if file.name not in steps):
        header = open_checkpoint(folder / file.name, HubAccess(download=False)).metadata
        if not header.get("ss_steps", "").isdecimal():
            other = next(other for other in files if other.unit != file.unit)
            raise _unordered(label, file.name, other.name)
        steps[file.name] = int(header["ss_steps"])
    return steps


def _unordered(label: str, first: str, second: str) -> InputError:
    return InputError(
        f"{label} numbers its checkpoints in two ways, as in {first} and {second}, so their order "
        "is unknown; name the checkpoints one by one"
    )
