"""Collects what one call of a public function learns on its way, at any depth of the code.

That is which version of each input it read, which options took effect, and warnings about files.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from lorafold.errors import InputChangedError


@dataclass
class CallLog:
    """The inputs that one call has read, the options that took effect in it, and its warnings."""

    hub_commits: dict[str, str] = field(default_factory=dict)  # by `org/name` or `org/name@tag`
    warnings: list[str] = field(default_factory=list)
    effective_options: set[str] = field(default_factory=set)  # by the names of their arguments
    # The headers that were read from this machine's files, for as long as they are in use.
    headers: WeakValueDictionary[object, Any] = field(default_factory=WeakValueDictionary)
    options: Collection[str] | None = None  # the arguments that the command has, if it is known
    _watched: dict[object, tuple[str, Callable[[], object], object]] = field(default_factory=dict)

    def watch(self, key: object, label: str, version: Callable[[], object]) -> None:
        """Notes what `version` returns now, unless the input called `key` is watched already."""
        if key not in self._watched:
            self._watched[key] = label, version, version()

    @property
    def paths(self) -> list[Path]:
        """The files on this machine that the call has opened so far."""
        return [key for key in self._watched if isinstance(key, Path)]

    def require_unchanged(self) -> None:
        """Raises `InputChangedError` if any input differs from the version that was first read."""
        for label, version, first in self._watched.values():
            if version() != first:
                raise InputChangedError(
                    f"{label} changed while lorafold was reading it, so the result could mix two "
                    "versions; wait until it is saved, or use a copy, and run the command again"
                )

    def stop_watching(self) -> None:
        """Forgets the inputs' versions, once the output is in place and they no longer matter."""
        self._watched.clear()


_CURRENT: ContextVar[CallLog | None] = ContextVar("call log", default=None)
# Called just before an output is moved into place, after which it is too late to stop.
BEFORE_COMMIT: ContextVar[Callable[[], None]] = ContextVar("before commit", default=lambda: None)


def call_log() -> CallLog:
    """Returns the log of the call that runs on this thread.

    Outside any call it returns a new log, so that what is noted there has no effect.
    """
    return _CURRENT.get() or CallLog()


def took_effect(*options: str) -> None:
    """Notes that those options, if the user gave them, bear on the result of this call."""
    call_log().effective_options.update(options)


def has_option(flag: str) -> bool:
    """Says whether the running command has an option, such as `--base`."""
    options = call_log().options
    return options is None or flag.removeprefix("--").replace("-", "_") in options


def offered(words: str, command: str = "merge") -> str:
    """Returns an option, with any value, as a message should recommend it.

    If the running command lacks the option, the words name a `command` that has it.
    """
    return words if has_option(words.split()[0]) else f"`lorafold {command} {words}`"


def text_options() -> str:
    """Returns the running command's options that run text through a model, joined by "or"."""
    return " or ".join(filter(has_option, ("--calibrate", "--evaluate")))


@contextmanager
def new_call_log() -> Iterator[CallLog]:
    """Gives the calls in the block a log of their own."""
    token = _CURRENT.set(log := CallLog())
    try:
        yield log
    finally:
        _CURRENT.reset(token)


def file_version(path: Path) -> tuple[int, int, int] | None:
    """Returns numbers that change when a file is written or replaced, or None if it is gone."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
