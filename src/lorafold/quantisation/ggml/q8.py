"""Q8_0, whose codes are whole bytes, so that they are read and written where they are stored.

It is the type that most merges into GGUF write, and its bytes are those that `SimpleGrid` defines.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from lorafold.deferred import numpy, torch
from lorafold.quantisation.ggml.bit_fields import copy_rows, joined
from lorafold.quantisation.ggml.simple_types import SimpleGrid, SimpleLayout
from lorafold.quantisation.grid import QuantisedTile
from lorafold.quantisation.scratch import scratch_like

_CODES, _BLOCK_BYTES = 32, 34
_HALF_OVERFLOW = 65520  # the least number that float16 rounds to infinity


@dataclass(frozen=True, eq=False, kw_only=True)
class Q8Grid(SimpleGrid):
    """The grid of Q8_0, whose scales and codes may be views of the stored blocks."""

    def decode_into(self, codes: torch.Tensor, out: torch.Tensor) -> None:
        dense = copy_rows(scratch_like(codes, torch.int8), codes)
        out.view(codes.shape).copy_(dense).mul_(self._wide_scales)

    def shortcut(
        self, target: torch.Tensor, old_codes: torch.Tensor | None
    ) -> QuantisedTile | None:
        return Q8_0.encoded(target) if target.is_cpu and self._has_all_moved(target) else None

    def _has_all_moved(self, target: torch.Tensor) -> bool:
        """Returns whether no block that was read with this grid still has the target's values."""
        if not self.as_read or target.shape != (codes := self.as_read.codes).shape:
            return False
        with numpy.errstate(all="ignore"):  # a block's first value rules out nearly all
            firsts = codes.numpy()[:, 0] * self._wide_scales.numpy()[:, 0]
        return not (firsts == target.numpy()[:, 0]).any() or not len(self.as_read.unmoved(target))

    @cached_property
    def _wide_scales(self) -> torch.Tensor:
        return torch.from_numpy(self.scales.numpy().copy()).float()  # only a dense cast is quick


class Q8Layout(SimpleLayout):
    """A float16 scale, and 32 signed bytes."""

    def unpacked(self, blocks: torch.Tensor) -> QuantisedTile:
        scales = blocks.view(torch.float16)[:, :1]
        return QuantisedTile(self._grid(scales, None), blocks.view(torch.int8)[:, 2:])

    def packed(self, grid: SimpleGrid, codes: torch.Tensor) -> torch.Tensor:
        blocks = _blocks(grid, codes)
        return joined(grid.scales.contiguous(), codes.contiguous()) if blocks is None else blocks

    def encoded(self, target: torch.Tensor) -> QuantisedTile | None:
        """Returns llama.cpp's blocks for values on the CPU, or None if a scale is not finite."""
        values = target.reshape(-1, _CODES)
        count = values.shape[0]
        blocks = numpy.empty((count, _BLOCK_BYTES), numpy.uint8)
        tile = self.unpacked(torch.from_numpy(blocks))
        numpy.abs(values.numpy(), out=(work := scratch_like(values, torch.float32)).numpy())
        peaks = work.view(torch.int32).amax(1, keepdim=True).numpy().view(numpy.float32)
        with numpy.errstate(all="ignore"):
            inverses = 1 / (scales := peaks / 127)
        if not scales.max() < _HALF_OVERFLOW:
            return None
        inverses[inverses == numpy.inf] = 0
        torch.mul(values, torch.from_numpy(inverses), out=work).round_()
        copy_rows(tile.codes, scratch_like(work, torch.int8).copy_(work))
        blocks[:, :2].view(numpy.float16)[:] = torch.from_numpy(scales).half().numpy()
        return tile

    def _grid(self, scales: torch.Tensor, offsets: torch.Tensor | None) -> Q8Grid:
        return Q8Grid(levels=self.levels, scales=scales, type_name=self.name, layout=self)


def _blocks(grid: SimpleGrid, codes: torch.Tensor) -> torch.Tensor | None:
    """Returns the stored blocks of which the grid's scales and the codes are views, if they are."""
    count = (scales := grid.scales).shape[0]
    is_apart = codes.data_ptr() != scales.data_ptr() + 2 or codes.shape != (count, _CODES)
    if is_apart or codes.stride() != (_BLOCK_BYTES, 1) or 2 * scales.stride(0) != _BLOCK_BYTES:
        return None
    start = codes.storage_offset() - 2
    return codes.view(torch.uint8).as_strided((count, _BLOCK_BYTES), (_BLOCK_BYTES, 1), start)


Q8_0 = Q8Layout("Q8_0", 8, has_offset=False)
