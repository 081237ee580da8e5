"""The layouts of the K-quants, each of which holds 256 weights in sub-blocks of 16 or 32.

The stretches were chosen for low error on real and on random weights.
"""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.quantisation.ggml.bit_fields import halves_of, join_fields, joined, split_fields
from lorafold.quantisation.ggml.block_grid import BlockLayout
from lorafold.quantisation.ggml.block_levels import BlockIntegers
from lorafold.quantisation.ggml.two_level import TwoLevelGrid, TwoLevelType
from lorafold.quantisation.grid import QuantisedTile

_STRETCHES = {
    "Q2_K": ((-0.45, 3.2), (-0.45, 2.8), (-0.2, 3.45), (0, 3)),
    "Q3_K": ((0, -4), (0, -4.5), (0, -3.2), (0, -3.7)),
    "Q4_K": ((-0.2, 15), (-0.2, 15.45), (0.2, 15.45), (-0.45, 14.8)),
    "Q5_K": ((0, 31), (-0.2, 30.8), (-0.2, 30.2), (0.2, 31.2)),
    "Q6_K": ((0, -32), (0, -31), (0, -30)),
}
_Q2_K = TwoLevelType("Q2_K", BlockIntegers(0, 3), (0, 15), _STRETCHES["Q2_K"])
_Q3_K = TwoLevelType("Q3_K", BlockIntegers(-4, 3), (-32, 31), _STRETCHES["Q3_K"])
_Q4_K = TwoLevelType("Q4_K", BlockIntegers(0, 15), (0, 63), _STRETCHES["Q4_K"])
_Q5_K = TwoLevelType("Q5_K", BlockIntegers(0, 31), (0, 63), _STRETCHES["Q5_K"])
_Q6_K = TwoLevelType("Q6_K", BlockIntegers(-32, 31), (-128, 127), _STRETCHES["Q6_K"])


class _TwoBitLayout(BlockLayout):
    """Q2_K: a byte with both multiples of each sub-block, the codes, and the two units."""

    def unpacked(self, blocks: torch.Tensor) -> QuantisedTile:
        multiples = split_fields(blocks[:, :16], 4, 16).view(-1, 2, 16)
        codes = split_fields(blocks[:, 16:80], 2, 32).view(torch.int8)
        return QuantisedTile(_Q2_K.grid(halves_of(blocks[:, 80:]), multiples), codes)

    def packed(self, grid: TwoLevelGrid, codes: torch.Tensor) -> torch.Tensor:
        return joined(join_fields(grid.multiples, 4, 16), join_fields(codes, 2, 32), grid.units)


class _ThreeBitLayout(BlockLayout):
    """Q3_K: the top and low bits of the codes, those of the multiples, and the unit."""

    def unpacked(self, blocks: torch.Tensor) -> QuantisedTile:
        codes = split_fields(blocks[:, 32:96], 2, 32)
        codes.add_(split_fields(blocks[:, :32], 1, 32), alpha=4)
        multiples = split_fields(blocks[:, 96:104], 4, 8)
        multiples.add_(split_fields(blocks[:, 104:108], 2, 4), alpha=16)
        grid = _Q3_K.grid(halves_of(blocks[:, 108:]), multiples.view(torch.int8)[:, None] - 32)
        return QuantisedTile(grid, codes.view(torch.int8).sub_(4))

    def packed(self, grid: TwoLevelGrid, codes: torch.Tensor) -> torch.Tensor:
        codes, multiples = codes + 4, grid.multiples + 32
        return joined(
            join_fields(codes, 1, 32, lowest=2),
            join_fields(codes, 2, 32),
            join_fields(multiples, 4, 8),
            join_fields(multiples, 2, 4, lowest=4),
            grid.units,
        )


@dataclass(frozen=True)
class _NibbleLayout(BlockLayout):
    """Q4_K and Q5_K: two units, 16 multiples of six bits, any fifth bits, and the codes.

    The multiples of the first four sub-blocks have a byte each. Those of the last four have a
    nibble each, and the two spare bits of those bytes.
    """

    kind: TwoLevelType
    has_fifth_bits: bool

    def unpacked(self, blocks: torch.Tensor) -> QuantisedTile:
        first = blocks[:, 4:12].contiguous()
        last = split_fields(blocks[:, 12:16], 4, 4).add_(first >> 6, alpha=16)
        multiples = torch.cat([(first & 63).view(-1, 2, 4), last.view(-1, 2, 4)], 2)
        codes = split_fields(blocks[:, -128:], 4, 32)
        if self.has_fifth_bits:
            codes.add_(split_fields(blocks[:, 16:48], 1, 32), alpha=16)
        grid = self.kind.grid(halves_of(blocks[:, :4]), multiples)
        return QuantisedTile(grid, codes.view(torch.int8))

    def packed(self, grid: TwoLevelGrid, codes: torch.Tensor) -> torch.Tensor:
        first, last = (own.reshape(-1, 8) for own in grid.multiples.view(torch.uint8).split(4, 2))
        multiples = first.add(last >> 4, alpha=64), join_fields(last, 4, 4)
        fifths = [join_fields(codes, 1, 32, lowest=4)] if self.has_fifth_bits else []
        return joined(grid.units, *multiples, *fifths, join_fields(codes, 4, 32))


class _SixBitLayout(BlockLayout):
    """Q6_K: the codes' low bits and top bits, a signed byte for each multiple, and the unit."""

    def unpacked(self, blocks: torch.Tensor) -> QuantisedTile:
        codes = split_fields(blocks[:, :128], 4, 64)
        codes.add_(split_fields(blocks[:, 128:192], 2, 32), alpha=16)
        multiples = blocks[:, None, 192:208].contiguous().view(torch.int8)
        grid = _Q6_K.grid(halves_of(blocks[:, 208:]), multiples)
        return QuantisedTile(grid, codes.view(torch.int8).sub_(32))

    def packed(self, grid: TwoLevelGrid, codes: torch.Tensor) -> torch.Tensor:
        codes = codes + 32
        fields = join_fields(codes, 4, 64), join_fields(codes, 2, 32, lowest=4)
        return joined(*fields, grid.multiples, grid.units)


LAYOUTS = {
    "Q2_K": _TwoBitLayout(),
    "Q3_K": _ThreeBitLayout(),
    "Q4_K": _NibbleLayout(_Q4_K, has_fifth_bits=False),
    "Q5_K": _NibbleLayout(_Q5_K, has_fifth_bits=True),
    "Q6_K": _SixBitLayout(),
}
