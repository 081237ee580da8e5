"""Views a stored tensor as a matrix, which can be cut and transposed before it is read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from lorafold.deferred import torch
from lorafold.errors import InputError
from lorafold.linalg.precision import Precision, all_finite
from lorafold.placement import as_slice
from lorafold.storage.buffers import new_buffer
from lorafold.storage.gathering import gather, is_one_run, kept_whole
from lorafold.storage.tensors import CHUNK_ELEMENTS, FileTensor, LazyTensor, bytes_of

_WIDE_ELEMENTS = 2**15  # from here on, seeking to a row's wanted part beats reading all of it


@dataclass(frozen=True)
class LazyMatrix:
    """A stored factor, or some rows and columns of one, that stays on the disk until `load`."""

    stored: LazyTensor
    width: int
    rows: range  # of the stored tensor, flattened to that width
    columns: range
    transposed: bool = False

    @staticmethod
    def of(stored: LazyTensor, width: int | None = None) -> LazyMatrix:
        """Returns all of a stored tensor as a matrix with rows of that width.

        By default every axis after the first is flattened, as a convolution's are.
        """
        if width is None and len(shape := stored.shape) == 2:
            return LazyMatrix(stored, shape[1], range(shape[0]), range(shape[1]))
        if width is None:
            width = math.prod(stored.shape[1:])
        height = stored.count // width if width else math.prod(stored.shape[:1])
        return LazyMatrix(stored, width, range(height), range(width))

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns that `load` returns."""
        height, width = len(self.rows), len(self.columns)
        return (width, height) if self.transposed else (height, width)

    @property
    def T(self) -> LazyMatrix:
        """The transposed matrix, still unread."""
        return LazyMatrix(self.stored, self.width, self.rows, self.columns, not self.transposed)

    def cut(self, rows: range | None = None, columns: range | None = None) -> LazyMatrix:
        """Returns those rows and columns of the matrix, still unread. None stands for all."""
        if self.transposed:
            rows, columns = columns, rows
        rows = self.rows if rows is None else self.rows[as_slice(rows)]
        columns = self.columns if columns is None else self.columns[as_slice(columns)]
        return LazyMatrix(self.stored, self.width, rows, columns, self.transposed)

    def load(self, precision: Precision) -> torch.Tensor:
        """Reads the matrix into a new tensor, and refuses values that are not finite."""
        height, width = len(self.rows), len(self.columns)
        values = new_buffer(height * width, precision.dtype, precision.device).view(height, width)
        if values.numel():
            self._fill(values)
        if not _is_finite(values):
            raise not_finite(self.stored)
        return values.T if self.transposed else values

    def _fill(self, values: torch.Tensor) -> None:
        width, columns, stored = self.width, self.columns, self.stored
        # Each expert of a stack has some of every row, so each would read all of the factor.
        if columns.step > 2 and (whole := kept_whole(stored)) is not None:
            values.copy_(whole.view(-1, width)[as_slice(self.rows), as_slice(columns)])
            return
        if self.rows.step > 1:
            around = replace(self, rows=range(self.rows[0], self.rows[-1] + 1))
            around._fill(span_values := values.new_empty(len(around.rows), len(columns)))
            values.copy_(span_values[:: self.rows.step])
            return
        if width >= _WIDE_ELEMENTS and len(columns) < width:
            for row, out in zip(self.rows, values, strict=True):
                span = range(row * width + columns[0], row * width + columns[-1] + 1)
                for chunk in self.stored.chunks(span, len(span)):
                    out.copy_(chunk[:: columns.step])
            return
        is_as_stored = values.is_cpu and values.dtype == stored.dtype.native
        if is_as_stored and len(columns) == width and is_one_run(stored):
            stored.read_into(values.view(-1), self.rows.start * width)
            return
        step = max(1, CHUNK_ELEMENTS // width)
        span = range(self.rows.start * width, self.rows.stop * width)
        for chunk, out in zip(
            self.stored.chunks(span, step * width), values.split(step), strict=True
        ):
            out.copy_(chunk.view(-1, width)[:, as_slice(columns)])


def load_stack(matrices: Sequence[LazyMatrix], precision: Precision) -> torch.Tensor:
    """Reads matrices of one shape as (count, rows, columns), and refuses any that is not finite."""
    (height, width), dtype = matrices[0].shape, matrices[0].stored.dtype
    count, stored = height * width, [matrix.stored for matrix in matrices]
    are_whole = all(is_one_run(s) and s.dtype is dtype and s.count == count for s in stored)
    if are_whole and not any(matrix.transposed for matrix in matrices):
        flat = torch.empty(len(stored) * count, dtype=dtype.native)
        gather(cast(list[FileTensor], stored), bytes_of(flat))
        if _is_finite(values := precision.take(flat)):
            return values.view(len(stored), height, width)
    return torch.stack([matrix.load(precision) for matrix in matrices])


def _is_finite(values: torch.Tensor) -> bool:
    """Asks the sum of squares first, which is quicker than the extremes and rarely overflows."""
    flat = values.view(-1)
    return math.isfinite(flat.dot(flat).item()) or all_finite(flat)


def not_finite(stored: LazyTensor) -> InputError:
    """Returns the error for a tensor that holds NaN or infinity."""
    return InputError(
        f"{stored.origin}: {stored.name} holds NaN or infinite values; "
        "training diverged or the file is damaged, so use an earlier checkpoint"
    )
