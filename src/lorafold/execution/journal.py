"""Notes the work that is safely on the disk, so that an interrupted run can go on.

The file has one JSON value a line: first what the run is, and then one `[key, value, tensors]` for
each piece of work, where `tensors` names a file beside it, or is null.
"""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from lorafold.deferred import torch
from lorafold.errors import OutputError
from lorafold.wording import some

VERSION = 4  # it rises when work is divided in another way, since keys count the pieces
LAID_OUT = "laid out"  # the key that says that the output's files exist at their full sizes
_FILE = "journal.jsonl"
_FLUSH_SECONDS = 1.0


@dataclass(frozen=True)
class JobIdentity:
    """All that decides the bytes of a run's output, which a resumed run must have unchanged."""

    releases: dict[str, str]  # of lorafold and torch
    plan: str  # a hash
    inputs: dict[str, list[int]]  # each file's size and time of change
    commits: dict[str, str]  # of the Hub repositories that are streamed

    @staticmethod
    def of(
        plan: Iterable[object], inputs: Iterable[Path], commits: Mapping[str, str]
    ) -> JobIdentity:
        """Returns the identity of a run, given the parts of its plan and its input files.

        The parts are hashed by their `ascii` text, so that must be the same in every process.
        """
        from importlib.metadata import version

        digest = hashlib.sha256()
        paths = [path.resolve() for path in inputs]
        for part in (*plan, paths):  # in order, since two adapters may be alike in all else
            digest.update(ascii(part).encode())
        states = {str(path): path.stat() for path in paths}
        return JobIdentity(
            releases={package: version(package) for package in ("lorafold", "torch")},
            plan=digest.hexdigest(),
            inputs={n: [s.st_size, s.st_mtime_ns] for n, s in states.items()},
            commits=dict(commits),
        )


@dataclass(frozen=True)
class JournalRecord:
    """The result of one piece of work, in the form that a journal stores."""

    value: Any  # plain JSON
    tensors: Mapping[str, torch.Tensor] = field(default_factory=dict)
    paths: Iterable[Path] = ()  # the files that the work wrote to


class Journal:
    """The list on disk of the work that a run has finished, by key.

    Opening one reads what an interrupted run left in `folder`, and raises `OutputError` if that run
    had another identity. `label` names the output in that message.
    """

    def __init__(self, folder: Path, identity: JobIdentity, label: str) -> None:
        self._folder, self._path = folder, folder / _FILE
        self._done: dict[str, tuple[Any, str | None]] = {}
        self.is_writing = False  # whether this run has got as far as its output
        self._pending: list[str] = []
        self._unflushed: set[Path] = set()
        self._flushed_at = time.monotonic()
        head = {"version": VERSION, **asdict(identity)}
        if not identity.commits:
            del head["commits"]
        lines = self._read()
        if len(lines) > 1:
            self._require_same(lines[0], head, label)
            self._done = {key: (value, file) for key, value, file in lines[1:]}
            return
        folder.mkdir(exist_ok=True)
        self._path.write_text(json.dumps(head) + "\n")

    @property
    def is_empty(self) -> bool:
        """Whether no work is recorded, from this run or an earlier one."""
        return not self._done

    def get(self, key: str) -> JournalRecord | None:
        """Returns the record of a piece of work, or None if it is not done or cannot be read."""
        if key not in self._done:
            return None
        value, file = self._done[key]
        try:
            return JournalRecord(
                value, torch.load(self._folder / file, weights_only=True) if file else {}
            )
        except (OSError, EOFError, RuntimeError, UnpicklingError):  # it is done again
            return None

    def add(self, key: str, record: JournalRecord) -> None:
        """Records a finished piece of work. Records reach the disk about once a second."""
        file = f"{hashlib.sha256(ascii(key).encode()).hexdigest()}.pt" if record.tensors else None
        if file:
            torch.save(dict(record.tensors), self._folder / file)
            self._unflushed.add(self._folder / file)
        self._unflushed.update(record.paths)
        self._pending.append(json.dumps([key, record.value, file]) + "\n")
        self._done[key] = record.value, file
        if time.monotonic() - self._flushed_at > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Puts the finished work on the disk, and only then the lines that say it is finished."""
        for path in (*self._unflushed, *{path.parent for path in self._unflushed}):
            flush(path)
        lines, self._pending, self._unflushed = self._pending, [], set()
        with self._path.open("a") as stream:
            stream.writelines(lines)
        flush(self._path)
        self._flushed_at = time.monotonic()

    def _read(self) -> list[Any]:
        """Returns the file's lines, parsed. A line that a crash has torn is cut off the file."""
        lines, size_bytes = list[Any](), 0
        with suppress(FileNotFoundError), self._path.open("r+b") as stream:
            with suppress(ValueError):
                for line in stream:
                    entry = json.loads(line if line.endswith(b"\n") else b"")
                    if lines and (not isinstance(entry, list) or len(entry) != 3):
                        break
                    lines.append(entry)
                    size_bytes += len(line)
            stream.truncate(size_bytes)
        return lines

    def _require_same(self, old: Any, new: dict[str, Any], label: str) -> None:
        if old == new:
            return
        cause, remedy = "it had other options", "repeat that run's command"
        if package := _other_release(old, new):
            cause, remedy = f"another release of {package} began it", "finish it with that release"
        elif ("commits" in old) != ("commits" in new):
            cause = f"it was begun {'with' if 'commits' in old else 'without'} --stream"
        elif old.get("commits") != new.get("commits"):
            cause = f"it read {some([f'{n} at {sha[:7]}' for n, sha in old['commits'].items()])}"
        elif changed := [n for n, state in new["inputs"].items() if old["inputs"].get(n) != state]:
            cause = f"{some(changed)} changed since, or was not its input"
        raise OutputError(
            f"cannot resume the interrupted run to {label}: {cause}; {remedy}, "
            f"or delete {self._folder.parent} to start again"
        )


def streamed_commits(folder: Path) -> dict[str, str]:
    """Returns the Hub commits that the run of the journal in a folder was streaming, if any."""
    with suppress(OSError, ValueError), (folder / _FILE).open("rb") as stream:
        match json.loads(stream.readline()):
            case {"commits": dict(commits)} if stream.readline():  # it has done some work
                return {name: sha for name, sha in commits.items() if isinstance(sha, str)}
    return {}


def _other_release(old: Any, new: dict[str, Any]) -> str | None:
    """Returns the package whose release differs between the first lines of two journals, if any.

    Releases differ in which files they count as inputs, so this is asked before anything else.
    """
    if not isinstance(old, dict) or old.get("version") != VERSION:
        return "lorafold"
    releases = old.get("releases", {})
    return next((name for name, own in new["releases"].items() if releases.get(name) != own), None)


def flush(path: Path) -> None:
    """Waits until a file, or a folder's list of entries, is on the disk."""
    is_folder = path.is_dir()
    # Windows, and some network file systems, cannot flush a folder.
    with suppress(*[OSError] * is_folder):
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
