"""Checks the values in torch archives against the CRC-32s that the archives record.

Torch itself does not, so a damaged download or disk would go into a result unseen.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from zlib_ng import zlib_ng

from lorafold.errors import InputError
from lorafold.storage.files import File
from lorafold.storage.hub import Progress
from lorafold.storage.shards import Shard
from lorafold.storage.tensors import FileTensor

_BLOCK_BYTES = 2**18
_THREADS = 4


def require_undamaged(shards: Sequence[Shard], progress: Progress | None) -> None:
    """Reads every stored weight of the shards that have checksums, and refuses one that differs."""
    storages = {
        (tensor.file, tensor.storage): (tensor.name, shard.checksums[tensor.storage])
        for shard in shards
        if shard.checksums
        for tensor in shard.tensors.values()
        if isinstance(tensor, FileTensor) and tensor.storage and tensor.storage in shard.checksums
    }
    done, total = 0, sum(len(span) for _, span in storages)
    pool = ThreadPoolExecutor(_THREADS)
    try:
        for (file, span), found in zip(storages, pool.map(_crc, storages), strict=True):
            name, recorded = storages[file, span]
            if found != recorded:
                raise InputError(
                    f"{file.label} is damaged: {name} fails the archive's own checksum; download "
                    "or save it again"
                )
            done += len(span)
            if progress:
                progress("Checking", done, total)
    finally:
        pool.shutdown(cancel_futures=True)


def _crc(storage: tuple[File, range]) -> int:
    """Returns the CRC-32 of a range of bytes in a file."""
    (file, span), crc = storage, 0
    buffer = memoryview(bytearray(min(_BLOCK_BYTES, len(span))))
    with file.open() as stream:
        stream.seek(span.start)
        for start in span[::_BLOCK_BYTES]:
            crc = zlib_ng.crc32(buffer[: stream.readinto(buffer[: span.stop - start])], crc)
    return crc
