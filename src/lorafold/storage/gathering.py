"""Reads many small tensors, or many thin slices of one, with few reads of their files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from threading import Lock
from typing import TypeGuard
from weakref import WeakKeyDictionary

from lorafold.deferred import torch
from lorafold.errors import InputError
from lorafold.storage.files import File
from lorafold.storage.tensors import FileTensor, LazyTensor

_BLOCK_BYTES = 2**18  # one read of this size serves all the tiny tensors that lie in it
_TINY_BYTES = 2**15  # a larger tensor is read straight into its place
_KEPT_BYTES, _KEPT_TENSORS = 2**25, 2  # a layer of experts has two stacked factors in use at a time

_kept: WeakKeyDictionary[LazyTensor, torch.Tensor] = WeakKeyDictionary()
_kept_lock = Lock()


def is_one_run(tensor: LazyTensor) -> TypeGuard[FileTensor]:
    """Tells whether a tensor's values are consecutive bytes of a file."""
    return type(tensor) is FileTensor and tensor.strides is None


def gather(tensors: Iterable[FileTensor], buffer: memoryview) -> None:
    """Reads tensors for which `is_one_run` holds into a buffer of bytes, one after the other."""
    by_file: dict[File, list[tuple[int, int, int, FileTensor]]] = defaultdict(list)
    end = 0
    for tensor in tensors:
        start, end = end, end + tensor.size_bytes
        by_file[tensor.file].append((tensor.offset_bytes, start, end, tensor))
    for file, wanted in by_file.items():
        wanted.sort(key=lambda entry: entry[0])
        last = wanted[-1][0] + wanted[-1][3].size_bytes
        block, block_start = memoryview(b""), 0
        with file.open() as stream:
            for offset, start, end, tensor in wanted:
                size = end - start
                if offset + size > block_start + len(block):
                    stream.seek(offset)
                    if size > _TINY_BYTES:
                        if stream.readinto(buffer[start:end]) != size:
                            raise _cut_short(tensor)
                        continue
                    block = memoryview(stream.read(max(size, min(_BLOCK_BYTES, last - offset))))
                    block_start = offset
                    if len(block) < size:
                        raise _cut_short(tensor)
                buffer[start:end] = block[offset - block_start : offset - block_start + size]


def _cut_short(tensor: FileTensor) -> InputError:
    return InputError(
        f"{tensor.origin} ends inside {tensor.name}; if it was changed just now, run the command "
        "again"
    )


def kept_whole(tensor: LazyTensor) -> torch.Tensor | None:
    """Returns all of a tensor that is about to be read in many slices, unless it is too large.

    The last few such tensors stay in memory, for as long as anything else refers to them. The
    result must not be changed.
    """
    if not is_one_run(tensor) or tensor.size_bytes > _KEPT_BYTES:
        return None
    with _kept_lock:
        if (values := _kept.pop(tensor, None)) is None:
            for older in list(_kept)[: 1 - _KEPT_TENSORS]:
                del _kept[older]
            values = tensor.load()
        _kept[tensor] = values
    return values
