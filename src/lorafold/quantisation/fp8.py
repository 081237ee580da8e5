"""8-bit floats: as they stand, or times a scale for the tensor, each row, or each block."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.errors import InputError, OutputError, UnsupportedError
from lorafold.models.model import QUANTISATION, Model
from lorafold.quantisation.base import (
    Encoded,
    Encoder,
    Found,
    QuantisedWeight,
    ScaleTooSmallError,
    at_random,
    read_range,
)
from lorafold.quantisation.comfy_markers import layer_formats
from lorafold.quantisation.rounding import spacing
from lorafold.quantisation.unexplained import Neighbours, Unexplained
from lorafold.storage.dtypes import FLOAT32
from lorafold.storage.tensors import LazyTensor, TensorSpec
from lorafold.wording import shape_text

METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")

_SCALES = ("scale_weight", "weight_scale", "weight_scale_inv")
_OF_ACTIVATIONS = re.compile(
    r"(^|\.)(scaled_fp8|scale_input|comfy_quant|(\w+_proj_)?(input|activation)_scale(_ub)?"
    r"|output_scale|(q|k|v|kv|prob)_scale)$"
)
_USUAL_BLOCK = (128, 128)


@dataclass(frozen=True, eq=False)
class Fp8(QuantisedWeight):
    block: tuple[int, int] | None = None  # the rows and columns under a scale, unless it is one

    @property
    def width(self) -> int:
        return self.count // self.shape[0]

    @property
    def unit(self) -> int:
        return self.block[0] * self.width if self.block else 1

    def scale_span(self, elements: range) -> range:
        if not self.block:
            return range(1)
        across = -(-self.width // self.block[1])
        return range(elements.start // self.unit * across, -(-elements.stop // self.unit) * across)

    def scales(self, elements: range) -> torch.Tensor:
        """Those of whole units: (units, 1, blocks across, 1)."""
        span = self.scale_span(elements)
        values = read_range(self.parts[1], span.start, span.stop).float()
        return values.view(-(-len(elements) // self.unit) if self.block else 1, 1, -1, 1)

    def in_blocks(self, flat: torch.Tensor) -> torch.Tensor:
        """(units, rows, blocks across, columns), padded at the edges."""
        if not self.block:
            return flat.view(1, 1, 1, -1)
        (height, length), rows = self.block, flat.view(-1, self.width)
        if any(padding := (0, -self.width % length, 0, -len(rows) % height)):
            rows = torch.nn.functional.pad(rows, padding)
        return rows.view(-1, height, rows.shape[1] // length, length)

    def flattened(self, blocks: torch.Tensor, count: int) -> torch.Tensor:
        if blocks.numel() == count:
            return blocks.view(-1)
        return blocks.flatten(2).flatten(0, 1)[: count // self.width, : self.width].reshape(-1)

    def decode(self, elements: range) -> torch.Tensor:
        values = _widened(read_range(self.parts[0], elements.start, elements.stop))
        if len(self.parts) == 1:
            return values
        return self.flattened(self.in_blocks(values).mul_(self.scales(elements)), len(elements))

    def encoder(self) -> Encoder:
        return _Encoder(self)


def _widened(codes: torch.Tensor) -> torch.Tensor:
    """Through a table, which takes a quarter of the time of torch's own cast."""
    every_code = torch.arange(256, dtype=torch.uint8, device=codes.device).view(codes.dtype)
    return every_code.float().index_select(0, codes.view(torch.uint8).int())


class _Encoder(Encoder):
    """A scale that no longer fits is doubled, which leaves every old value on the new grid."""

    def __init__(self, weight: Fp8) -> None:
        self._weight, self.name, self.unit = weight, weight.parts[0].dtype.name, weight.unit
        self.specs = [TensorSpec(part.dtype, part.shape) for part in weight.parts]
        self.is_one_task = len(weight.parts) > 1 and not weight.block

    def offsets(self, start: int) -> Sequence[int]:
        first = self._weight.scale_span(range(start, start)).start
        return [start, *(first * spec.dtype.size_bytes for spec in self.specs[1:])]

    def encode(
        self,
        values: torch.Tensor,
        start: int,
        generator: torch.Generator | None,
        decode: bool,
        doublings: int,
    ) -> Encoded:
        weight, kind = self._weight, torch.finfo(self.specs[0].dtype.native)
        limit = kind.max + 2 ** math.floor(math.log2(kind.max)) * kind.eps / 2  # rounds to the top
        blocks, scales = weight.in_blocks(values), values.new_ones(1, 1, 1, 1)
        peaks = torch.maximum(blocks.amax((1, 3), keepdim=True), -blocks.amin((1, 3), keepdim=True))
        if len(weight.parts) > 1:
            scales = weight.scales(range(start, start + len(values))).to(values) * 2.0**doublings
            if weight.block:  # a block of zeros has a scale that says nothing
                is_void = (scales.abs() < 1e-30) & (peaks > 0)
                scales = torch.where(is_void, (peaks / kind.max).log2_().ceil_().exp2_(), scales)
        needed = (peaks / (scales.abs() * limit)).nan_to_num_(0.0).log2_().ceil_().clamp_min_(0)
        if weight.block:
            scales = scales * needed.exp2()
        elif needed.item() > (200 if len(weight.parts) > 1 else 0):
            raise OutputError(f"{weight.name} overflows {self.name}; use --dtype bfloat16")
        elif needed.item():
            raise ScaleTooSmallError(int(needed.item()))
        steps = weight.flattened(blocks / scales.masked_fill(scales == 0, 1.0), len(values))
        if generator:
            gaps = spacing(steps, kind)
            steps = at_random(steps.div_(gaps), generator).mul_(gaps)
        codes = steps.clamp_(-kind.max, kind.max).to(self.specs[0].dtype.native)
        own = [
            scales.flatten().to(s.dtype.native) if weight.block or not start else None
            for s in self.specs[1:]
        ]
        shown = (
            weight.flattened(weight.in_blocks(codes.float()) * scales, len(values))
            if decode
            else None
        )
        return Encoded([codes, *own], shown)


def find(model: Model) -> Found:
    """Finds the fp8 weights. One that comes with anything but a known scale is `Unexplained`."""
    found, tensors = Found(), model.weights
    weights = {name: tensor for name, tensor in tensors.items() if _is_weight(name, tensor)}
    if not weights:
        return found
    neighbours, formats = Neighbours(tensors), layer_formats(model)
    for name, codes in weights.items():
        scale_names = [scale for scale in _scale_names(name) if scale in tensors][:1]
        parts = (codes, *(tensors[scale] for scale in scale_names))
        beside = neighbours.of(name) if len(codes.shape) > 1 else []
        strays = [n for n in beside if n not in scale_names and _may_change_codes(n, weights)]
        if formats.get(name, codes.dtype.name) != codes.dtype.name:
            found.weights[name] = Unexplained.of(parts, codes.shape, f"marked as {formats[name]}")
        elif strays:
            found.weights[name] = Unexplained.of(parts, codes.shape, f"beside {strays[0]}")
        else:
            found.weights[name] = _weight(name, parts, model)
        found.companions.update(scale_names)
    found.companions |= set(filter(_OF_ACTIVATIONS.search, tensors))
    return found


def _is_weight(name: str, tensor: LazyTensor) -> bool:
    is_code = tensor.dtype.name.startswith(("float8_e4", "float8_e5")) and tensor.count > 0
    is_part = _OF_ACTIVATIONS.search(name) or name.endswith((*_SCALES, "_data", "_qdata"))
    return is_code and not is_part


def _scale_names(weight: str) -> list[str]:
    if weight.endswith("weight"):
        return [weight.removesuffix("weight") + ending for ending in _SCALES]
    return [f"{weight}_{ending}" for ending in ("scale", "scale_inv", "weight_scale")]


def _may_change_codes(neighbour: str, weights: Mapping[str, LazyTensor]) -> bool:
    """In a model that was simply cast, a layer of a like name is a weight in its own right."""
    is_layer = neighbour in weights and neighbour.endswith(".weight")
    return not is_layer and not _OF_ACTIVATIONS.search(neighbour)


def _weight(name: str, parts: tuple[LazyTensor, ...], model: Model) -> QuantisedWeight:
    codes, *scales = parts
    is_one = not scales or (scales[0].count == 1 and scales[0].dtype.is_float)
    block = None if is_one else _block(codes, scales[0], model)
    if block and block[0] == 1 and scales[0].dtype.size_bytes == 1 and not _declared_block(model):
        # MXFP8's scales have this shape both in row order and swizzled into tiles.
        return Unexplained.of(parts, codes.shape, "with MXFP8's scales")
    scheme = "scaled fp8" if scales else "fp8"
    return Fp8(FLOAT32, codes.shape, name, codes.origin, scheme, parts, block)


def _declared_block(model: Model) -> object:
    settings = model.setting(QUANTISATION)
    return settings.get("weight_block_size") if isinstance(settings, dict) else None


def _block(codes: LazyTensor, scale: LazyTensor, model: Model) -> tuple[int, int]:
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
    declared = _declared_block(model)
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
