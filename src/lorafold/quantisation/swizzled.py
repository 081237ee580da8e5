"""Reads and packs NVFP4 and MXFP8 in the order in which ComfyUI hands them to cuBLAS.

The codes are padded with zeros to whole blocks on both axes, and the first of two 4-bit codes is
in a byte's high bits. The scales are padded to tiles of 128 rows by 4 blocks. A tile is stored as
32 lines, of which line `n` has rows `n`, `n + 32`, `n + 64` and `n + 96`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from lorafold.deferred import torch
from lorafold.quantisation.block_floats import BlockFormat, BlockWeight
from lorafold.quantisation.grid import Grid, QuantisedTile
from lorafold.quantisation.scaled_grid import ScaledGrid
from lorafold.quantisation.slices import Slice, read_slice
from lorafold.storage.tensors import FileTensor, LazyTensor, stored_bytes

_TILE_ROWS, _TILE_BLOCKS = 128, 4


class SwizzledWeight(BlockWeight):
    """A matrix with swizzled scales. Its `shape` leaves out any padding, which keeps its bytes."""

    @property
    def tile_rows(self) -> int:
        return _TILE_ROWS

    def read(self, rows: range) -> QuantisedTile:
        size = self.format.block_size
        scales = self._padded_scales(rows)[: len(rows), : -(-self.width // size)].contiguous()
        codes = self._padded_codes(rows)[: len(rows), : self.width].contiguous()
        if self.format.codes_per_byte == 1:
            codes = codes.view(self.stored_codes.dtype.native)
        return QuantisedTile(self.format.grid(scales, (1, size)), codes)

    def pack(self, rows: range, grid: Grid, codes: torch.Tensor) -> Sequence[Slice | None]:
        assert isinstance(grid, ScaledGrid)
        data = codes.view(torch.uint8)
        if self.count != self.stored_codes.count * self.format.codes_per_byte:
            data = _laid_over(self._padded_codes(rows), data)
        if self.format.codes_per_byte == 2:
            data = data[:, 1::2].add(data[:, 0::2], alpha=16)
        scales = _laid_over(self._padded_scales(rows), self.format.scale_bytes(grid))
        tiles = scales.view(-1, 4, 32, scales.shape[1] // _TILE_BLOCKS, _TILE_BLOCKS)
        swizzled = tiles.transpose(1, 3).reshape(scales.shape)
        return [
            Slice(data.view(self.stored_codes.dtype.native), rows.start),
            Slice(swizzled.view(self.stored_scales.dtype.native), rows.start),
            *self.format.tensor_slices(grid),
        ]

    def _padded_bytes(self, part: LazyTensor, rows: range) -> torch.Tensor:
        stop = part.shape[0] if rows.stop == self.shape[0] else rows.stop
        return read_slice(part, range(rows.start, stop)).view(torch.uint8)

    def _padded_codes(self, rows: range) -> torch.Tensor:
        data = self._padded_bytes(self.stored_codes, rows)
        if self.format.codes_per_byte == 1:
            return data
        return torch.stack([data >> 4, data & 15], 2).flatten(1)

    def _padded_scales(self, rows: range) -> torch.Tensor:
        data = self._padded_bytes(self.stored_scales, rows)
        tiles = data.view(-1, data.shape[1] // _TILE_BLOCKS, 32, 4, _TILE_BLOCKS)
        return tiles.transpose(1, 3).reshape(data.shape)


def _laid_over(padded: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    result = padded.clone()
    result[: values.shape[0], : values.shape[1]] = values
    return result


def swizzled_weight(
    name: str,
    parts: Mapping[str, LazyTensor],
    block_format: BlockFormat,
    stated_shape: object,
    bias: LazyTensor | None,
) -> SwizzledWeight | None:
    """Returns the weight that those parts make up, or None if their shapes do not fit."""
    codes, scales, *_ = parts.values()
    size = block_format.block_size
    height, width = codes.shape[0], codes.shape[1] * block_format.codes_per_byte
    tiled = _rounded_up(height, _TILE_ROWS), _rounded_up(width // size, _TILE_BLOCKS)
    if width % size or scales.shape != tiled:
        return None
    match stated_shape:
        case [int(outs), int(ins)] if 0 <= height - outs < size and 0 <= width - ins < size:
            shape = outs, ins
        case _:
            outs, ins = _unpadded_shape(codes, block_format)
            is_shown = bias and 0 <= height - bias.count < size
            shape = bias.count if bias and is_shown else outs, ins
    scheme = block_format.name
    return SwizzledWeight(name=name, shape=shape, scheme=scheme, parts=parts, format=block_format)


def _unpadded_shape(codes: LazyTensor, block_format: BlockFormat) -> tuple[int, int]:
    """Returns the shape without the last rows and columns of zeros, if they are less than a block.

    ComfyUI takes the true shape from the model's code, so a file shows it in no other way.
    """
    size, per_byte = block_format.block_size, block_format.codes_per_byte
    height, row_bytes = codes.shape
    width = row_bytes * per_byte
    if _is_usual(height) and _is_usual(width):
        return height, width
    rows = _last_rows(codes, size)
    if not _is_usual(height) and not height % size:
        height -= next((n for n, row in enumerate(reversed(rows)) if any(row)), 0)
    if not _is_usual(width) and _zero_columns(rows, per_byte):  # which is rare, so read all rows
        zeros = _zero_columns(_last_rows(codes, codes.shape[0]), per_byte)
        width -= zeros if zeros < size else 0
    return height, width


def _is_usual(length: int) -> bool:
    """Returns whether an axis is so round that zeros at its end are dead channels, not padding."""
    return length > 256 and not length % 128


def _zero_columns(rows: Sequence[bytes], per_byte: int) -> int:
    """Returns how many codes at the end of every row are zero."""
    length = max(len(row.rstrip(b"\0")) for row in rows)
    is_half = per_byte == 2 and length > 0 and not any(row[length - 1] & 15 for row in rows)
    return (len(rows[0]) - length) * per_byte + is_half


def _last_rows(codes: LazyTensor, count: int) -> list[bytes]:
    height, width = codes.shape
    count = min(count, height)
    if isinstance(codes, FileTensor) and codes.strides is None:
        start_bytes = codes.offset_bytes + (height - count) * width
        codes = replace(codes, shape=(count, width), offset_bytes=start_bytes)
    data = stored_bytes(codes)[-count * width :]
    return [data[start : start + width] for start in range(0, len(data), width)]


def _rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple
