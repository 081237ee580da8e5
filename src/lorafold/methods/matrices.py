"""Views a stored tensor as a matrix, which can be cut and transposed before it is read."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from lorafold.deferred import torch
from lorafold.errors import InputError
from lorafold.linalg.precision import Precision, all_finite
from lorafold.placement import as_slice
from lorafold.storage.tensors import CHUNK_ELEMENTS, LazyTensor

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
        return replace(self, transposed=not self.transposed)

    def cut(self, rows: range | None = None, columns: range | None = None) -> LazyMatrix:
        """Returns those rows and columns of the matrix, still unread. None stands for all."""
        if self.transposed:
            rows, columns = columns, rows
        return replace(
            self,
            rows=self.rows if rows is None else self.rows[as_slice(rows)],
            columns=self.columns if columns is None else self.columns[as_slice(columns)],
        )

    def load(self, precision: Precision) -> torch.Tensor:
        """Reads the matrix into a new tensor, and refuses values that are not finite."""
        values = precision.empty(len(self.rows), len(self.columns))
        if values.numel():
            self._fill(values)
        if not all_finite(values):
            raise not_finite(self.stored)
        return values.T if self.transposed else values

    def _fill(self, values: torch.Tensor) -> None:
        width, columns = self.width, self.columns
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
        step = max(1, CHUNK_ELEMENTS // width)
        span = range(self.rows.start * width, self.rows.stop * width)
        for chunk, out in zip(
            self.stored.chunks(span, step * width), values.split(step), strict=True
        ):
            out.copy_(chunk.view(-1, width)[:, as_slice(columns)])


def not_finite(stored: LazyTensor) -> InputError:
    """Returns the error for a tensor that holds NaN or infinity."""
    return InputError(
        f"{stored.origin}: {stored.name} holds NaN or infinite values; "
        "training diverged or the file is damaged, so use an earlier checkpoint"
    )
