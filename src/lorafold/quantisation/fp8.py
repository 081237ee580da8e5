"""The codec for 8-bit floats: plain, or times a scale for the tensor, each row or each block."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lorafold.deferred import torch
from lorafold.quantisation.base import Found, PackableWeight
from lorafold.quantisation.block_floats import BlockFormat, block_weight
from lorafold.quantisation.comfy_markers import layer_formats
from lorafold.quantisation.fp8_blocks import block_of
from lorafold.quantisation.fp8_grid import Fp8Grid
from lorafold.quantisation.fp8_quick import FP8_BITS
from lorafold.quantisation.grid import Grid, QuantisedTile
from lorafold.quantisation.levels import Float8Levels
from lorafold.quantisation.scaled_grid import ScaledGrid
from lorafold.quantisation.slices import Slice, read_slice
from lorafold.quantisation.unexplained import RelatedKeys, UnexplainedWeight, is_of_activations
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.dtypes import DTYPES, DType
from lorafold.storage.tensors import LazyTensor

_QUANT_METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "compressed-tensors", "modelopt")
_SCALES = ("scale_weight", "weight_scale", "weight_scale_inv")
_MARKERS = ("scaled_fp8", "comfy_quant")


@dataclass(frozen=True, eq=False, kw_only=True)
class Fp8Weight(PackableWeight):
    """A weight in 8-bit floats. Its parts are the codes, and the scales if it has any."""

    block: tuple[int, int] | None  # the rows and columns under each scale, if there are several
    is_stack: bool = False  # whether it is a stack of matrices, each with blocks of its own

    @property
    def width(self) -> int:
        if not self.block:
            return 1  # any elements can be a tile
        return self.shape[-1] if self.is_stack else super().width

    @property
    def tile_rows(self) -> int:
        return self._ragged_height or (self.block[0] if self.block else 1)

    @property
    def has_tensor_scale(self) -> bool:
        return len(self.parts) > 1 and not self.block

    @property
    def is_quick(self) -> bool:
        return self.type_name in FP8_BITS

    @property
    def type_name(self) -> str:
        return self.stored_codes.dtype.name

    def read(self, rows: range) -> QuantisedTile:
        span = range(rows.start * self.width, rows.stop * self.width)
        codes = read_slice(self.stored_codes, span, axis=None).view(-1, self.width)
        return QuantisedTile(self._grid(rows) if self.block else self._only_grid, codes)

    @cached_property
    def _only_grid(self) -> Fp8Grid:
        """The grid of every tile, for a weight that has at most one scale."""
        return self._grid(range(1))

    def _grid(self, rows: range) -> Fp8Grid:
        stored_codes, *stored_scales = self.parts.values()
        scales = torch.ones(1, 1, dtype=torch.float32)
        if stored_scales:
            scales = read_slice(stored_scales[0], self._scale_span(rows), axis=None)
        if scales.dtype == torch.uint8:
            scales = scales.view(DTYPES["float8_e8m0fnu"].native)
        return Fp8Grid(
            levels=Float8Levels(stored_codes.dtype),
            scales=scales.view(-1, self._blocks_across),
            block=self.block,
            is_scaled=bool(stored_scales),
            ragged_height=self._ragged_height,
        )

    def pack(self, rows: range, grid: Grid, codes: torch.Tensor) -> Sequence[Slice]:
        assert isinstance(grid, Fp8Grid)
        _, *stored_scales = self.parts.values()
        start = self._scale_span(rows).start
        scales = [Slice(grid.scales.view(s.dtype.native), start, axis=None) for s in stored_scales]
        return [Slice(codes, rows.start * self.width, axis=None), *scales]

    @property
    def _ragged_height(self) -> int:
        """The rows of each matrix in a stack whose last blocks are cut short, or else 0."""
        is_ragged = self.block and self.is_stack and self.shape[1] % self.block[0]
        return self.shape[1] if is_ragged else 0

    @property
    def _blocks_across(self) -> int:
        return -(-self.width // self.block[1]) if self.block else 1

    def _scale_span(self, rows: range) -> range:
        """Returns the flat indices of the scales of those rows."""
        if not self.block:
            return range(1)
        first, stop = rows.start // self.tile_rows, -(-rows.stop // self.tile_rows)
        per_tile = -(-self.tile_rows // self.block[0]) * self._blocks_across
        return range(first * per_tile, stop * per_tile)


@dataclass(frozen=True)
class Mxfp8(BlockFormat):
    """The format of 8-bit floats under a power of two for each 32."""

    name = "MXFP8"
    block_size = 32
    codes_per_byte = 1

    dtype: DType = DTYPES["float8_e4m3fn"]

    def grid(self, scale_bytes: torch.Tensor, block: tuple[int, int]) -> ScaledGrid:
        scales = scale_bytes.view(DTYPES["float8_e8m0fnu"].native)
        return Fp8Grid(levels=Float8Levels(self.dtype), scales=scales, block=block, is_scaled=True)

    def scale_bytes(self, grid: ScaledGrid) -> torch.Tensor:
        return grid.scales.view(torch.uint8)


def find(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Found:
    """Finds the fp8 weights. One that comes with anything but a known scale is unexplained."""
    tensors = checkpoint.tensors
    candidates = {name: tensor for name, tensor in tensors.items() if _is_weight(name, tensor)}
    if not candidates:
        return Found()
    related, formats = RelatedKeys(tensors), layer_formats(checkpoint)
    claims_config = settings.get("quant_method") in _QUANT_METHODS
    weights: list[LazyTensor] = []
    for name, codes in candidates.items():
        scale_names = [scale for scale in _scale_names(name) if scale in tensors][:1]
        parts = {key: tensors[key] for key in (name, *scale_names)}
        beside = related.of(name) if len(codes.shape) > 1 else []
        strays = [n for n in beside if n not in scale_names and _may_change_codes(n, candidates)]
        if formats.get(name, codes.dtype.name) != codes.dtype.name:
            weights.append(UnexplainedWeight.of(parts, codes.shape, f"marked as {formats[name]}"))
        elif strays:
            weights.append(UnexplainedWeight.of(parts, codes.shape, f"beside {strays[0]}"))
        elif settings.get("quant_method") and not claims_config:
            weights.append(UnexplainedWeight.of(parts, codes.shape, "under another method"))
        else:
            weights.append(_weight(name, parts, settings))
    return Found(weights, set(filter(_is_companion, tensors)), claims_config)


def _is_companion(key: str) -> bool:
    return is_of_activations(key) or key.rpartition(".")[2] in _MARKERS


def _is_weight(name: str, tensor: LazyTensor) -> bool:
    is_code = tensor.dtype.name.startswith(("float8_e4", "float8_e5")) and tensor.count > 0
    return is_code and not (_is_companion(name) or name.endswith((*_SCALES, "_data", "_qdata")))


def _scale_names(weight: str) -> list[str]:
    if weight.endswith("weight"):
        return [weight.removesuffix("weight") + ending for ending in _SCALES]
    return [f"{weight}_{ending}" for ending in ("scale", "scale_inv", "weight_scale")]


def _may_change_codes(neighbour: str, weights: Mapping[str, LazyTensor]) -> bool:
    """Returns whether a tensor beside some codes might scale, shift or rotate them.

    In a model that was simply cast to fp8, a layer of a like name is a weight in its own right.
    """
    is_layer = neighbour in weights and neighbour.endswith(".weight")
    return not is_layer and not _is_companion(neighbour)


def _weight(name: str, parts: Mapping[str, LazyTensor], settings: Mapping[str, Any]) -> LazyTensor:
    codes, *scales = parts.values()
    scheme = "scaled fp8" if scales else "fp8"
    if not scales or (scales[0].count == 1 and scales[0].dtype.is_float):
        return Fp8Weight(name=name, shape=codes.shape, scheme=scheme, parts=parts, block=None)
    scale = scales[0]
    are_powers = scale.dtype.name in ("uint8", "float8_e8m0fnu")
    if len(codes.shape) < 2 or not scale.count or not (scale.dtype.is_float or are_powers):
        return UnexplainedWeight.of(parts, codes.shape, f"beside {scale.name}")
    # MXFP8's scales have one shape in row order and swizzled. Only a config shows the first.
    if not settings and not scale.dtype.is_float:
        return UnexplainedWeight.of(parts, codes.shape, "with MXFP8's scales")
    if are_powers and settings and (weight := block_weight(name, parts, Mxfp8(codes.dtype))):
        return weight
    is_stack = len(codes.shape) == 3 and (len(scale.shape) == 3 or "experts" in name)
    if not (block := block_of(codes, scale, is_stack, settings)):
        return UnexplainedWeight.of(parts, codes.shape, "with scales that fit either axis")
    if block[0] == 1 and scale.dtype.size_bytes == 1 and not settings.get("weight_block_size"):
        return UnexplainedWeight.of(parts, codes.shape, "with MXFP8's scales")
    return Fp8Weight(
        name=name, shape=codes.shape, scheme=scheme, parts=parts, block=block, is_stack=is_stack
    )
