"""One call with `each=True`: its arguments, its progress, and what it does about a failure."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from lorafold.adapters.files import AdapterHints
from lorafold.call_log import call_log, new_call_log
from lorafold.errors import InputError, LorafoldError, NotAnAdapterError, UsageError
from lorafold.matching.selection import Selection
from lorafold.operations.each.finding import Library, natural_order
from lorafold.operations.each.report import FAILED, IGNORED, EachItem, EachReport
from lorafold.operations.inputs import parse_hints
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.sources import locate
from lorafold.wording import some


@dataclass
class FolderBatch:
    """A command that is to run on every adapter of a folder, with the items that it has so far."""

    function: Callable[..., Any]  # the command for one adapter
    folder: Any  # as the user named it
    options: Mapping[str, Any]  # the command's other arguments, by name
    progress: Progress | None
    items: dict[PurePosixPath, EachItem] = field(default_factory=dict)
    _is_cancelled: bool = False

    @property
    def hints(self) -> AdapterHints:
        """What the options tell about every adapter."""
        return parse_hints(
            *map(self.options.get, ("config", "fused_parts", "initial", "qkv_order"))
        )

    def require_sound_options(self) -> None:
        """Refuses, once, the options that the command would refuse for every adapter.

        A command checks its options before it opens its adapter, so it is tried on a missing one.
        """
        if self.options.get("initial") is not None:
            raise UsageError("--initial belongs to one adapter, so it does not go with --each")
        Selection(self.options.get("only"), self.options.get("skip"))
        missing = Path(os.devnull, "adapter")
        try:
            self.function(missing, **{n: v for n, v in self.options.items() if n != "output"})
        except InputError as error:
            if str(missing) not in str(error):
                raise
        for source in map(self.options.get, ("base", "config")):
            if isinstance(source, str | os.PathLike):
                locate(source, HubAccess(download=False))

    def advance(self, stage: str, done: int, total: int) -> None:
        """Tells the callback how many adapters are done. An error from it ends the call."""
        try:
            if self.progress:
                self.progress(stage, done, total)
        except Exception:
            self._is_cancelled = True
            raise

    def held_at(self, stage: str, done: int, total: int) -> Progress:
        """Returns the callback for one adapter's own steps, at which the call can be stopped."""
        return lambda *_: self.advance(stage, done, total)

    @contextmanager
    def attempt(self, library: Library, path: PurePosixPath) -> Iterator[None]:
        """Runs a block about one adapter. If it fails, that becomes its item and the call goes on.

        The block has a log of its own, so another adapter that changes meanwhile does not fail it.
        """
        commits = call_log().hub_commits
        try:
            with new_call_log() as log:
                log.hub_commits = commits
                yield
        except NotAnAdapterError:
            self.add(library, path, IGNORED)
        except Exception as error:  # also a lack of memory, which a smaller adapter may not meet
            if self._is_cancelled:
                raise
            kind = "" if isinstance(error, LorafoldError) else f"{type(error).__name__}: "
            self.add(library, path, FAILED, problem=f"{kind}{error}")

    def add(self, library: Library, path: PurePosixPath, status: str, **facts: Any) -> None:
        """Records what became of an adapter, with further fields of its `EachItem`."""
        source = str(library.source(path))
        self.items[path] = EachItem(name=str(path), source=source, status=status, **facts)

    def report(self, library: Library, output: Path | None = None) -> EachReport:
        """Returns the report of the call, and refuses a folder that has no adapter."""
        for path, problem in library.unreadable.items():
            self.add(library, path, FAILED, problem=problem)
        items = tuple(self.items[path] for path in sorted(self.items, key=natural_order))
        if all(item.status == IGNORED for item in items):
            others = some([item.source for item in items])
            found = f", and the weights in {others} are of another kind" if items else ""
            raise InputError(f"{library.label} holds no adapter{found}; name a folder of adapters")
        return EachReport(
            command=self.function.__name__,
            source=library.label,
            output=str(output) if output else None,
            dry_run=bool(self.options.get("dry_run")),
            items=items,
            failed=sum(item.status == FAILED for item in items),
            warnings=(*library.warnings, *_gathered_warnings(items)),
        )


def _gathered_warnings(items: Iterable[EachItem]) -> Iterator[str]:
    """Yields each of the items' warnings once, with the names of those that it is about."""
    about = defaultdict[str, list[EachItem]](list)
    for item in items:
        for warning in item.warnings:
            about[warning].append(item)
    for warning, alike in about.items():
        is_named = len(alike) == 1 and alike[0].source in warning
        yield warning if is_named else f"{some([item.source for item in alike])}: {warning}"
