"""Calls the kernels of `q8.ll`. Each function gives up on a tile that is left to portable code."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lorafold.deferred import numpy, torch
from lorafold.quantisation.kernels.compiling import LazyCode, is_plain

if TYPE_CHECKING:
    from numpy.typing import NDArray

_CODE = LazyCode("q8.ll")
_STORED_BYTES, _DECODED_BYTES = 34, 128  # of a block


def decode_into(blocks: NDArray[Any], out: torch.Tensor) -> bool:
    """Writes the values of stored blocks into a tile, or returns False."""
    if not (is_plain(out) and (code := _CODE.for_tile(out.numel()))):
        return False
    count = len(blocks)
    stored, values = (blocks, count * _STORED_BYTES), (out.numpy(), count * _DECODED_BYTES)
    return code.run("decode", (count,), stored, values)


def encoded(target: torch.Tensor, old_blocks: NDArray[Any]) -> NDArray[Any] | None:
    """Returns llama.cpp's blocks for a tile in which all blocks have moved and none overflows."""
    if not (is_plain(target) and (code := _CODE.for_tile(target.numel()))):
        return None
    count, blocks = len(old_blocks), numpy.empty_like(old_blocks)
    old, new = ((own, count * _STORED_BYTES) for own in (old_blocks, blocks))
    values = target.numpy(), count * _DECODED_BYTES
    return blocks if code.run("encode", (count,), values, old, new) else None
