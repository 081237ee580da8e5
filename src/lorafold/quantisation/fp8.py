"""The codec for 8-bit floats: plain, or times a scale for the tensor, each row or each block."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from lorafold.deferred import torch
from lorafold.errors import InputError, UnsupportedError
from lorafold.quantisation.base import Found, PackableWeight
from lorafold.quantisation.comfy_markers import layer_formats
from lorafold.quantisation.grid import Grid, QuantisedTile
from lorafold.quantisation.levels import Float8Levels
from lorafold.quantisation.scaled_grid import ScaledGrid
from lorafold.quantisation.slices import Slice, read_slice
from lorafold.quantisation.unexplained import RelatedKeys, UnexplainedWeight
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.tensors import LazyTensor
from lorafold.wording import shape_text

_QUANT_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")
_SCALES = ("scale_weight", "weight_scale", "weight_scale_inv")
_OF_ACTIVATIONS = re.compile(
    r"(^|\.)(scaled_fp8|scale_input|comfy_quant|(\w+_proj_)?(input|activation)_scale(_ub)?"
    r"|output_scale|(q|k|v|kv|prob)_scale)$"
)
_USUAL_BLOCK = (128, 128)


@dataclass(frozen=True, eq=False, kw_only=True)
class Fp8Weight(PackableWeight):
    """A weight in 8-bit floats. Its parts are the codes, and the scales if it has any."""

    block: tuple[int, int] | None  # the rows and columns under each scale, if there are several

    @property
    def width(self) -> int:
        return super().width if self.block else 1  # without blocks, any elements can be a tile

    @property
    def tile_rows(self) -> int:
        return self.block[0] if self.block else 1

    @property
    def has_tensor_scale(self) -> bool:
        return len(self.parts) > 1 and not self.block

    @property
    def type_name(self) -> str:
        return self.stored_codes.dtype.name

    def read(self, rows: range) -> QuantisedTile:
        stored_codes, *stored_scales = self.parts.values()
        span = range(rows.start * self.width, rows.stop * self.width)
        codes = read_slice(stored_codes, span, axis=None).view(-1, self.width)
        scales = torch.ones(1, 1, dtype=torch.float32)
        if stored_scales:
            scales = read_slice(stored_scales[0], self._scale_span(rows), axis=None)
        grid = Fp8Grid(
            levels=Float8Levels(stored_codes.dtype),
            scales=scales.view(-1, self._blocks_across),
            block=self.block,
            is_scaled=bool(stored_scales),
        )
        return QuantisedTile(grid, codes)

    def pack(self, rows: range, grid: Grid, codes: torch.Tensor) -> Sequence[Slice]:
        assert isinstance(grid, Fp8Grid)
        scales = Slice(grid.scales, self._scale_span(rows).start, axis=None)
        return [Slice(codes, rows.start * self.width, axis=None), scales][: len(self.parts)]

    @property
    def _blocks_across(self) -> int:
        return -(-self.width // self.block[1]) if self.block else 1

    def _scale_span(self, rows: range) -> range:
        """Returns the flat indices of the scales of those rows."""
        if not self.block:
            return range(1)
        first, stop = rows.start // self.tile_rows, -(-rows.stop // self.tile_rows)
        return range(first * self._blocks_across, stop * self._blocks_across)


@dataclass(frozen=True, eq=False, kw_only=True)
class Fp8Grid(ScaledGrid):
    """A grid of 8-bit floats, whose scales only ever double, which keeps old values on it."""

    wider_dtype: ClassVar[str] = "bfloat16"
    is_scaled: bool  # if not, its one scale is 1 and is not stored

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return super().decode(codes) if self.is_scaled else self.levels.decode(codes)

    def positions(self, target: torch.Tensor) -> torch.Tensor:
        return super().positions(target) if self.is_scaled else target.clone()

    def fitted_to(self, target: torch.Tensor) -> Grid:
        (least, most), scales = self.extremes(target), self.scales.float()
        peaks, top, reach = torch.maximum(most, -least), self.levels.ends[1], self.levels.reach[1]
        is_void = (scales.abs() < 1e-30) & (peaks > 0)  # a block of zeros may have had any scale
        scales = torch.where(is_void, (peaks / top).log2_().ceil_().exp2_(), scales)
        doublings = (peaks / (scales.abs() * reach)).nan_to_num_(0.0).log2_().ceil_().clamp_min_(0)
        if not self.is_scaled and doublings.item():
            doublings.fill_(math.inf)
        return self.refitted(scales * doublings.exp2())

    def afresh(self, target: torch.Tensor, peak: float | None) -> Grid:
        """Returns the grid whose largest code stands for each block's largest magnitude."""
        if not self.is_scaled:
            return self.fitted_to(target)
        if peak is None:
            least, most = self.extremes(target)
            peaks = torch.maximum(most, -least)
        else:
            peaks = torch.full(self.scales.shape, peak)
        # Runtimes divide by a scale, and some give fused layers the largest of theirs.
        least_scale = max(torch.finfo(self.scales.dtype).smallest_normal, 2.0**-60)
        scales = (peaks / self.levels.ends[1]).masked_fill_(peaks == 0, least_scale)
        grid = self.refitted(scales)
        is_short = grid.scales.float() * self.levels.reach[1] < peaks  # as a coarse type may be
        return grid.fitted_to(target) if is_short.any() else grid


def find(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Found:
    """Finds the fp8 weights. One that comes with anything but a known scale is unexplained."""
    tensors = checkpoint.tensors
    candidates = {name: tensor for name, tensor in tensors.items() if _is_weight(name, tensor)}
    if not candidates:
        return Found()
    related, formats = RelatedKeys(tensors), layer_formats(checkpoint)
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
        else:
            weights.append(_weight(name, parts, settings.get("weight_block_size")))
    is_rotated = settings.get("transform_config")
    claims_config = settings.get("quant_method") in _QUANT_METHODS and not is_rotated
    return Found(weights, set(filter(_OF_ACTIVATIONS.search, tensors)), claims_config)


def _is_weight(name: str, tensor: LazyTensor) -> bool:
    is_code = tensor.dtype.name.startswith(("float8_e4", "float8_e5")) and tensor.count > 0
    is_part = _OF_ACTIVATIONS.search(name) or name.endswith((*_SCALES, "_data", "_qdata"))
    return is_code and not is_part


def _scale_names(weight: str) -> list[str]:
    if weight.endswith("weight"):
        return [weight.removesuffix("weight") + ending for ending in _SCALES]
    return [f"{weight}_{ending}" for ending in ("scale", "scale_inv", "weight_scale")]


def _may_change_codes(neighbour: str, weights: Mapping[str, LazyTensor]) -> bool:
    """Returns whether a tensor beside some codes might scale, shift or rotate them.

    In a model that was simply cast to fp8, a layer of a like name is a weight in its own right.
    """
    is_layer = neighbour in weights and neighbour.endswith(".weight")
    return not is_layer and not _OF_ACTIVATIONS.search(neighbour)


def _weight(name: str, parts: Mapping[str, LazyTensor], declared_block: object) -> LazyTensor:
    codes, *scales = parts.values()
    is_one = not scales or (scales[0].count == 1 and scales[0].dtype.is_float)
    block = None if is_one else _block(codes, scales[0], declared_block)
    if block and block[0] == 1 and scales[0].dtype.size_bytes == 1 and not declared_block:
        # MXFP8's scales have this shape both in row order and swizzled into tiles.
        return UnexplainedWeight.of(parts, codes.shape, "with MXFP8's scales")
    scheme = "scaled fp8" if scales else "fp8"
    return Fp8Weight(name=name, shape=codes.shape, scheme=scheme, parts=parts, block=block)


def _block(codes: LazyTensor, scale: LazyTensor, declared: object) -> tuple[int, int]:
    """Returns the rows and columns under each scale: as declared, the usual, or an even split."""
    if (
        len(codes.shape) < 2
        or not scale.dtype.is_float
        or (len(codes.shape) == 3 and len(scale.shape) == 3)
    ):
        raise UnsupportedError(
            f"{codes.origin}: {codes.name} is MXFP8 or stacked fp8, which is not decoded; "
            "merge into the 16-bit original"
        )
    height, width = codes.shape[0], codes.count // codes.shape[0]
    down, across = scale.shape[0], scale.count // scale.shape[0]
    options = [tuple(declared)] if isinstance(declared, list) else [_USUAL_BLOCK] * (down < height)
    if not height % down and not width % across and (not declared or down == height):
        options.append((height // down, width // across))
    for option in options:
        match option:
            case int(rows), int(columns) if min(rows, columns) > 0:
                if (-(-height // rows), -(-width // columns)) == (down, across):
                    return min(rows, height), min(columns, width)
    raise InputError(
        f"{scale.origin}: {scale.name} ({shape_text(scale.shape)}) does not tile {codes.name} "
        f"({shape_text(codes.shape)}); keep the model's config.json beside it"
    )
