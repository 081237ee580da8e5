"""Defines the weights of MXFP4, NVFP4 and MXFP8: small floats, with a scale byte for each block.

A `BlockFormat` says what the codes and the scale bytes mean. A `BlockWeight` says where they are
stored, which differs from one library to the next.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from lorafold.deferred import torch
from lorafold.errors import InputError
from lorafold.quantisation.base import PackableWeight
from lorafold.quantisation.grid import Grid, QuantisedTile
from lorafold.quantisation.scaled_grid import ScaledGrid
from lorafold.quantisation.slices import Slice, read_slice
from lorafold.storage.tensors import LazyTensor
from lorafold.wording import shape_text


class BlockFormat(ABC):
    """The meaning of a format's codes, and of the byte that scales each block of them."""

    name: ClassVar[str]
    block_size: ClassVar[int]
    codes_per_byte: ClassVar[int] = 2

    @abstractmethod
    def grid(self, scale_bytes: torch.Tensor, block: tuple[int, int]) -> ScaledGrid:
        """Returns the grid for some scales, given as uint8 (blocks down, blocks across)."""

    @abstractmethod
    def scale_bytes(self, grid: ScaledGrid) -> torch.Tensor:
        """Returns the bytes from which `grid` would make that grid."""

    @property
    def has_tensor_scale(self) -> bool:
        """Whether it has a scale for the whole tensor that a merge may change."""
        return False

    def tensor_slices(self, grid: ScaledGrid) -> Sequence[Slice | None]:
        """Returns what to store in the parts that follow the codes and the blocks' scales."""
        return []


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockWeight(PackableWeight):
    """A matrix, or a stack of them, whose blocks run along its rows and are stored in that order.

    Its parts are the codes, the blocks' scales, and any that its format adds. Of two codes in a
    byte, the first is in the low bits.
    """

    format: BlockFormat

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def has_tensor_scale(self) -> bool:
        return self.format.has_tensor_scale

    @property
    def type_name(self) -> str:
        return self.format.name

    @property
    def stored_scales(self) -> LazyTensor:
        """The stored tensor that holds the blocks' scales."""
        return list(self.parts.values())[1]

    def read(self, rows: range) -> QuantisedTile:
        data, scales = (self._read_bytes(p, rows) for p in (self.stored_codes, self.stored_scales))
        if self.format.codes_per_byte == 2:
            codes = torch.stack([data & 15, data >> 4], 2).flatten(1)
        else:
            codes = data.view(self.stored_codes.dtype.native)
        return QuantisedTile(self.format.grid(scales, (1, self.format.block_size)), codes)

    def pack(self, rows: range, grid: Grid, codes: torch.Tensor) -> Sequence[Slice | None]:
        if self.format.codes_per_byte == 2:
            codes = codes[:, 0::2].add(codes[:, 1::2], alpha=16)
        return self._slices(rows, grid, codes)

    def _slices(self, rows: range, grid: Grid, data: torch.Tensor) -> Sequence[Slice | None]:
        assert isinstance(grid, ScaledGrid)
        scales = self.format.scale_bytes(grid)
        pairs = (self.stored_codes, data), (self.stored_scales, scales)
        slices = [
            Slice(values.view(part.dtype.native), self._span(part, rows).start, axis=None)
            for part, values in pairs
        ]
        return [*slices, *self.format.tensor_slices(grid)]

    def _span(self, part: LazyTensor, rows: range) -> range:
        """Returns the flat indices in a part that belong to those rows."""
        height = self.count // self.width
        return range(rows.start * part.count // height, rows.stop * part.count // height)

    def _read_bytes(self, part: LazyTensor, rows: range) -> torch.Tensor:
        values = read_slice(part, self._span(part, rows), axis=None)
        return values.view(torch.uint8).view(len(rows), -1)


class ColumnBlockWeight(BlockWeight):
    """A stack of (in, out) matrices, whose blocks and pairs of 4-bit codes run down the columns."""

    @property
    def tile_rows(self) -> int:
        return self.format.block_size

    def read(self, rows: range) -> QuantisedTile:
        data, scales = (self._read_bytes(p, rows) for p in (self.stored_codes, self.stored_scales))
        codes = torch.stack([data & 15, data >> 4], 1).flatten(0, 1)
        return QuantisedTile(self.format.grid(scales, (self.format.block_size, 1)), codes)

    def pack(self, rows: range, grid: Grid, codes: torch.Tensor) -> Sequence[Slice | None]:
        return self._slices(rows, grid, codes[0::2].add(codes[1::2], alpha=16))

    def _read_bytes(self, part: LazyTensor, rows: range) -> torch.Tensor:
        values = read_slice(part, self._span(part, rows), axis=None)
        return values.view(torch.uint8).view(-1, self.width)


def block_weight(
    name: str, parts: Mapping[str, LazyTensor], block_format: BlockFormat
) -> BlockWeight | None:
    """Returns the weight that those parts make up, or None if their shapes are not the format's."""
    codes, scales, *_ = parts.values()
    if len(codes.shape) < 2 or not codes.count or scales.dtype.size_bytes != 1:
        return None
    for axis, kind in ((-1, BlockWeight), (-2, ColumnBlockWeight)):
        shape, expected = list(codes.shape), list(codes.shape)
        shape[axis] *= block_format.codes_per_byte
        expected[axis], rest = divmod(shape[axis], block_format.block_size)
        is_possible = axis == -1 or (len(shape) == 3 and block_format.codes_per_byte == 2)
        if is_possible and not rest and scales.shape == tuple(expected):
            scheme = block_format.name
            return kind(
                name=name, shape=tuple(shape), scheme=scheme, parts=parts, format=block_format
            )
    return None


def scales_misfit(parts: Mapping[str, LazyTensor], block_format: BlockFormat) -> InputError:
    """Returns the error for scales that do not have the shape or type that the codes call for."""
    codes, scales, *_ = parts.values()
    return InputError(
        f"{scales.origin}: {scales.name} ({scales.dtype.name}, {shape_text(scales.shape)}) does "
        f"not hold {block_format.name}'s scales for {codes.name} ({shape_text(codes.shape)}); "
        "the file may be damaged, so download it again"
    )


class Float4Grid(ScaledGrid):
    """A grid of 4-bit floats, whose `scales` are float32 numbers that a byte can stand for."""

    wider_dtype: ClassVar[str] = "bfloat16"

    def fitted_to(self, target: torch.Tensor) -> Grid:
        return self._holding(self._peaks(target))

    def afresh(self, target: torch.Tensor, peak: float | None) -> Grid:
        return self.refitted(self._scales_for(self._peaks(target)))

    @abstractmethod
    def _scales_for(self, peaks: torch.Tensor) -> torch.Tensor:
        """Returns storable scales that hold those magnitudes, or infinity where there is none."""

    def _peaks(self, target: torch.Tensor) -> torch.Tensor:
        return self.to_blocks(target).abs().amax((1, 3)).float().cpu()

    def _holding(self, peaks: torch.Tensor) -> ScaledGrid:
        """Gives new scales to the blocks that overflow, and to those that would round to nothing.

        The second kind are mostly blocks of zeros, which may have had any scale.
        """
        sizes = self.scales.abs()
        is_stale = (peaks > sizes * self.levels.reach[1]) | ((peaks > 0) & (peaks <= sizes / 4))
        if not is_stale.any():
            return self
        return self.refitted(torch.where(is_stale, self._scales_for(peaks), self.scales))


def doublings_for(peak: float, top: float) -> int:
    """Returns how often `top` must be doubled to be no less than `peak`."""
    return max(0, math.ceil(math.log2(peak / top)))
