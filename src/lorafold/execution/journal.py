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

VERSION = 2
LAID_OUT = "laid out"  # the key that says that the output's files exist at their full sizes
_FLUSH_SECONDS = 1.0


@dataclass(frozen=True)
class JobIdentity:
    """All that decides the output's bytes."""

    releases: dict[str, str]  # of lorafold and torch
    plan: str  # a hash
    inputs: dict[str, list[int]]  # each file's size and time of change

    @staticmethod
    def of(plan: Iterable[object], inputs: Iterable[Path]) -> JobIdentity:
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
        )


@dataclass(frozen=True)
class JournalRecord:
    value: Any  # plain JSON
    tensors: Mapping[str, torch.Tensor] = field(default_factory=dict)
    paths: Iterable[Path] = ()  # the files that the work wrote to


class Journal:
    def __init__(self, folder: Path, identity: JobIdentity, label: str) -> None:
        self._folder, self._path = folder, folder / "journal.jsonl"
        self._done: dict[str, tuple[Any, str | None]] = {}
        self.is_writing = False  # whether this run has got as far as its output
        self._pending: list[str] = []
        self._unflushed: set[Path] = set()
        self._flushed_at = time.monotonic()
        head = {"version": VERSION, **asdict(identity)}
        lines = self._read()
        if len(lines) > 1:
            self._require_same(lines[0], head, label)
            self._done = {key: (value, file) for key, value, file in lines[1:]}
            return
        folder.mkdir(exist_ok=True)
        self._path.write_text(json.dumps(head) + "\n")

    @property
    def is_empty(self) -> bool:
        return not self._done

    def get(self, key: str) -> JournalRecord | None:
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
        """The work reaches the disk before the lines that tell of it."""
        for path in (*self._unflushed, *{path.parent for path in self._unflushed}):
            flush(path)
        lines, self._pending, self._unflushed = self._pending, [], set()
        with self._path.open("a") as stream:
            stream.writelines(lines)
        flush(self._path)
        self._flushed_at = time.monotonic()

    def _read(self) -> list[Any]:
        """Up to a line that a crash has torn, which is cut off."""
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
        elif changed := [n for n, state in new["inputs"].items() if old["inputs"].get(n) != state]:
            cause = f"{some(changed)} changed since, or was not its input"
        raise OutputError(
            f"cannot resume the interrupted run to {label}: {cause}; {remedy}, "
            f"or delete {self._folder.parent} to start again"
        )


def _other_release(old: Any, new: dict[str, Any]) -> str | None:
    """Returns the package whose release differs between the first lines of two journals, if any.

    Releases differ in which files they count as inputs, so this is asked before anything else.
    """
    if not isinstance(old, dict) or old.get("version") != VERSION:
        return "lorafold"
    releases = old.get("releases", {})
    return next((name for name, own in new["releases"].items() if releases.get(name) != own), None)


def flush(path: Path) -> None:
    is_folder = path.is_dir()
    # Windows, and some network file systems, cannot flush a folder.
    with suppress(*[OSError] * is_folder):
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
