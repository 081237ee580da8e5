"""An output appears whole or not at all: it is written in a hidden folder, flushed, and moved."""

from __future__ import annotations

import errno
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from lorafold.call_log import BEFORE_COMMIT, call_log
from lorafold.errors import InputChangedError, LorafoldError, OutputError, UsageError
from lorafold.execution import in_place
from lorafold.execution.earlier_result import (
    WORK_ENDING,
    FileVersions,
    FolderUpdate,
    NewResult,
    file_names,
    file_versions,
    mark_files,
    may_hold_a_result,
    plan_update,
    visible_names,
)
from lorafold.execution.journal import LAID_OUT, JobIdentity, Journal, flush, streamed_commits
from lorafold.storage.containers import container_for
from lorafold.storage.files import NO_ROOM, real_path
from lorafold.storage.sources import local_path
from lorafold.wording import size_text

_NO_FOLDER = re.compile(r"\.(saf\w*ten\w*|onnx|ggml|h5|npz)", re.IGNORECASE)  # never a folder


@dataclass(frozen=True, kw_only=True)
class Destination:
    """The file or folder that a command writes, with the checks and steps that keep others safe."""

    label: str
    path: Path  # absolute, with links followed
    is_file: bool
    force: bool
    is_adapter: bool = False  # whether it gets an adapter, or else a model
    replaceable: FileVersions = field(default_factory=dict)  # what --force found at the start
    work: Path | None = None  # the folder of unfinished files, once it is claimed
    journal: Journal | None = None

    @staticmethod
    def of(output: str | os.PathLike[str], force: bool, is_adapter: bool = False) -> Destination:
        """Returns the destination that an output's name stands for. Its ending tells file or
        folder.

        With `force`, it notes which files the folder holds now, since only those may be replaced.
        """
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
        with _as_output_error(label):
            path = real_path(path.parent) / path.name if is_file else real_path(path)
            if any(map(Path.is_symlink, path.parents if is_file else (path, *path.parents))):
                raise OutputError(f"{label} is behind a link that leads to itself; remove that")
            is_replaced = force and not is_file and path.is_dir() and may_hold_a_result(path)
            return Destination(
                label=label,
                path=path,
                is_file=is_file,
                force=force,
                is_adapter=is_adapter,
                replaceable=file_versions(path) if is_replaced else {},
            )

    def check(self, inputs: Iterable[Path] = ()) -> None:
        """Refuses an output that would cost an input, or that exists and may not be replaced."""
        with _as_output_error(self.label):
            if not self.path.exists():
                return
            self._refuse_to_replace(inputs)
            if self.path.is_dir() == self.is_file:
                kind, rule = "a file", "is a folder unless it has an ending such as .safetensors"
                if self.is_file:
                    kind, rule = "a folder", f"that ends in {self.path.suffix} is a file"
                raise OutputError(
                    f"{self.label} exists and is {kind}, but an output {rule}; choose another "
                    "output"
                )
            if not self.is_file:
                if not visible_names(self.path) or in_place.is_half_done(self._work_folder()):
                    return
                if not may_hold_a_result(self.path):
                    raise OutputError(
                        f"{self.label} is a folder that holds something other than a model or an "
                        "adapter, so not even --force writes there; choose another output"
                    )
        if not self.force:
            raise OutputError(
                f"{self.label} exists; pass --force to replace it, or choose another output"
            )

    def _refuse_to_replace(self, inputs: Iterable[Path]) -> None:
        """Refuses an output that is one of the inputs, or a folder that contains one."""
        for path in filter(os.path.exists, inputs if self.path.exists() else ()):
            places = (path.parent.resolve() / path.name, path.resolve())
            if any(self.path.samefile(p) for place in places for p in (place, *place.parents)):
                raise OutputError(
                    f"{self.label} is, or contains, the input {path}; choose another output"
                )

    def check_files_fit(self, names: Collection[str]) -> None:
        """Refuses an output of these files, before it is written, if others are in their way."""
        if not self.is_file and self.path.is_dir():
            self._planned_update(names)

    def check_space(self, size_bytes: int) -> None:
        """Refuses an output of that size if its disk has less room."""
        with _as_output_error(self.label):
            folder = next(filter(Path.is_dir, (self.path, *self.path.parents)))
            free_bytes = shutil.disk_usage(folder).free
        if size_bytes > free_bytes:
            raise OutputError(
                f"{self.label} needs {size_text(size_bytes)}, but its disk has only "
                f"{size_text(free_bytes)} free; make room or choose another output"
            )

    def interrupted_commits(self) -> dict[str, str]:
        """Returns the Hub commits that an interrupted run to this output was streaming, if any."""
        with _as_output_error(self.label):
            return streamed_commits(self._work_folder() / "journal")

    @contextmanager
    def claimed(self, identity: JobIdentity | None = None) -> Iterator[Destination]:
        """Locks the output against other runs, and yields the destination with its work folder.

        With an `identity` it opens a journal too, and a run that fails leaves its work for the
        next. Otherwise the work folder is removed at the end. A claimed destination just yields
        itself.
        """
        from filelock import FileLock, Timeout

        if self.work:
            yield self
            return
        with _as_output_error(self.label):
            work, journal, replaceable = self._work_folder(), None, self.replaceable
            lock = FileLock(work / "lock", timeout=0)
            made = [parent for parent in work.parents if not parent.exists()]
            work.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise OutputError(
                    f"another run is writing {self.label}; wait for it to end, or choose another "
                    "output"
                ) from None
            keeps_work, is_first = True, False
            try:
                was_half_done = in_place.is_half_done(work)
                self._tidy(work, keeps_work)
                if was_half_done:  # the checks so far saw only a part of the earlier result
                    self.check()
                    replaceable = file_versions(self.path) if self.force else {}
                journal = self._journal(work, identity) if identity else None
                is_first = bool(journal and journal.is_empty)
                yield replace(self, replaceable=replaceable, work=work, journal=journal)
                keeps_work = False
            except InputChangedError:
                keeps_work = False  # the work so far may hold parts of both versions
                raise
            except LorafoldError as error:
                # A refusal would only come again, and its journal would block the mended command.
                keeps_work = not (
                    is_first and journal and not journal.is_writing and not error.__cause__
                )
                raise
            finally:
                if keeps_work and journal:
                    keeps_work = not journal.is_empty
                    with suppress(OSError):
                        journal.flush()
                self._tidy(work, keeps_work and (work / "journal").exists())
                with suppress(OSError):  # while it is held, so that no one locks a file that goes
                    Path(lock.lock_file).unlink()
                lock.release()
                with suppress(OSError):
                    for folder in (work, *made):
                        folder.rmdir()

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yields the path to write to, which takes the output's place if the block succeeds."""
        with self.claimed() as claimed, _as_output_error(self.label):
            work = claimed._work_folder()
            self._refuse_to_replace(call_log().paths)  # also inputs that no argument names
            if self.journal:
                self.journal.is_writing = True
            else:  # only now, so that a mistyped command costs no interrupted run its work
                _remove(work / "journal")
            if not (self.journal and self.journal.get(LAID_OUT)):
                _remove(work / "new")
            yield work / "new"
            mark_files(work / "new")
            _flush_tree(work / "new")
            call_log().require_unchanged()
            BEFORE_COMMIT.get()()
            claimed._commit(work)
            call_log().stop_watching()

    def _commit(self, work: Path) -> None:
        """Moves the finished output from the work folder into its place."""
        if self.is_file or not self.path.is_dir():
            self.check()
            (work / "new").replace(self.path)
            flush(self.path.parent)
        else:
            update = self._planned_update(list(file_names(work / "new")))
            in_place.exchange(self.path, work, update)
            call_log().warnings += update.warnings

    def _planned_update(self, names: Collection[str]) -> FolderUpdate:
        new = NewResult(names=names, staged=self._work_folder() / "new", is_adapter=self.is_adapter)
        return plan_update(self.path, self.label, new, self.replaceable)

    def _journal(self, work: Path, identity: JobIdentity) -> Journal:
        """Opens the journal, or starts a new one if the files that it tells of are gone."""
        journal = Journal(work / "journal", identity, self.label)
        if journal.get(LAID_OUT) and not any(_files_in(work / "new")):  # its files are gone
            _remove(work / "journal")
            return Journal(work / "journal", identity, self.label)
        return journal

    def _work_folder(self) -> Path:
        """Returns where unfinished files lie: in the output if that is a folder, else beside it.

        A folder may be a mount point, and nothing can be renamed into one from outside.
        """
        beside = self.path.parent / f".{self.path.name}{WORK_ENDING}"
        is_inside = not self.is_file and self.path.is_dir() and not os.path.exists(beside)
        return self.work or (self.path / WORK_ENDING if is_inside else beside)

    def _tidy(self, work: Path, keeps_progress: bool) -> None:
        """Clears up after this run or a killed one, putting back what was moved aside."""
        if in_place.is_half_done(work):
            in_place.roll_back(self.path, work)
        elif (work / "old").exists() and not self.path.exists():  # it was moved aside whole
            (work / "old").rename(self.path)
        for name in ("old",) if keeps_progress else ("old", "journal", "new"):
            _remove(work / name)


def _files_in(path: Path) -> Iterable[object]:
    return [path] if path.is_file() else file_names(path)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _flush_tree(root: Path) -> None:
    for path in (*root.rglob("*"), root) if root.is_dir() else (root,):
        flush(path)


@contextmanager
def _as_output_error(label: str) -> Iterator[None]:
    """Turns an `OSError` in the block into an `OutputError` that names the output."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise OutputError(f"cannot write {label}: {cause}; {_remedy_for(error)}") from error


def _remedy_for(error: OSError) -> str:
    if error.errno in NO_ROOM:
        return "make room or choose another output"
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return "choose an output in a folder that you may write to"
    if error.errno in (errno.ENOTDIR, errno.EEXIST):
        return "a part of that path is a file, so choose another output"
    return "check the disk, or choose another output"
