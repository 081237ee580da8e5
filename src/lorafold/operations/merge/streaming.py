"""Sets up `--stream`, with which a merge reads a Hub base by byte ranges and keeps no copy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from lorafold.adapters.adapter import Adapter
from lorafold.call_log import call_log
from lorafold.errors import UsageError
from lorafold.execution.options import OutputRequest, RunOptions
from lorafold.execution.threads import worker_count
from lorafold.models.model import Model
from lorafold.storage.hub import StreamedFile
from lorafold.storage.streaming import Stream

_LEAST_THREADS = 4  # even on fewer cores, since most of them wait for the network


@dataclass(frozen=True, kw_only=True)
class Streamed:
    """What `--stream` fetched from the Hub by ranges in this run."""

    size_bytes: int
    requests: int
    retries: int  # the requests that failed and were made again


def for_streaming(run: RunOptions) -> RunOptions:
    """Returns the options with the threads that streaming needs, and refuses a Ray cluster."""
    if run.ray:
        raise UsageError(
            "--stream cannot go with --ray, whose nodes read the base from storage that they "
            "share; leave out one of the two"
        )
    workers = run.runner.workers
    workers = max(worker_count(None), _LEAST_THREADS) if workers is None else workers
    return replace(run, runner=replace(run.runner, workers=workers))


@contextmanager
def opened_stream(request: OutputRequest, run: RunOptions) -> Iterator[Stream]:
    """Yields the stream of a merge, which keeps to the commits of any run that this one resumes."""
    destination = request.destination if run.resume else None
    commits = destination.interrupted_commits() if destination else {}
    with closing(Stream(worker_count(run.runner.workers), commits)) as stream:
        yield stream


def download_adapters(weighted: Sequence[tuple[Adapter, float]], base: Model) -> None:
    """Downloads the adapters' weights, since they are small and every task reads from them.

    A checkpoint that holds its base as well stays on the Hub.
    """
    checkpoints = [own for adapter, _ in weighted for own in adapter.checkpoints]
    of_base = {shard.file.label for shard in base.checkpoint.shards if shard.file}
    for file in (shard.file for checkpoint in checkpoints for shard in checkpoint.shards):
        if isinstance(file, StreamedFile) and file.label not in of_base:
            file.download()


def streamed(stream: Stream, base: Model, like: Model | None) -> Streamed | None:
    """Returns what a merge has streamed. If its models are local, it warns and returns None."""
    files = [shard.file for model in (base, like) if model for shard in model.checkpoint.shards]
    if not any(file and file.is_streamed for file in files):
        call_log().warnings.append(
            "--stream has no effect, since the base is on this machine; it is for a base on the "
            "Hub, such as org/name"
        )
        return None
    traffic = stream.traffic
    return Streamed(
        size_bytes=traffic.size_bytes, requests=traffic.requests, retries=traffic.retries
    )
