"""An output appears whole or not at all: it is written beside its place, flushed, and renamed."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lorafold.errors import LorafoldError, OutputError, UsageError
from lorafold.execution.journal import LAID_OUT, Identity, Journal, flush
from lorafold.storage.checkpoints import INDEX_ENDING, WEIGHTS_NAMES, is_model_file
from lorafold.storage.containers import container_for
from lorafold.storage.files import LocalFolder
from lorafold.storage.sources import local_path
from lorafold.wording import size_text, some

_NO_FOLDER = re.compile(r"\.(saf\w*ten\w*|onnx|ggml|h5|npz)", re.IGNORECASE)  # meant as a file
_MARKERS = frozenset({"model_index.json", "adapter_model.safetensors", "adapter_model.bin"})


@dataclass(frozen=True)
class Destination:
    label: str
    path: Path  # absolute, with links followed
    is_file: bool
    force: bool
    is_claimed: bool = False
    journal: Journal | None = None

    @staticmethod
    def of(output: str | os.PathLike[str], force: bool) -> Destination:
        if not isinstance(output, str | os.PathLike) or not (label := os.fspath(output)):
            raise UsageError(f"the output must be a path, not {output!r}")
        path = local_path(label)
        is_file = container_for(path) is not None
        if not is_file and not label.endswith(("/", os.sep)) and _NO_FOLDER.fullmatch(path.suffix):
            raise UsageError(
                f"lorafold writes no {path.suffix} file; end the output in .safetensors, .pth or "
                ".gguf, or in / for a folder"
            )
        # A link to a file is itself replaced: its target may be a blob in the Hub's cache.
        with _explained(label):
            path = path.parent.resolve() / path.name if is_file else path.resolve()
        return Destination(label, path, is_file, force)

    def check(self, inputs: Iterable[Path] = ()) -> None:
        """Refuses an output that would cost an input, or anything that is not a model."""
        with _explained(self.label):
            if not self.path.exists():
                return
            for path in filter(os.path.exists, inputs):
                places = (path.parent.resolve() / path.name, path.resolve())
                if any(self.path.samefile(p) for place in places for p in (place, *place.parents)):
                    raise OutputError(
                        f"{self.label} is, or contains, the input {path}; choose another output"
                    )
            if self.path.is_dir() == self.is_file:
                kind = "a folder" if self.is_file else "a file"
                raise OutputError(f"{self.label} exists and is {kind}; choose another output")
            if not self.is_file and not any(self.path.iterdir()):
                return
            if not self.is_file and not _holds_only_a_model(self.path):
                raise OutputError(
                    f"{self.label} is a folder that holds something other than a model or an "
                    "adapter, so not even --force replaces it; choose another output"
                )
        if not self.force:
            raise OutputError(f"{self.label} exists; pass --force to replace it")

    def check_nothing_lost(self, names: Collection[str]) -> None:
        """`names` are the new output's files. Of the old one's, only a model's may go."""
        old = LocalFolder(self.path).names if self.path.is_dir() else []
        if others := [name for name in old if name not in names and not is_model_file(name)]:
            raise OutputError(
                f"{self.label} also holds {some(others)}, which --force would delete; move that "
                "away or choose another output"
            )

    def check_space(self, size_bytes: int) -> None:
        with _explained(self.label):
            folder = next(parent for parent in self.path.parents if parent.exists())
            free_bytes = shutil.disk_usage(folder).free
        if size_bytes > free_bytes:
            raise OutputError(
                f"{self.label} needs {size_text(size_bytes)}, but its disk has only "
                f"{size_text(free_bytes)} free; make room or choose another output"
            )

    @contextmanager
    def claimed(self, identity: Identity | None = None) -> Iterator[Destination]:
        """Keeps other runs away. With an `identity`, a failed run leaves its work for the next."""
        from filelock import FileLock, Timeout

        if self.is_claimed:
            yield self
            return
        work, journal = self._work, None
        lock = FileLock(work / "lock", timeout=0)
        with _explained(self.label):
            made = [parent for parent in work.parents if not parent.exists()]
            work.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise OutputError(f"another run is writing {self.label}; wait for it") from None
            keeps, is_first = True, False
            try:
                self._tidy(keeps)
                journal = self._journal(identity) if identity else None
                is_first = bool(journal and journal.is_empty)
                yield replace(self, is_claimed=True, journal=journal)
                keeps = False
            except LorafoldError as error:
                # A refusal would only come again, and its journal would block the mended command.
                keeps = not (
                    is_first and journal and not journal.is_writing and not error.__cause__
                )
                raise
            finally:
                if keeps and journal:
                    keeps = not journal.is_empty
                    with suppress(OSError):
                        journal.flush()
                self._tidy(keeps and (work / "journal").exists())
                with suppress(OSError):  # while it is held, so that no one locks a file that goes
                    Path(lock.lock_file).unlink()
                lock.release()
                with suppress(OSError):
                    for folder in (work, *made):
                        folder.rmdir()

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """The path to write to, which takes the output's place if the block succeeds."""
        new = self._work / "new"
        with self.claimed(), _explained(self.label):
            self.check()
            if self.journal:
                self.journal.is_writing = True
            else:  # only now, so that a mistyped command costs no interrupted run its work
                _remove(self._work / "journal")
            if not (self.journal and self.journal.get(LAID_OUT)):
                _remove(new)
            yield new
            _flush_tree(new)
            self.check()
            if self.path.is_dir():
                self.path.rename(self._work / "old")
            new.replace(self.path)
            flush(self.path.parent)

    def _journal(self, identity: Identity) -> Journal:
        folder = self._work / "journal"
        journal = Journal(folder, identity, self.label)
        if journal.get(LAID_OUT) and not (self._work / "new").exists():  # moved, or deleted
            _remove(folder)
            return Journal(folder, identity, self.label)
        return journal

    @property
    def _work(self) -> Path:
        return self.path.with_name(f".{self.path.name}.lorafold")

    def _tidy(self, keeps_progress: bool) -> None:
        """Clears up after this run or a killed one, putting back an output that was moved aside."""
        old = self._work / "old"
        if old.exists() and not self.path.exists():
            old.rename(self.path)
        _remove(old)
        for name in () if keeps_progress else ("journal", "new"):
            _remove(self._work / name)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _holds_only_a_model(folder: Path) -> bool:
    """Weights where a loader would look, and not a project or a collection that also has some."""
    entries = list(folder.iterdir())
    names = {entry.name for entry in entries}
    if ".git" in names or any(name.startswith("checkpoint-") for name in names):
        return False
    if not _MARKERS.isdisjoint(names) or not names.isdisjoint(WEIGHTS_NAMES):
        return True
    weights = [name for name in names if container_for(name) or name.endswith(".pth.lora")]
    described = any(name.endswith((INDEX_ENDING, "config.json", "config.yaml")) for name in names)
    return bool(weights) and (described or len(names) == 1)


def _flush_tree(root: Path) -> None:
    for path in (*root.rglob("*"), root) if root.is_dir() else (root,):
        flush(path)


@contextmanager
def _explained(label: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot write {label}: {error.strerror or error}") from error
