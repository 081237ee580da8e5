"""Reads and names the slice of a stored tensor that belongs to one tile of a weight."""

from __future__ import annotations

import math
from typing import NamedTuple

from lorafold.deferred import torch
from lorafold.errors import InputError
from lorafold.storage.tensors import FileTensor, LazyTensor, bytes_of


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
        values = _read_runs(tensor, run, stride)
    return values.view(*before, len(span), *after)


def _read_runs(tensor: LazyTensor, run: range, stride: int) -> torch.Tensor:
    """Reads the same run of elements out of every `stride` of them, as (runs, length)."""
    values = torch.empty((tensor.count // stride, len(run)), dtype=tensor.dtype.native)
    if not isinstance(tensor, FileTensor) or tensor.strides is not None or not tensor.file.path:
        for row, chunk in zip(values, tensor.chunks(range(tensor.count), stride), strict=True):
            row.copy_(chunk[run.start : run.stop])
        return values
    buffer, size_bytes = bytes_of(values.view(-1)), tensor.dtype.size_bytes
    run_bytes = len(run) * size_bytes
    with tensor.file.open() as stream:
        for index in range(len(values)):
            stream.seek(tensor.offset_bytes + (index * stride + run.start) * size_bytes)
            if stream.readinto(buffer[index * run_bytes :][:run_bytes]) != run_bytes:
                raise InputError(
                    f"{tensor.origin} ends inside {tensor.name}; was it changed just now?"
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
