"""Runs a stage's work, on threads or on Ray, except for what a journal has as done."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from lorafold.execution.cluster import Cluster
from lorafold.execution.journal import Journal, JournalRecord
from lorafold.execution.threads import run_all
from lorafold.storage.hub import Progress

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class JournalFormat(Generic[_Result]):
    """The keys of a stage's results in a journal, and the functions that store and restore them."""

    keys: Sequence[str]  # one for each item
    dump: Callable[[_Result], JournalRecord]
    load: Callable[[JournalRecord], _Result]


@dataclass(frozen=True, kw_only=True)
class Runner:
    """A parallel map over a list, on threads or a cluster, with a journal and a progress report."""

    progress: Progress | None = None
    workers: int | None = None
    cluster: Cluster | None = None
    journal: Journal | None = None
    stage: str = ""  # for `progress`

    def at(self, stage: str) -> Runner:
        """Returns a runner that reports its progress under the name of that stage."""
        return replace(self, stage=stage)

    def map(
        self,
        work: Callable[[_Item], _Result],
        items: Sequence[_Item],
        size_bytes: Callable[[_Item], int],
        needs_torch: Callable[[_Item], bool] = lambda _: True,
        *,
        journal_format: JournalFormat[_Result] | None = None,
        lanes: Sequence[Hashable] | None = None,
        order: Sequence[int] | None = None,
        keep: Callable[[_Result], _Result] = lambda result: result,
    ) -> list[_Result]:
        """Applies `work` to the items in parallel, and returns the results in the items' order.

        `size_bytes` weighs an item, for progress and batching. Items for which `needs_torch` is
        false start while torch is being imported. With a journal and a `journal_format`, results
        are recorded, and recorded ones are not computed again. On a cluster, items with the same
        entry in `lanes` never run on two nodes at once. With an `order` of their indexes, all items
        start in that order. Each result passes through `keep`, on this thread.
        """
        sizes, results, journal = list(map(size_bytes, items)), dict[int, _Result](), self.journal
        for index, key in enumerate(journal_format.keys) if journal_format and journal else ():
            if journal_format and journal and (record := journal.get(key)):
                with suppress(TypeError, ValueError):  # a damaged record is done again
                    results[index] = keep(journal_format.load(record))
        pending = [index for index in order or range(len(items)) if index not in results]
        total, done = sum(sizes), sum(sizes[index] for index in results)

        def finished(place: int, result: _Result) -> None:
            nonlocal done
            index = pending[place]
            if journal_format and journal:
                journal.add(journal_format.keys[index], journal_format.dump(result))
            results[index], done = keep(result), done + sizes[index]
            if self.progress:
                self.progress(self.stage, done, total)

        if self.progress:
            self.progress(self.stage, done, total)
        left = [items[index] for index in pending]
        if self.cluster:
            own = lanes and [lanes[index] for index in pending]
            self.cluster.run_all(work, left, [sizes[index] for index in pending], own, finished)
        else:
            run_all(work, left, self.workers, finished, (lambda _: True) if order else needs_torch)
        return [results[index] for index in range(len(items))]
