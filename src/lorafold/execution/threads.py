"""Runs work on one thread a core. Small operations gain more from that than from torch's own."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from importlib import import_module
from itertools import chain
from queue import SimpleQueue
from typing import TypeVar

from lorafold.deferred import torch
from lorafold.execution.collecting import paused_collection
from lorafold.linalg.isolation import use_one_torch_thread
from lorafold.storage.hub_failures import STOP
from lorafold.wording import parse_count

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

MAX_WORKERS = 8  # beyond this the disk, or Python's lock, is the limit


def worker_count(workers: int | None) -> int:
    """Returns the number of threads: as `--workers` says, or else one a core up to a limit."""
    if workers is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(cores or 1, MAX_WORKERS)
    return parse_count(workers, "--workers")


def _import_torch() -> None:
    with nullcontext() if "torch" in sys.modules else paused_collection():
        import_module("torch")


def run_all(
    work: Callable[[_Item], _Result],
    items: Sequence[_Item],
    workers: int | None,
    finished: Callable[[int, _Result], None],
    needs_torch: Callable[[_Item], bool] = lambda _: True,
) -> None:
    """Applies `work` to every item on threads, and calls `finished` with each index and result.

    `finished` runs on this thread. A failure stops all work, and is raised here. Items that need no
    torch start at once, and keep the disk busy while torch is imported, if any item needs it.
    """
    light = iter([entry for entry in enumerate(items) if not needs_torch(entry[1])])
    heavy = iter([entry for entry in enumerate(items) if needs_torch(entry[1])])
    outcomes: SimpleQueue[tuple[int, _Result] | BaseException] = SimpleQueue()
    stop = threading.Event()

    def serve(pending: Iterator[tuple[int, _Item]]) -> None:
        STOP.set(stop)
        try:
            while not stop.is_set() and (entry := next(pending, None)):
                outcomes.put((entry[0], work(entry[1])))
        except BaseException as error:
            outcomes.put(error)

    def compute() -> None:
        use_one_torch_thread()
        with torch.inference_mode():
            serve(chain(heavy, light))

    count, has_heavy = worker_count(workers), any(map(needs_torch, items))
    with ThreadPoolExecutor(count + 1) as pool:
        try:
            pool.submit(serve, light)
            if has_heavy:
                _import_torch()  # on this thread, which Ctrl-C reaches
            for _ in range(count):
                pool.submit(compute if has_heavy else lambda: serve(light))
            for _ in items:
                if isinstance(outcome := outcomes.get(), BaseException):
                    raise outcome
                finished(*outcome)
        finally:
            stop.set()
