"""Decodes and rounds an ordinary tile of 8-bit floats on the CPU, in as few passes as possible.

The few numbers that go with a tile are handled in NumPy, whose calls cost a fraction of torch's.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from lorafold.deferred import numpy, torch
from lorafold.quantisation.scaled_grid import ScaledGrid
from lorafold.quantisation.scratch import scratch_like

if TYPE_CHECKING:
    from numpy.typing import NDArray

_SIGN = 0x80
_SURE_SHARE = 1 - 2**-20  # of a block's reach, below which no quotient can round up to overflow


class Fp8Bits(NamedTuple):
    """The way in which the codes of an 8-bit float lie in a float16, which processors cast in bulk.

    A code of e5m2 is the upper byte of a float16. A code of e4m3 is a float16 without the top bit
    of its exponent, and stands for 256 times as much. Both hold for subnormal numbers too.
    """

    shift: int  # the number of low bits of the float16 that a code lacks
    gain: float
    top_code: int  # the code of the largest finite number


FP8_BITS = {"float8_e4m3fn": Fp8Bits(7, 256.0, 0x7E), "float8_e5m2": Fp8Bits(8, 1.0, 0x7B)}


class QuickFp8:
    """The quick steps for a grid of one of `FP8_BITS`, whose scales are all ordinary."""

    def __init__(self, grid: ScaledGrid, scales: torch.Tensor) -> None:
        self._grid, self._scales = grid, scales.numpy()
        self._bits, self._limits = FP8_BITS[grid.name], abs(self._scales) * grid.levels.reach[1]
        self._is_single = self._scales.size == 1

    def decode_into(self, codes: torch.Tensor, tile: torch.Tensor) -> bool:
        """Writes the codes' values into a tile, or returns False if some code is not finite."""
        bits, stored = self._bits, codes.view(torch.uint8).numpy()
        signed = stored.view(numpy.int8)
        if signed.max() > bits.top_code or stored.max() > bits.top_code | _SIGN:
            return False
        halves = scratch_like(codes, torch.int16).copy_(codes.view(torch.int8))
        halves.mul_(1 << bits.shift)
        if bits.shift < 8:
            halves.bitwise_and_(~0x4000)  # a second copy of the sign
        blocks = self._grid.to_blocks(tile.copy_(halves.view(torch.float16)))
        self._grid.put_back(blocks.mul_(_per_block(self._scales * bits.gain)), tile)
        return True

    def peaks(self, target: torch.Tensor) -> NDArray[Any]:
        """Returns each block's largest magnitude, which is NaN if one of its values is."""
        least, most = target.aminmax() if self._is_single else self._grid.extremes(target)
        peaks: NDArray[Any] = numpy.maximum(most.numpy(), -least.numpy())
        return peaks.reshape(self._scales.shape)

    def reaches(self, peaks: NDArray[Any], times: int = 1) -> bool:
        """Returns whether each block is sure to hold its magnitude, under `times` its scale."""
        return bool((peaks < self._limits * (times * _SURE_SHARE)).all())

    def doubled_for(self, peaks: NDArray[Any]) -> torch.Tensor | None:
        """Returns the scales that hold those magnitudes, if some double once and the rest stay."""
        if not (self.reaches(peaks, 2) and (is_short := peaks > self._limits).any()):
            return None
        return torch.from_numpy(numpy.where(is_short, 2 * self._scales, self._scales))

    def encode(self, target: torch.Tensor, old_codes: torch.Tensor | None) -> torch.Tensor:
        """Returns the nearest codes for a target that the scales reach.

        A value that has not moved keeps its old code. Only zero has two, so only there it matters.
        """
        grid, dtype = self._grid, getattr(torch, self._grid.name)
        positions = target  # it needs no clamp, since even the highest rounds to a finite code
        if not (self._is_single and self._scales.item() == 1):
            blocks = grid.to_blocks(target)
            room = scratch_like(blocks, torch.float32)
            positions = torch.div(blocks, _per_block(self._scales), out=room)
        nearest = grid.from_blocks(positions, target.shape).to(dtype)
        if old_codes is not None:
            _keep_zeros(nearest, old_codes, target)
        return nearest


def _per_block(numbers: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(numbers[:, None, :, None])


def _keep_zeros(new: torch.Tensor, old: torch.Tensor, target: torch.Tensor) -> None:
    """Puts the old codes back into `new` where they and the target are zeros, of either sign."""
    is_zero = numpy.equal(target.numpy(), 0, out=scratch_like(target, torch.bool).numpy())
    if is_zero.any():
        ours, theirs = new.view(torch.uint8).numpy(), old.view(torch.uint8).numpy()
        numpy.copyto(ours, theirs, where=is_zero & (theirs | _SIGN == _SIGN))
