"""Writes the slices that a task's tiles give for one output tensor."""

from __future__ import annotations

import math
from contextlib import ExitStack

from lorafold.deferred import torch
from lorafold.execution.sinks import ByteWriter, Sink
from lorafold.quantisation.slices import Slice
from lorafold.storage.tensors import TensorSpec, bytes_of

_JOINED_BYTES = 2**22  # held slices are joined this much at a time, so as not to be held twice


class SliceWriter:
    """A writer of consecutive slices of one output tensor, which the given `ExitStack` closes.

    Slices that are one run of bytes are written at once. Others, such as the columns of a
    transposed tensor, are held until `finish` and joined, so that their many runs are long ones. A
    slice that does not fit is a codec's mistake, and raises `ValueError`.
    """

    def __init__(self, sink: Sink, stack: ExitStack, key: str, spec: TensorSpec) -> None:
        self._sink, self._stack, self._key, self._spec = sink, stack, key, spec
        self._span: range | None = None  # the indices that the last slice covered
        self._writer: ByteWriter | None = None
        self._held: list[Slice] = []

    def write(self, piece: Slice, may_repeat: bool = False) -> None:
        """Takes the next slice. With `may_repeat`, it skips one that covers the last one again."""
        values, start, axis = piece
        shape = self._spec.shape
        if axis is None:
            values, shape, axis = values.flatten(), (self._spec.count,), 0
        span = self._span_of(values, start, axis, shape)
        if may_repeat and span == self._span:
            return
        if self._span is not None and start != self._span.stop:
            raise ValueError(
                f"a slice of {self._key} starts at {start}, not at {self._span.stop}; a weight "
                "whose tiles share a scale needs tile_rows or has_tensor_scale"
            )
        self._span = span
        if math.prod(shape[:axis]) > 1:
            dense = values.to("cpu", copy=True, memory_format=torch.contiguous_format)
            self._held.append(Slice(dense, start, axis))
            return
        if self._writer is None:
            start_bytes = start * math.prod(shape[axis + 1 :]) * values.itemsize
            self._writer = self._stack.enter_context(self._sink.open(self._key, start_bytes))
        self._writer.write(bytes_of(values.cpu().contiguous().flatten()))

    def finish(self) -> None:
        """Writes the slices that were held."""
        if not self._held:
            return
        (_, start, axis), shape = self._held[0], self._spec.shape
        assert axis is not None
        count, size_bytes = math.prod(shape[:axis]), self._spec.size_bytes
        pieces = [piece.values.reshape(count, -1) for piece in self._held]
        stride_bytes = size_bytes // count
        run_bytes = sum(piece.nbytes for piece in pieces) // count
        step = max(1, _JOINED_BYTES // run_bytes)
        for first in range(0, count, step):
            runs = torch.cat([piece[first : first + step] for piece in pieces], 1).contiguous()
            start_bytes = first * stride_bytes + start * stride_bytes // shape[axis]
            starts = range(start_bytes, size_bytes, stride_bytes)
            starts = starts[: 1 if run_bytes == stride_bytes else len(runs)]
            self._sink.write_runs(self._key, starts, bytes_of(runs.view(-1)))

    def _span_of(
        self, values: torch.Tensor, start: int, axis: int, shape: tuple[int, ...]
    ) -> range:
        """Returns the indices along `axis` that the values cover, and checks that they fit."""
        length = values.shape[axis] if 0 <= axis < min(values.ndim, len(shape)) else -1
        is_shaped = values.shape == (*shape[:axis], length, *shape[axis + 1 :])
        is_inside = is_shaped and 0 <= start <= shape[axis] - length
        if not is_inside or values.dtype != self._spec.dtype.native:
            raise ValueError(
                f"a slice of {values.dtype} {tuple(values.shape)} at {start} on axis {axis} does "
                f"not fit {self._key}, which is {self._spec.dtype.name} {shape}"
            )
        return range(start, start + length)
