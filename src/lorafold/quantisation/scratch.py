"""Lends each thread buffers for a tile's temporaries, which then stay in the processor's cache."""

from __future__ import annotations

import math
import threading

from lorafold.deferred import torch

_MOST_KEPT_ELEMENTS = 2**21


class _Buffers(threading.local):
    """A thread's buffer of each type, and the view of it that was asked for last."""

    def __init__(self) -> None:
        self.by_type: dict[torch.dtype, tuple[torch.Tensor, torch.Tensor]] = {}


_BUFFERS = _Buffers()


def scratch_like(tile: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns a dense, uninitialised tensor of that type, with the tile's shape and device.

    It is valid only until this thread asks for that type again, so it must not be handed on.
    """
    whole, view = _BUFFERS.by_type.get(dtype, (None, None))
    if not tile.is_cpu or (count := math.prod(tile.shape)) > _MOST_KEPT_ELEMENTS:
        return tile.new_empty(tile.shape, dtype=dtype)
    if view is None or view.shape != tile.shape:
        with torch.inference_mode(False):  # so that it can be written to in either mode
            if whole is None or whole.numel() < count:
                whole = torch.empty(count, dtype=dtype, device="cpu")
            view = whole[:count].view(tile.shape)
        _BUFFERS.by_type[dtype] = whole, view
    return view
