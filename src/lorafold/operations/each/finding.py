"""Finds the adapters in a folder, at any depth, from the names of its files alone."""

from __future__ import annotations

import os
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from lorafold.adapters.companions import BASE_WEIGHTS, TRAINER_STATE, VALUE_HEADS, module_folder
from lorafold.adapters.files import ADAPTER_WEIGHTS_NAMES, PEFT_CONFIG
from lorafold.errors import UsageError
from lorafold.models.model import CONFIG
from lorafold.storage.checkpoints import INDEX_ENDING, WEIGHTS_NAMES
from lorafold.storage.containers import ARCHIVE, container_for
from lorafold.storage.files import File, Folder, LocalFile, LocalFolder, real_path
from lorafold.storage.hub import HubAccess
from lorafold.storage.sources import locate

TOP = PurePosixPath()
_SHARD = re.compile(r"-\d+-of-\d+\.\w+$")
_OPTIMISER_FOLDER = re.compile(r"global_step\d+")  # DeepSpeed's, inside a checkpoint
_SYSTEM_FOLDERS = ("__MACOSX", "$RECYCLE.BIN", "System Volume Information", "lost+found", "@eaDir")


@dataclass(frozen=True)
class Candidate:
    """A file or folder that is named like an adapter. Only its header can tell if it is one."""

    path: PurePosixPath  # within the library
    weights: str | None = None  # for a folder, the name of the weights file that it may have

    @property
    def is_folder(self) -> bool:
        """Whether all of a folder is the one adapter."""
        return self.weights is not None

    @property
    def home(self) -> PurePosixPath:
        """The folder that its weights lie in."""
        return self.path if self.is_folder else self.path.parent

    @property
    def stem(self) -> str:
        """Its name without the ending, if it is a file."""
        return self.path.name if self.is_folder else self.path.stem


@dataclass(frozen=True)
class Library:
    """A folder of many adapters, with the names of all its files."""

    label: str
    folder: Folder
    files: Mapping[PurePosixPath, Collection[str]]  # the files directly in each subfolder
    unreadable: Mapping[PurePosixPath, str] = field(default_factory=dict)  # folders, and why
    warnings: Sequence[str] = ()
    has_left_out: bool = False  # whether the folder that was not to be listed lies in it

    @staticmethod
    def at(source: object, without: Path | None = None) -> Library:
        """Lists a local folder or one on the Hub, but nothing in the folder `without`."""
        if not isinstance(source, str | os.PathLike):
            raise UsageError(f"--each needs a folder of adapters, not a {type(source).__name__}")
        location = locate(source, HubAccess(download=False))
        if location.name:
            raise UsageError(
                f"--each needs a folder of adapters, and {location.label} is a file; leave out "
                "--each, or name its folder"
            )
        if isinstance(location.folder, LocalFolder):
            return _walked(location.label, location.folder, without)
        files = defaultdict(set)
        for path in map(PurePosixPath, location.folder.names):
            if all(map(_is_shown, path.parts)):
                files[path.parent].add(path.name)
        return Library(location.label, location.folder, dict(files))

    @property
    def root(self) -> Path | None:
        """Where it lies on this machine, if it does."""
        return self.folder.path if isinstance(self.folder, LocalFolder) else None

    def source(self, path: PurePosixPath) -> Path | str:
        """Returns a file or folder in it as a command takes it. A `Path` has no `:STRENGTH`."""
        if self.root:
            return self.root / path
        return self.label if path == TOP else f"{self.label.rstrip('/')}/{path}"

    def file(self, path: PurePosixPath) -> File:
        """Returns one of the listed files."""
        if self.root:
            return LocalFile(self.root / path, is_watched=False)
        found = self.folder.find(str(path))
        assert found
        return found

    def candidates(self) -> list[Candidate]:
        """Returns all that may be an adapter, with each folder before whatever is inside it."""
        found: dict[PurePosixPath, Candidate] = {}
        for home in sorted(self.files, key=lambda path: path.parts):
            is_part = module_folder(f"{home.name}/") or _OPTIMISER_FOLDER.fullmatch(home.name)
            if not (is_part and home.parent in found and self._is_part(home)):
                found |= {one.path: one for one in _candidates_in(home, self.files[home])}
        return sorted(found.values(), key=lambda one: natural_order(one.path))

    def _is_part(self, home: PurePosixPath) -> bool:
        """Says whether a subfolder of an adapter has only a head or an optimiser's state."""
        weights = filter(is_weights_name, self.files[home])
        return all(name in WEIGHTS_NAMES or name.endswith("_states.pt") for name in weights)


def is_weights_name(name: str) -> bool:
    """Says whether a file's name is one that an adapter's weights may have."""
    return container_for(name) is not None or name in ADAPTER_WEIGHTS_NAMES


def _candidates_in(home: PurePosixPath, names: Collection[str]) -> Iterator[Candidate]:
    """Yields a folder if its files are one adapter or model, and then its other weights files."""
    files = [n for n in names if is_weights_name(n) and not _is_trainer_state(n)]
    own = [n for n in (*ADAPTER_WEIGHTS_NAMES, *WEIGHTS_NAMES) if n in names]
    indexes = [name for name in names if name.endswith(INDEX_ENDING)]
    parts = {*own, *BASE_WEIGHTS, *VALUE_HEADS, *(filter(_SHARD.search, files) if indexes else ())}
    loose = [name for name in files if name not in parts]
    has_config = PEFT_CONFIG in names or CONFIG in names
    if indexes or (own and (has_config or (own[0] in ADAPTER_WEIGHTS_NAMES and not loose))):
        yield Candidate(home, weights=[*own, *indexes][0])
        files = loose
    elif PEFT_CONFIG in names and len(files) <= 1:  # with no weights at all, it will fail by name
        yield Candidate(home, weights=next(iter(files), ""))
        files = []
    yield from (Candidate(home / name) for name in files)


def _is_trainer_state(name: str) -> bool:
    """Says whether a file is an optimiser's or the like. A LoRA may be `sampler.safetensors`."""
    is_pickled = container_for(name) is ARCHIVE
    return is_pickled and bool(TRAINER_STATE.match(name))


def _is_shown(name: str) -> bool:
    """Says whether a name is no system's own, as macOS's `._name` and a hidden work folder are."""
    return not name.startswith(".") and name not in _SYSTEM_FOLDERS


def natural_order(path: PurePosixPath) -> list[object]:
    """Returns a key by which `checkpoint-500` comes before `checkpoint-1000`."""
    words = (re.split("([0-9]+)", part.casefold()) for part in path.parts)
    keys = [[int(w) if i % 2 else w for i, w in enumerate(part)] for part in words]
    return [list(zip(keys, path.parts, strict=True))]


def _walked(label: str, folder: LocalFolder, without: Path | None) -> Library:
    """Lists a local folder. It follows links, but enters no folder twice and never goes up.

    Links come last, so that a folder which can be reached without one is listed under its own name.
    """
    files: dict[PurePosixPath, Collection[str]] = {}
    unreadable, warnings, has_left_out = {}, [], False
    root, seen = real_path(folder.path), set[Path]()
    pending = deque([(TOP, root)])
    while pending:
        home, real = pending.popleft()
        if without and real.is_relative_to(without) and not root.is_relative_to(without):
            has_left_out = True
        elif real in seen or real in root.parents:
            warnings.append(f"{folder.path / home} leads back to {real}, so it is not followed")
        else:
            seen.add(real)
            try:
                files[home], subfolders = _entries(real)
            except OSError as error:
                unreadable[home] = f"cannot read {folder.path / home}: {error.strerror or error}"
                continue
            for path in subfolders:
                add = pending.append if path.is_symlink() else pending.appendleft
                add((home / path.name, real_path(path)))
    return Library(label, folder, files, unreadable, warnings, has_left_out)


def _entries(folder: Path) -> tuple[set[str], list[Path]]:
    """Returns the names of a folder's files, with broken links but no pipes, and its subfolders."""
    paths = [path for path in folder.iterdir() if _is_shown(path.name)]
    files = {path.name for path in paths if os.path.isfile(path) or not os.path.exists(path)}
    return files, sorted(path for path in paths if path.name not in files and os.path.isdir(path))
