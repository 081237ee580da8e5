"""Reads and names the slice of a stored tensor that belongs to one tile of a weight."""

from __future__ import annotations

import math
import threading
from collections import deque
from typing import NamedTuple

from lorafold.deferred import torch
from lorafold.errors import InputError
from lorafold.storage.tensors import FileTensor, LazyTensor, bytes_of, is_streamed

_BAND_BYTES = 2**22
_STREAMED_BAND_BYTES = 2**25  # each band costs a pass over the tensor, which may be fetched anew
_SKIPPED_BYTES = 2**14  # reading past a gap of this size is quicker than a seek
_KEPT_BANDS = 4


class Slice(NamedTuple):
    """New values for a stored tensor, which go in from index `start` along `axis`.

    They have the tensor's type, and its full length on every other axis. If `axis` is None, the
    tensor counts as flat, and the values may have any shape.
    """

    values: torch.Tensor
    start: int
    axis: int | None = 0


def read_slice(tensor: LazyTensor, span: range, axis: int | None = 0) -> torch.Tensor:
    """Reads the indices in `span` along `axis`, and all of every other axis.

    If `axis` is None, the tensor counts as flat. The result must not be changed.
    """
    shape, axis = ((tensor.count,), 0) if axis is None else (tensor.shape, axis)
    before, after = shape[:axis], shape[axis + 1 :]
    inner = math.prod(after)
    run, stride = range(span.start * inner, span.stop * inner), shape[axis] * inner
    if math.prod(before) == 1:
        (values,) = tensor.chunks(run, len(run))
    else:
        values = _BANDS.read(tensor, run, stride).contiguous()
    return values.view(*before, len(span), *after)


class _Bands(threading.local):
    """The runs that a thread read last, of each of a few tensors.

    One tile's columns of a transposed tensor are thousands of short runs. So longer runs are read,
    which also serve the tiles that follow.
    """

    def __init__(self) -> None:
        self._kept: deque[tuple[LazyTensor, range, torch.Tensor]] = deque(maxlen=_KEPT_BANDS)

    def read(self, tensor: LazyTensor, run: range, stride: int) -> torch.Tensor:
        """Returns the same run of elements out of every `stride` of them, as (runs, length)."""
        for number, (owner, band, values) in enumerate(self._kept):
            if owner is tensor:
                if band.start <= run.start and run.stop <= band.stop:
                    return values[:, run.start - band.start : run.stop - band.start]
                del self._kept[number]
                break
        band_bytes = _STREAMED_BAND_BYTES if is_streamed(tensor) else _BAND_BYTES
        fitting = band_bytes * stride // tensor.size_bytes
        length = max(1, fitting // len(run)) * len(run)
        band = range(stride) if fitting >= stride else range(run.start, stride)[:length]
        self._kept.append((tensor, band, _read_runs(tensor, band, stride)))
        return self.read(tensor, run, stride)


_BANDS = _Bands()


def _read_runs(tensor: LazyTensor, run: range, stride: int) -> torch.Tensor:
    """Reads the same run of elements out of every `stride` of them, as (runs, length)."""
    if len(run) == stride:
        return tensor.load().view(-1, stride)
    values = torch.empty((tensor.count // stride, len(run)), dtype=tensor.dtype.native)
    is_near = (stride - len(run)) * tensor.dtype.size_bytes <= _SKIPPED_BYTES
    if is_near or not isinstance(tensor, FileTensor) or tensor.strides or not tensor.file.path:
        height = max(1, _BAND_BYTES // 8 // stride // tensor.dtype.size_bytes)
        chunks = tensor.chunks(range(tensor.count), height * stride)
        for rows, chunk in zip(values.split(height), chunks, strict=True):
            rows.copy_(chunk.view(-1, stride)[:, run.start : run.stop])
        return values
    buffer, size_bytes = bytes_of(values.view(-1)), tensor.dtype.size_bytes
    run_bytes = len(run) * size_bytes
    with tensor.file.open() as stream:
        for index in range(len(values)):
            stream.seek(tensor.offset_bytes + (index * stride + run.start) * size_bytes)
            if stream.readinto(buffer[index * run_bytes :][:run_bytes]) != run_bytes:
                raise InputError(
                    f"{tensor.origin} ends inside {tensor.name}; if it was changed just now, run "
                    "the command again"
                )
    return values


def read_rows(tensor: LazyTensor, rows: range) -> torch.Tensor:
    """Reads rows of the last axis, counted through all the axes before it, as (rows, length)."""
    length = tensor.shape[-1]
    span = range(rows.start * length, rows.stop * length)
    return read_slice(tensor, span, axis=None).view(-1, length)


def rows_slice(values: torch.Tensor, start: int) -> Slice:
    """Returns the slice that stores rows where `read_rows` finds them."""
    return Slice(values, start * values.shape[-1], axis=None)
