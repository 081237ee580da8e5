"""Calls the kernels of `fp8.ll`, which take a tile as runs of values that each have one scale."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from lorafold.deferred import numpy, torch
from lorafold.quantisation.fp8_bits import FP8_BITS, SURE_SHARE
from lorafold.quantisation.kernels.compiling import LazyCode, MachineCode, is_plain
from lorafold.quantisation.scaled_grid import ScaledGrid

if TYPE_CHECKING:
    from numpy.typing import NDArray

_VECTOR = 32  # the number of values that a kernel takes at a time


@dataclass(frozen=True)
class Fp8Kernels:
    """The compiled steps for one tile."""

    code: MachineCode
    gain: float
    scales: NDArray[Any]  # a float32 for each run
    count: int  # the number of the tile's values

    @staticmethod
    def of(grid: ScaledGrid, scales: NDArray[Any], tile: torch.Tensor) -> Fp8Kernels | None:
        """Returns the steps for a tile under the grid's float32 scales, unless none can be used."""
        (height, width), (down, across) = tile.shape, scales.shape
        rows, run = 1, height * width
        if scales.size > 1:
            rows, run = grid.block or (height // down, width // across)
            if down != -(-height // rows) or across * run != width:
                return None
        if run % _VECTOR or not is_plain(tile):
            return None
        if not (code := _code(grid.name, grid.levels.reach[1]).for_tile(height * width)):
            return None
        by_run = scales.repeat(rows, 0)[:height]
        return Fp8Kernels(code, FP8_BITS[grid.name].gain, by_run, height * width)

    def decode_into(self, codes: torch.Tensor, tile: torch.Tensor) -> bool:
        """Writes the codes' values into the tile, or returns False if some code is not finite."""
        values = tile.numpy(), 4 * self.count
        return self._run("decode", self.scales * self.gain, (_bytes(codes), self.count), values)

    def encoded(self, target: torch.Tensor, old_codes: torch.Tensor | None) -> torch.Tensor | None:
        """Returns the bytes of the nearest codes, or None unless the scales reach the target."""
        new = numpy.empty(target.shape, numpy.uint8)
        old = numpy.ones_like(new) if old_codes is None else _bytes(old_codes)
        values = target.numpy(), 4 * self.count
        is_held = self._run("encode", self.scales, values, (old, self.count), (new, self.count))
        return torch.from_numpy(new) if is_held else None

    def _run(self, name: str, scales: NDArray[Any], *arrays: tuple[NDArray[Any], int]) -> bool:
        vectors, runs = self.count // _VECTOR, self.scales.size
        return self.code.run(name, (vectors, vectors // runs), (scales, 4 * runs), *arrays)


def _bytes(codes: torch.Tensor) -> NDArray[Any]:
    return codes.view(torch.uint8).contiguous().numpy()


@cache
def _code(type_name: str, reach: float) -> LazyCode:
    """Returns the assembly with the constants of that type, in which `reach` rounds to the top."""
    bits = FP8_BITS[type_name]
    fraction_bits = 10 - bits.shift
    bias, dropped_bits = 2 ** (6 - fraction_bits) - 1, 23 - fraction_bits
    return LazyCode(
        "fp8.ll",
        half_shift=bits.shift,
        half_mask=~0x4000 if bits.shift < 8 else ~0,  # which drops a second copy of the sign
        top_code=bits.top_code,
        dropped_bits=dropped_bits,
        rounding_offset=2 ** (dropped_bits - 1) - 1 - (127 - bias) * 2**23,
        subnormal_anchor=2.0 ** (1 - bias + dropped_bits),
        least_normal=2.0 ** (1 - bias),
        reach_bits=int(numpy.float32(reach * SURE_SHARE).view(numpy.int32)),
    )
