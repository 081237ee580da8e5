"""Runs work on Ray. A batch of tasks goes to a node, which runs it on threads as this one would."""

from __future__ import annotations

import logging
import os
import secrets
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lorafold.deferred import install_command
from lorafold.errors import LorafoldError, OutputError, UnsupportedError, UsageError
from lorafold.execution.threads import MAX_WORKERS, run_all, worker_count
from lorafold.wording import some

BATCH_BYTES = 2**29
_RETRIES = 5
_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # loopback


@contextmanager
def connected(
    address: str | None, inputs: Sequence[Path], workers: int | None
) -> Iterator[Cluster | None]:
    """Yields the Ray cluster at an address, or None if there is no address.

    It checks that every node sees the `inputs`. A Ray that the caller has started already is used
    as it is, and left running.
    """
    if address is None:
        yield None
        return
    if not isinstance(address, str) or not address:
        raise UsageError(f"--ray is local, auto or an address, not {address!r}")
    if not find_spec("ray"):
        raise UnsupportedError(f"--ray needs Ray; install it with `{install_command('ray')}`")
    options: dict[str, object] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
    if address == "local":
        options |= {"include_dashboard": False, "num_cpus": worker_count(workers)}
        options |= {"object_store_memory": 2**28}
    with ExitStack() as cleanup:
        if address == "local":
            cleanup.enter_context(_private_environment())
        ray = import_module("ray")
        if not ray.is_initialized():
            cleanup.callback(ray.shutdown)
            try:
                with _without_dashboard() if address == "local" else nullcontext():
                    ray.init(address, **options)
            except Exception as error:  # of many types, by the step that fails
                cause = " ".join(str(error).split())[:200]
                raise OutputError(
                    f"cannot reach Ray at {address}: {cause}; check the address, or leave out --ray"
                ) from error
        cluster = Cluster(ray, workers)
        cluster.require_shared({path.absolute(): path.stat().st_size for path in inputs})
        yield cluster


def _private_environment() -> AbstractContextManager[object]:
    """Keeps Ray on loopback while it runs, and then gives the caller its environment back."""
    from unittest.mock import patch

    return patch.dict(os.environ, _PRIVATE)


def _without_dashboard() -> AbstractContextManager[object]:
    """Keeps Ray from starting its dashboard's process.

    Even when told to serve nothing, that process asks cloud metadata servers where it runs.
    """
    from unittest.mock import patch

    return patch("ray._private.node.Node.start_api_server")


class Cluster:
    """A connected Ray cluster, whose nodes run batches of tasks on their own threads."""

    def __init__(self, ray: Any, workers: int | None) -> None:
        self._ray = ray
        cores = [int(node["Resources"]["CPU"]) for node in self._nodes()]
        if not cores:
            raise OutputError("the Ray cluster has no node with a CPU; add one, or leave out --ray")
        self._threads = min(workers or MAX_WORKERS, *cores)
        self._batches_at_once = sum(count // self._threads for count in cores)

    def require_shared(self, sizes: dict[Path, int], token: Path | None = None) -> None:
        """Refuses a cluster unless every node has this release of lorafold and shares the files.

        Each node must see the files of `sizes`, at those sizes in bytes, and be able to write to
        the file `token`.
        """
        strategies = import_module("ray.util.scheduling_strategies")
        probe = self._ray.remote(num_cpus=0)(_probe_node)
        probes = {
            node["NodeManagerAddress"] + f" ({node['NodeID'][:8]})": probe.options(
                scheduling_strategy=strategies.NodeAffinitySchedulingStrategy(node["NodeID"], False)
            ).remote(sizes, token)
            for node in self._nodes()
        }
        for name, answer in probes.items():
            try:
                release, unseen = self._ray.get(answer)
            except self._ray.exceptions.RayError as error:
                if not any(node["NodeID"][:8] in name for node in self._nodes()):
                    continue  # the node has died, and the others can do its share
                raise OutputError(
                    f"the Ray node {name} cannot run lorafold; install it there"
                ) from error
            if release != version("lorafold"):
                raise OutputError(
                    f"the Ray node {name} has lorafold {release}; install the same there"
                )
            if unseen:
                raise OutputError(
                    f"the Ray node {name} cannot reach {some(unseen)}; inputs and output must be "
                    "on storage that all nodes share, under one path"
                )

    def require_writable(self, folder: Path) -> None:
        """Refuses a cluster in which some node cannot write into the folder."""
        token = folder / secrets.token_hex(8)
        token.write_bytes(b"")
        try:
            self.require_shared({}, token)
        finally:
            token.unlink()

    def run_all(
        self,
        work: Callable[[Any], Any],
        items: Sequence[Any],
        sizes: Sequence[int],
        lanes: Sequence[Hashable] | None,
        finished: Callable[[int, Any], None],
    ) -> None:
        """Applies `work` to every item on the nodes, and calls `finished` with each index and
        result.

        `sizes` are the items' sizes in bytes, by which they are batched. Items with the same entry
        in `lanes` never run on two nodes at once, so their files have one writer at a time.
        """
        ray = self._ray
        remote = self._ray.remote(num_cpus=self._threads, max_retries=_RETRIES)(_run_batch)
        waiting = deque(
            _queues(sizes, lanes, min(BATCH_BYTES, sum(sizes) // (4 * self._batches_at_once) + 1))
        )
        running: dict[Any, tuple[list[int], deque[list[int]]]] = {}
        try:
            while waiting or running:
                while waiting and len(running) < 2 * self._batches_at_once:
                    batch = (queue := waiting.popleft()).popleft()
                    answer = remote.remote(work, [items[i] for i in batch], self._threads)
                    running[answer] = batch, queue
                for answer in ray.wait(list(running), timeout=1)[0]:
                    batch, queue = running.pop(answer)
                    if isinstance(results := ray.get(answer), BaseException):
                        raise results
                    for index, result in zip(batch, results, strict=True):
                        finished(index, result)
                    waiting.extendleft([queue] if queue else [])
        except ray.exceptions.RayError as error:
            cause = " ".join(str(error).split())[-300:]
            raise OutputError(
                f"Ray gave up on a task: {cause}; run the command again, or leave out --ray"
            ) from error
        finally:
            for answer in running:
                ray.cancel(answer, force=True)
            with suppress(Exception):  # so that nothing writes while the output is cleared up
                ray.wait(list(running), num_returns=len(running), timeout=30)

    def _nodes(self) -> list[dict[str, Any]]:
        return [
            node
            for node in self._ray.nodes()
            if node["Alive"] and node["Resources"].get("CPU", 0) >= 1
        ]


def _queues(
    sizes: Sequence[int], lanes: Sequence[Hashable] | None, limit: int
) -> list[deque[list[int]]]:
    """Groups the items' indexes into batches of about `limit` bytes, and those into queues.

    The batches of one queue run one after the other. Without lanes, each batch is a queue.
    """
    queues: dict[Hashable, deque[list[int]]] = {}
    room: dict[Hashable, int] = {}
    for index, size_bytes in enumerate(sizes):
        lane = lanes[index] if lanes else None
        if room.get(lane, 0) <= 0:
            queues.setdefault(lane, deque()).append([])
            room[lane] = limit
        queues[lane][-1].append(index)
        room[lane] -= size_bytes
    return list(queues.values()) if lanes else [deque([batch]) for batch in queues.get(None, ())]


def _run_batch(work: Any, items: Sequence[Any], threads: int) -> list[Any] | BaseException:
    """Runs a batch on a node's threads, and returns the results in order.

    An expected failure is returned as a value, so that the driver raises it just as a run without
    Ray would.
    """
    results: dict[int, Any] = {}
    try:
        run_all(work, items, threads, results.__setitem__)
        if flush_results := getattr(work, "flush_results", None):
            flush_results(results.values())
    except (LorafoldError, OSError) as error:
        return error
    return [results[index] for index in range(len(items))]


def _probe_node(sizes: dict[Path, int], token: Path | None) -> tuple[str, list[str]]:
    """Runs on a node, and returns its release of lorafold and the paths that it cannot use."""
    unseen = [
        str(p) for p, size in sizes.items() if not os.access(p, os.R_OK) or p.stat().st_size != size
    ]
    unseen += [str(token.parent)] if token and not os.access(token, os.W_OK) else []
    return version("lorafold"), unseen
