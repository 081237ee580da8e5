"""Defines the report of a call with `each=True`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lorafold.operations.reports import Report

DONE, SKIPPED, IGNORED, FAILED = "done", "skipped", "ignored", "failed"
_TOO_LONG = ("modules", "carried", "extra_tensors", "metadata")  # to keep for a thousand adapters


@dataclass(frozen=True, kw_only=True)
class EachItem:
    """One adapter of the folder, or a file that looked like one, and what became of it."""

    name: str  # its path within the folder
    source: str
    status: str  # "done", "skipped" (its output was finished), "ignored" (no adapter) or "failed"
    problem: str | None = None  # why it failed
    warnings: tuple[str, ...] = ()
    dialect: str | None = None
    # These describe the output, or for `inspect` the adapter itself:
    ranks: tuple[int, ...] = ()  # each rank that a module has, in rising order
    size_bytes: int | None = None
    # Only for `inspect`:
    family: str | None = None
    trained_on: str | None = None
    trigger_words: tuple[str, ...] = ()
    trigger_source: str | None = None  # the header's entry, or the file, that has them
    duplicate_of: str | None = None  # the name of the first item with the same tensors
    # Only for `resize` and `convert`:
    output: str | None = None
    size_before_bytes: int | None = None
    error: float | None = None  # relative; it is known only for an output that this call computed
    previews: tuple[str, ...] = ()  # the previews and captions that are beside the output
    # The command's own report on this adapter, as JSON and without its long lists.
    details: Mapping[str, Any] | None = field(default=None, hash=False)


@dataclass(frozen=True, kw_only=True)
class EachReport(Report):
    """The report of `inspect`, `resize` or `convert` on a folder of adapters."""

    command: str
    source: str
    output: str | None = None
    dry_run: bool = False
    items: tuple[EachItem, ...]
    failed: int  # the number of items that failed


def details_of(report: Report) -> dict[str, Any]:
    """Returns what an item keeps of the report that its command gave."""
    return {name: value for name, value in report.as_dict().items() if name not in _TOO_LONG}
