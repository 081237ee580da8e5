"""The codec for GGUF's block types.

Q8_0, Q4_0, Q4_1, Q5_0 and Q5_1 are scaled integers, and are computed here with the formulas of
llama.cpp's reference quantiser. Every other type goes through the gguf package, and becomes Q8_0
if that package cannot encode it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Self

from lorafold.deferred import gguf, numpy, torch
from lorafold.errors import InputError, UnsupportedError
from lorafold.quantisation.base import Found, PackableWeight
from lorafold.quantisation.grid import Grid, GridSteps, QuantisedTile
from lorafold.quantisation.levels import IntegerLevels
from lorafold.quantisation.scaled_grid import ScaledGrid
from lorafold.quantisation.slices import Slice, read_slice
from lorafold.quantisation.unexplained import RelatedKeys, UnexplainedWeight
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.dtypes import GgmlType
from lorafold.storage.gguf import dtype_of
from lorafold.storage.tensors import LazyTensor, TensorSpec

_Q8_0 = 8  # the type's number in a GGUF header
_NO_PART_OF_A_WEIGHT = (".input_scale", ".lora_a", ".lora_b")


class _BlockFormat(NamedTuple):
    """The layout of a block of 32 integers: a float16 scale, perhaps an offset, and the codes."""

    name: str
    bits: int
    has_offset: bool


_FORMATS = {
    block_format.name: block_format
    for block_format in (
        _BlockFormat("Q8_0", 8, False),
        _BlockFormat("Q4_0", 4, False),
        _BlockFormat("Q4_1", 4, True),
        _BlockFormat("Q5_0", 5, False),
        _BlockFormat("Q5_1", 5, True),
    )
}


def find(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Found:
    """Finds the tensors of a GGUF file that are quantised, or stored in another shape."""
    if not checkpoint.is_gguf:
        return Found()
    stored = checkpoint.tensors
    return Found(
        [replace(t, name=key) for key, t in logical(checkpoint).items() if t is not stored[key]]
    )


def logical(checkpoint: Checkpoint) -> dict[str, LazyTensor]:
    """Returns every tensor of a GGUF file as the weight that it stands for, by its stored key."""
    tensors: dict[str, LazyTensor] = {}
    related = RelatedKeys(checkpoint.tensors)
    for key, stored in checkpoint.tensors.items():
        shape, parts = _logical_shape(checkpoint, key), {key: stored}
        # llama.cpp multiplies a layer of any type by the `.scale` beside it, as for NVFP4.
        beside = related.of(key) if key.endswith(".weight") and shape[1:] else []
        if strays := [other for other in beside if not other.endswith(_NO_PART_OF_A_WEIGHT)]:
            tensors[key] = UnexplainedWeight.of(parts, shape, f"beside {strays[0]}")
        elif isinstance(kind := stored.dtype, GgmlType):
            scheme = f"GGUF {kind.name}"
            tensors[key] = GgmlWeight(name=key, shape=shape, scheme=scheme, parts=parts, kind=kind)
        else:
            tensors[key] = stored if shape == stored.shape else replace(stored, shape=shape)
    return tensors


def _logical_shape(checkpoint: Checkpoint, key: str) -> tuple[int, ...]:
    """Returns a tensor's shape in weights rather than in bytes.

    ComfyUI's converter reshapes a tensor whose rows are not whole blocks, and notes the original
    shape in the header.
    """
    stored = checkpoint.tensors[key]
    shape = stored.shape
    if isinstance(kind := stored.dtype, GgmlType):
        shape = (*shape[:-1], shape[-1] // kind.block_bytes * kind.elements)
    if (original := checkpoint.gguf_field(f"comfy.gguf.orig_shape.{key}")) is None:
        return shape
    is_shape = isinstance(original, tuple) and all(type(n) is int and n > 0 for n in original)
    if not is_shape or math.prod(original) != math.prod(shape):
        raise InputError(f"{stored.origin} notes a shape for {key} that does not fit it")
    return tuple(original)


@dataclass(frozen=True, eq=False, kw_only=True)
class GgmlWeight(PackableWeight):
    """A weight in one of GGUF's block types. Each block counts as a row."""

    kind: GgmlType

    @property
    def width(self) -> int:
        return self.kind.elements

    @property
    def output_kind(self) -> GgmlType:
        """The type that a changed weight is written in: its own if possible, or else Q8_0."""
        kind = self.kind if _can_encode(self.kind) else dtype_of(_Q8_0)
        assert isinstance(kind, GgmlType)
        return kind

    @property
    def type_name(self) -> str:
        return self.output_kind.name

    @property
    def can_round_stochastically(self) -> bool:
        return self.type_name in _FORMATS

    def output_specs(self) -> Sequence[TensorSpec]:
        (*rows, size_bytes), kind = self.stored_codes.shape, self.output_kind
        length = size_bytes // self.kind.block_bytes * self.kind.elements
        return [TensorSpec(kind, (*rows, length // kind.elements * kind.block_bytes))]

    def read(self, rows: range) -> QuantisedTile:
        size_bytes = self.kind.block_bytes
        span = range(rows.start * size_bytes, rows.stop * size_bytes)
        blocks = read_slice(self.stored_codes, span, axis=None).view(-1, size_bytes)
        if block_format := _FORMATS.get(self.kind.name):
            return _unpacked(blocks, block_format)
        return QuantisedTile(_LibraryGrid(self.kind, f"{self.origin}: {self.name}"), blocks)

    def pack(self, rows: range, grid: Grid, codes: torch.Tensor) -> Sequence[Slice]:
        blocks = _packed(grid, codes) if isinstance(grid, GgmlGrid) else codes
        start = rows.start * self.width // self.output_kind.elements * self.output_kind.block_bytes
        return [Slice(blocks, start, axis=None)]


@dataclass(frozen=True, eq=False, kw_only=True)
class GgmlGrid(ScaledGrid):
    """The grid of Q8_0 or of a Q4 or Q5 type, which takes new scales from every target.

    llama.cpp chooses codes before it rounds the scales and offsets to float16. To give the same
    bytes, a grid that was just fitted keeps them in float32 too, as `unrounded`.
    """

    block_format: _BlockFormat
    unrounded: tuple[torch.Tensor, torch.Tensor | None] | None = None

    @staticmethod
    def of(
        block_format: _BlockFormat, scales: torch.Tensor, offsets: torch.Tensor | None
    ) -> GgmlGrid:
        """Returns the grid of some blocks, whose float16 scales and offsets are (blocks, 1)."""
        _, bits, has_offset = block_format
        is_centred = bits < 8 and not has_offset
        return GgmlGrid(
            levels=IntegerLevels(-127, 127) if bits == 8 else IntegerLevels(0, 2**bits - 1),
            scales=scales,
            offsets=offsets,
            zero_points=torch.tensor([[2 ** (bits - 1)]]) if is_centred else None,
            block_format=block_format,
        )

    @staticmethod
    def holding(block_format: _BlockFormat, target: torch.Tensor) -> GgmlGrid:
        """Returns the grid whose ends are each block's extremes."""
        (_, bits, has_offset), offsets = block_format, None
        blocks = target.view(-1, 32)
        if bits == 8:  # magnitudes are in the same order as their bits, which compare faster
            peaks = blocks.abs().view(torch.int32).amax(1, keepdim=True)
            scales = peaks.view(torch.float32).div_(127)
        elif has_offset:
            offsets = blocks.amin(1, keepdim=True)
            scales = (blocks.amax(1, keepdim=True) - offsets) / blocks.new_tensor(2**bits - 1)
        else:  # the largest magnitude gets the lowest code, whatever its sign
            scales = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -(2 ** (bits - 1))
        stored_offsets = None if offsets is None else offsets.half().cpu()
        grid = GgmlGrid.of(block_format, scales.half().cpu(), stored_offsets)
        return replace(grid, unrounded=(scales, offsets))

    @property
    def name(self) -> str:
        return self.block_format.name

    def fitted_to(self, target: torch.Tensor) -> GgmlGrid:
        return GgmlGrid.holding(self.block_format, target)

    def refitted(self, scales: torch.Tensor, offsets: torch.Tensor | None = None) -> Self:
        return replace(super().refitted(scales, offsets), unrounded=None)

    def to_blocks(self, tile: torch.Tensor) -> torch.Tensor:
        return tile.reshape(-1, 1, 1, 32)  # the rows of a widened K-quant hold several blocks

    def from_blocks(self, blocks: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        return blocks.reshape(tuple(shape))

    def nearest(self, target: torch.Tensor) -> torch.Tensor:
        if not self.unrounded:
            return super().nearest(target)
        if self.block_format.bits == 8:
            return self._in_scales(target).round_().to(torch.int8)
        zero_point = 0 if self.zero_points is None else self.zero_points.item()
        whole = self._in_scales(target).add_(zero_point + 0.5).trunc_()
        return whole.clamp_(*self.levels.ends).to(torch.uint8)

    def steps(self, target: torch.Tensor) -> GridSteps:
        if not self.unrounded:
            return super().steps(target)
        if self.block_format.bits == 8:
            counts, codes_at = self.levels.steps(self._in_scales(target))
            return GridSteps(counts, lambda whole: QuantisedTile(self, codes_at(whole)))
        # With so few levels, steps are counted from the nearest value as it will be decoded.
        near, gaps = self.decode(self.nearest(target)), self.scales.to(target).abs()

        def settle(moves: torch.Tensor) -> QuantisedTile:
            low, high = near.amin(1, keepdim=True), near.amax(1, keepdim=True)
            values = moves.mul_(gaps).add_(near).clamp_(low, high)
            grid = self.fitted_to(values)
            return QuantisedTile(grid, grid.nearest(values))

        return GridSteps(((target - near) / gaps).nan_to_num_(0.0, 0.0, 0.0), settle)

    def _in_scales(self, target: torch.Tensor) -> torch.Tensor:
        """Returns the target less its unrounded offsets, over its unrounded scales."""
        assert self.unrounded
        (scales, offsets), blocks = self.unrounded, target.view(-1, 32)
        blocks = blocks if offsets is None else blocks - offsets
        return (blocks * scales.reciprocal().nan_to_num_(0.0, 0.0, 0.0)).view(target.shape)


def _unpacked(blocks: torch.Tensor, block_format: _BlockFormat) -> QuantisedTile:
    """Splits stored blocks, which are (blocks, bytes), into their grid and their codes."""
    _, bits, has_offset = block_format
    halves = blocks.view(torch.float16)
    grid = GgmlGrid.of(block_format, halves[:, :1], halves[:, 1:2] if has_offset else None)
    if bits == 8:
        return QuantisedTile(grid, blocks[:, 2:].view(torch.int8))
    # Codes i and i + 16 share a byte. The four bytes before those hold a Q5 type's fifth bits.
    codes = torch.cat([blocks[:, -16:] & 15, blocks[:, -16:] >> 4], 1)
    if bits == 5:
        fifths = blocks[:, -20:-16, None] >> torch.arange(8, dtype=torch.uint8)
        codes |= fifths.flatten(1) << 4 & 16
    return QuantisedTile(grid, codes)


def _packed(grid: GgmlGrid, codes: torch.Tensor) -> torch.Tensor:
    """Joins a grid and its codes into stored blocks, as `_unpacked` splits them."""
    bits, codes = grid.block_format.bits, codes.reshape(-1, 32).view(torch.uint8)
    fields = [
        t.contiguous().view(torch.uint8) for t in (grid.scales, grid.offsets) if t is not None
    ]
    if bits == 5:
        fifths = codes.view(-1, 4, 8) >> 4 << torch.arange(8, dtype=torch.uint8)
        fields.append(fifths.sum(2, dtype=torch.uint8))
    return torch.cat([*fields, codes if bits == 8 else codes[:, :16] & 15 | codes[:, 16:] << 4], 1)


@dataclass(frozen=True)
class _LibraryGrid(Grid):
    """The values of a type that only the gguf package knows. Its codes are whole stored blocks."""

    kind: GgmlType
    weight_label: str

    @property
    def name(self) -> str:
        return self.kind.name

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        kind = gguf.GGMLQuantizationType(self.kind.number)
        try:
            with numpy.errstate(all="ignore"):  # what is not finite is refused later, by name
                values = gguf.dequantize(codes.cpu().view(1, -1).numpy(), kind)
        except NotImplementedError:
            raise UnsupportedError(
                f"{self.weight_label} is {self.name}, which gguf cannot decode"
            ) from None
        return torch.from_numpy(values).view(len(codes), -1).to(codes.device)

    def fitted_to(self, target: torch.Tensor) -> Grid:
        if _can_encode(self.kind):
            return replace(self)  # a new grid, since `nearest` puts new scales into the blocks
        return GgmlGrid.holding(_FORMATS["Q8_0"], target)

    def nearest(self, target: torch.Tensor) -> torch.Tensor:
        return _encoded(target.cpu(), self.kind).to(target.device)


def _encoded(values: torch.Tensor, kind: GgmlType) -> torch.Tensor:
    with numpy.errstate(all="ignore"):
        stored = gguf.quantize(values.view(1, -1).numpy(), gguf.GGMLQuantizationType(kind.number))
    return torch.from_numpy(stored).view(-1, kind.block_bytes)


@cache
def _can_encode(kind: GgmlType) -> bool:
    with suppress(NotImplementedError):
        return _encoded(torch.ones(kind.elements, dtype=torch.float32), kind) is not None
    return False
