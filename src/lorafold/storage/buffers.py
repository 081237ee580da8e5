"""Allocates the buffers that each task makes anew, so that the next task gets the same memory."""

from __future__ import annotations

from lorafold.deferred import numpy, torch

_LARGE_BYTES = 2**22
_ALIGNMENT = 64  # as torch's own


def new_buffer(count: int, dtype: torch.dtype, device: str = "cpu") -> torch.Tensor:
    """Returns a flat, uninitialised tensor.

    torch asks for aligned blocks, and glibc cannot fit such a block into the hole that an equal one
    has left, so a run of large ones makes the heap grow. NumPy asks for plain blocks.
    """
    if (size_bytes := count * dtype.itemsize) < _LARGE_BYTES or device != "cpu":
        return torch.empty(count, dtype=dtype, device=device)
    block = numpy.empty(size_bytes + _ALIGNMENT, numpy.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return torch.frombuffer(block[start : start + size_bytes], dtype=dtype)
