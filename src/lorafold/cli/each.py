"""Turns the report of a command with `--each` into text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from lorafold.cli.terminal import columns, facts, listing, percent, value_range, whereabouts
from lorafold.cli.written import size_change
from lorafold.wording import counted, size_text, some

if TYPE_CHECKING:
    from lorafold.operations.each.report import EachItem, EachReport

_VERBS = {"resize": ("Resized", "Would resize"), "convert": ("Converted", "Would convert")}
_FAMILY_WIDTH = 18  # to which a family is cut where names and trigger words need the room
_NUMBERS_WIDTH = 24  # of a rank and a size, with the gaps between all columns


def lines(report: EachReport) -> Iterator[str]:
    """Yields the verdict, and then a table with a row for each adapter."""
    adapters = [item for item in report.items if item.status != "ignored"]
    yield from (_inspected if report.command == "inspect" else _written)(report, adapters)


def problems(report: EachReport) -> Iterator[str]:
    """Yields a message for each adapter that failed, which names it."""
    for item in report.items:
        if item.problem:
            yield item.problem if item.source in item.problem else f"{item.source}: {item.problem}"


def _inspected(report: EachReport, adapters: Sequence[EachItem]) -> Iterator[str]:
    read = [item for item in adapters if not item.problem]
    copies = [item for item in read if item.duplicate_of]
    found = f"{counted(len(read), 'adapter')} ({_size(read)})"
    yield f"Found {found} in {report.source}.{_failures(report)}"
    duplicates = f"{len(copies):,}, which take {_size(copies)}" if copies else ""
    yield from facts(report, [("duplicates", duplicates), _ignored(report)])
    yield ""
    has_fit = any(item.details for item in read)
    has_notes = any(item.trigger_words or item.duplicate_of for item in read)
    header = [
        "adapter",
        "made for",
        "rank",
        "size",
        *["fits"] * has_fit,
        "trigger words" * has_notes,
    ]
    spare = columns() - _NUMBERS_WIDTH - max(len(item.name) for item in adapters)
    width = max(_FAMILY_WIDTH, 0 if has_notes or has_fit else spare)
    yield from listing(header, (_inspected_row(item, width) for item in adapters), numbers=(2, 3))


def _inspected_row(item: EachItem, family_width: int) -> list[str]:
    if item.problem:
        return [item.name, "failed"]
    # An adapter of a language model seldom tells its family, but it names its base.
    family = item.family or (item.trained_on or "-").rstrip("/").rpartition("/")[2]
    if len(family) > family_width:
        family = f"{family[: family_width - 3]}..."
    words = ", ".join(item.trigger_words)
    if item.trigger_source == "ss_tag_frequency":
        words = f"tags: {words}"
    if item.duplicate_of:
        words = f"{words} (duplicate of {item.duplicate_of})".lstrip()
    fits = ["yes" if item.details["fit"]["fits"] else "no"] if item.details else []
    return [item.name, family, value_range(item.ranks) or "-", _size([item]), *fits, words]


def _written(report: EachReport, adapters: Sequence[EachItem]) -> Iterator[str]:
    counts, good = Counter(item.status for item in adapters), [a for a in adapters if not a.problem]
    verb = _VERBS[report.command][report.dry_run]
    share = f"{counts['done']:,} of " if counts["done"] < len(adapters) else ""
    amount = share + counted(len(adapters), "adapter")
    before = sum(item.size_before_bytes or 0 for item in good)
    after = sum(item.size_bytes or 0 for item in good)
    yield f"{verb} {amount}.{_failures(report)}"
    yield whereabouts(report.output, after, report.dry_run) if good else "Nothing was written."
    previews = {path for item in good for path in item.previews}
    rows = [
        ("skipped", f"{counts['skipped']:,}, done by an earlier run" if counts["skipped"] else ""),
        ("size", size_change(before, after) if good else ""),
        ("previews", f"{counted(len(previews), 'file')} beside the adapters" if previews else ""),
        _ignored(report),
    ]
    yield from facts(report, rows)
    yield ""
    has_kl = any(_kl(item) is not None for item in good)
    header = ["adapter", "rank", "size", "was", "error", *["KL"] * has_kl, "status"]
    cells = (_written_row(item, has_kl, report.dry_run) for item in adapters)
    yield from listing(header, cells, numbers=range(1, len(header) - 1))


def _written_row(item: EachItem, has_kl: bool, dry_run: bool) -> list[str]:
    if item.problem:
        return [item.name, *["-"] * (4 + has_kl), item.status]
    kl = _kl(item)
    return [
        item.name,
        value_range(item.ranks) or "-",
        _size([item]),
        size_text(item.size_before_bytes or 0),
        "-" if item.error is None else percent(item.error),
        *["-" if kl is None else f"{kl:.3g}"] * has_kl,
        "planned" if dry_run and item.status == "done" else item.status,
    ]


def _kl(item: EachItem) -> float | None:
    """Returns the KL divergence that `--evaluate` measured, if it did."""
    details = item.details or {}
    scores = details["evaluation"]["results"][0] if details.get("evaluation") else details
    kl: float | None = scores.get("kl")
    return kl


def _size(items: Sequence[EachItem]) -> str:
    return size_text(sum(item.size_bytes or 0 for item in items))


def _failures(report: EachReport) -> str:
    return f" {counted(report.failed, 'file')} failed." if report.failed else ""


def _ignored(report: EachReport) -> tuple[str, str]:
    return "not adapters", some([item.name for item in report.items if item.status == "ignored"], 8)
