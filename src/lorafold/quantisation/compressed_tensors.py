"""The codec for the integers of compressed-tensors, which llm-compressor writes and vLLM runs."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lorafold.deferred import torch
from lorafold.errors import InputError
from lorafold.quantisation import bit_packing
from lorafold.quantisation.act_order import ActOrderGrid, column_order
from lorafold.quantisation.base import Found, PackableWeight
from lorafold.quantisation.config_groups import IntegerScheme, integer_schemes
from lorafold.quantisation.grid import Grid, QuantisedTile
from lorafold.quantisation.levels import IntegerLevels
from lorafold.quantisation.slices import Slice, read_rows, read_slice, rows_slice
from lorafold.quantisation.unexplained import RelatedKeys, UnexplainedWeight
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.tensors import LazyTensor, stored_bytes
from lorafold.wording import shape_text

_ROLES = ("weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape")
_OF_ACTIVATIONS = re.compile(r"\.(input|output|q|k|v|kv)_((global_)?scale|zero_point)$")


@dataclass(frozen=True, eq=False, kw_only=True)
class CompressedIntWeight(PackableWeight):
    """A weight of signed integers, with scales and perhaps zero points.

    The codes are int8 (`int-quantized`), or are made unsigned and packed along each row into int32
    (`pack-quantized`). Zero points are stored in either way too, but are packed down each column.
    """

    bits: int
    block: tuple[int, int] | None  # the rows and columns under each scale, if there are several
    is_symmetric: bool

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def tile_rows(self) -> int:
        zero_points = self._part("weight_zero_point")
        if zero_points and _is_packed(zero_points):
            return bit_packing.codes_in_whole_words(self.bits)
        return self.block[0] if self.block else 1

    @property
    def has_tensor_scale(self) -> bool:
        return self.block is None

    def read(self, rows: range) -> QuantisedTile:
        stored_codes, stored_scales, *_ = self.parts.values()
        if not rows.start:
            self._require_stated_shape()
        codes = read_rows(stored_codes, rows)
        if _is_packed(stored_codes):
            codes = self._unpacked(codes, self.width)
        grid = ActOrderGrid(
            levels=IntegerLevels(-(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1),
            scales=self._read_blocks(stored_scales, rows),
            zero_points=self._read_zero_points(rows),
            block=self.block,
            order=self.block and column_order(self._part("weight_g_idx"), self.block[1]),
        )
        return QuantisedTile(grid, codes)

    def pack(self, rows: range, grid: Grid, codes: torch.Tensor) -> Sequence[Slice | None]:
        assert isinstance(grid, ActOrderGrid)
        first = self._block_rows(rows).start
        slices: list[Slice | None] = [
            rows_slice(self._packed(codes) if _is_packed(self.stored_codes) else codes, rows.start),
            rows_slice(grid.scales, first),
        ]
        if grid.zero_points is not None and (stored := self._part("weight_zero_point")):
            zero_points = grid.zero_points
            if _is_packed(stored):
                zero_points = self._packed(zero_points.T).T
                first = bit_packing.words_for(first, self.bits)
            slices.append(rows_slice(zero_points, first))
        return slices + [None] * (len(self.parts) - len(slices))

    def _part(self, role: str) -> LazyTensor | None:
        return self.parts.get(self.found_as.removesuffix("weight") + role)

    def _unpacked(self, words: torch.Tensor, count: int) -> torch.Tensor:
        return bit_packing.centred(bit_packing.unpack_bits(words, self.bits, count), self.bits)

    def _packed(self, codes: torch.Tensor) -> torch.Tensor:
        unsigned = bit_packing.uncentred(codes, self.bits)
        return bit_packing.pack_bits(unsigned, self.bits, torch.int32)

    def _block_rows(self, rows: range) -> range:
        """Returns the rows of scales that belong to those rows of the weight."""
        if not self.block:
            return range(1)
        return range(rows.start // self.block[0], -(-rows.stop // self.block[0]))

    def _read_blocks(self, part: LazyTensor, rows: range) -> torch.Tensor:
        """Reads a part that has one number for each block."""
        across, down = -(-self.width // self.block[1]) if self.block else 1, self._block_rows(rows)
        span = range(down.start * across, down.stop * across)
        return read_slice(part, span, axis=None).view(-1, across)

    def _read_zero_points(self, rows: range) -> torch.Tensor | None:
        if not (stored := self._part("weight_zero_point")):
            return None
        if _is_packed(stored):
            span = range(*(bit_packing.words_for(n, self.bits) for n in (rows.start, rows.stop)))
            zero_points = self._unpacked(read_rows(stored, span).T, len(rows)).T.contiguous()
        else:
            zero_points = self._read_blocks(stored, rows)
        if self.is_symmetric and zero_points.any():  # early releases saved these as zeros
            raise InputError(
                f"{stored.origin}: {stored.name} is not zero, but the config calls the weight "
                "symmetric; keep the model's own config.json beside it"
            )
        return None if self.is_symmetric else zero_points

    def _require_stated_shape(self) -> None:
        if (stated := self._part("weight_shape")) and _read_shape(stated) != self.shape:
            raise InputError(
                f"{stated.origin}: {stated.name} is not {shape_text(self.shape)}, as it is for the "
                "same layer in other blocks; download the model again"
            )


def find(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Found:
    """Finds the integer weights of a model whose config names compressed-tensors."""
    if settings.get("quant_method") not in ("compressed-tensors", "compressed_tensors", "sparseml"):
        return Found()
    tensors, schemes = checkpoint.tensors, integer_schemes(settings)
    related = RelatedKeys(tensors)
    shapes: dict[object, tuple[int, ...]] = {}  # read once for all the layers that are alike
    weights: list[LazyTensor] = []
    for layer, key in _layers(tensors):
        keys = (key, *(f"{layer}.{role}" for role in _ROLES))
        parts = {own: tensors[own] for own in keys if own in tensors}
        shape = tensors[key].shape
        if stated := parts.get(f"{layer}.weight_shape"):
            kind = re.sub(r"\d+", "", layer), *(part.shape for part in parts.values())
            shape = shapes[kind] = shapes.get(kind) or _read_shape(stated)
        beside = related.of(name := f"{layer}.weight")
        if strays := [n for n in beside if n not in parts and not _OF_ACTIVATIONS.search(n)]:
            cause, scheme = f"beside {strays[0]}", "compressed-tensors in an unknown scheme"
            weights.append(
                UnexplainedWeight(name=name, shape=shape, scheme=scheme, parts=parts, cause=cause)
            )
        else:
            weights.append(_weight(layer, shape, parts, schemes))
    companions = set(filter(_OF_ACTIVATIONS.search, tensors))
    return Found(weights, companions, claims_config=True)


def _layers(tensors: Mapping[str, LazyTensor]) -> Iterator[tuple[str, str]]:
    """Yields each layer that has integer codes and scales, with the key of its codes."""
    for key, tensor in tensors.items():
        layer, _, role = key.rpartition(".")
        is_codes = (role, tensor.dtype.name) in (("weight_packed", "int32"), ("weight", "int8"))
        if is_codes and tensor.count and f"{layer}.weight_scale" in tensors:
            yield layer, key


def _weight(
    layer: str,
    shape: tuple[int, ...],
    parts: Mapping[str, LazyTensor],
    schemes: Sequence[IntegerScheme],
) -> CompressedIntWeight:
    """Returns the weight in the scheme that targets it most closely, of those that it fits."""
    fitting = [scheme for scheme in schemes if _fits(layer, shape, parts, scheme)]
    codes = next(iter(parts.values()))
    if len(fitting) > 1:
        distances = {scheme: scheme.distance_to(layer, codes.origin) for scheme in fitting}
        fitting = [scheme for scheme in fitting if distances[scheme] == min(distances.values())]
    chosen = {(scheme.bits, scheme.block(shape), scheme.is_symmetric) for scheme in fitting}
    if len(chosen) != 1:
        raise InputError(
            f"{codes.origin}: {codes.name} and the tensors beside it fit "
            f"{'several' if chosen else 'none'} of the config_groups in config.json; keep the "
            "model's own config beside it, or merge into the 16-bit original"
        )
    bits, block, is_symmetric = chosen.pop()
    return CompressedIntWeight(
        name=f"{layer}.weight",
        shape=shape,
        scheme=f"compressed-tensors int{bits}",
        parts=parts,
        bits=bits,
        block=block,
        is_symmetric=is_symmetric,
    )


def _fits(
    layer: str, shape: tuple[int, ...], parts: Mapping[str, LazyTensor], scheme: IntegerScheme
) -> bool:
    """Returns whether the stored tensors have the types and shapes that a scheme gives them."""
    codes, scales, *_ = parts.values()
    if len(shape) < 2 or not (scales.dtype.is_float and scales.dtype.size_bytes > 1):
        return False
    height, width, block = math.prod(shape[:-1]), shape[-1], scheme.block(shape)
    length = bit_packing.words_for(width, scheme.bits) if _is_packed(codes) else width
    if codes.shape != (*shape[:-1], length) or (block and block[0] > 1 and len(shape) > 2):
        return False
    down, across = (-(-height // block[0]), -(-width // block[1])) if block else (1, 1)
    if scales.count != down * across or (across > 1 and scales.shape[-1] != across):
        return False
    if (g_idx := parts.get(f"{layer}.weight_g_idx")) and g_idx.shape != (width,):
        return False
    if not (zero_points := parts.get(f"{layer}.weight_zero_point")):
        return scheme.is_symmetric
    if not _is_packed(zero_points):
        return zero_points.shape == scales.shape and zero_points.dtype.name == "int8"
    packed_shape = bit_packing.words_for(height, scheme.bits), across
    return down == height and zero_points.shape == packed_shape


def _is_packed(part: LazyTensor) -> bool:
    return part.dtype.name == "int32"


def _read_shape(stated: LazyTensor) -> tuple[int, ...]:
    """Reads a `weight_shape` without importing torch."""
    letter = {"int64": "q", "int32": "i"}.get(stated.dtype.name)
    if not letter or stated.count > 8:
        raise InputError(f"{stated.origin}: {stated.name} is not a shape; download the model again")
    return struct.unpack(f"<{stated.count}{letter}", stored_bytes(stated))
