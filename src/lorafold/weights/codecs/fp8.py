"""8-bit floats: as they stand, or times a scale for the tensor, each row, or each block."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.errors import InputError, OutputError, UnsupportedError
from lorafold.storage.dtypes import FLOAT32
from lorafold.storage.tensors import Spec, Stored
from lorafold.weights.codecs.base import (
    Decoded,
    Encoded,
    Encoder,
    Found,
    ScaleTooSmallError,
    at_random,
    stretch,
)
from lorafold.weights.models import Model
from lorafold.weights.rounding import spacing
from lorafold.wording import shape_text

METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")

_SCALES = ("scale_weight", "weight_scale", "weight_scale_inv")
_OF_ACTIVATIONS = re.compile(
    r"(^|\.)(scaled_fp8|scale_input|input_scale(_ub)?|activation_scale|comfy_quant|[kv]_scale)$"
)
_USUAL_BLOCK = (128, 128)


@dataclass(frozen=True, eq=False)
class Fp8(Decoded):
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
        values = stretch(self.parts[1], span.start, span.stop).float()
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
        values = _widened(stretch(self.parts[0], elements.start, elements.stop))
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
        self.specs = [Spec(part.dtype, part.shape) for part in weight.parts]
        self.is_one_task = len(weight.parts) > 1 and not weight.block

    def offsets(self, start: int) -> Sequence[int]:
        first = self._weight.scale_span(range(start, start)).start
        return [start, *(first * spec.dtype.size_bytes for spec in self.specs[1:])]

    def encode(
        self,
        values: torch.Tensor,
        start: int,
        chance: torch.Generator | None,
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
        if chance:
            gaps = spacing(steps, kind)
            steps = at_random(steps.div_(gaps), chance).mul_(gaps)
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
    found, tensors = Found(), model.weights
    for name, codes in tensors.items():
        is_code = codes.dtype.name.startswith(("float8_e4", "float8_e5")) and codes.count
        if not is_code or _OF_ACTIVATIONS.search(name) or name.endswith((*_SCALES, "_data")):
            continue
        stem = name.removesuffix("weight") if name.endswith("weight") else f"{name}_"
        own = _SCALES if name.endswith("weight") else ("scale", "scale_inv")
        scales = [tensors[stem + ending] for ending in own if stem + ending in tensors][:1]
        is_one = not scales or (scales[0].count == 1 and scales[0].dtype.is_float)
        block = None if is_one else _block(codes, scales[0], model)
        scheme = "scaled fp8" if scales else "fp8"
        found.weights[name] = Fp8(
            FLOAT32, codes.shape, name, codes.origin, scheme, (codes, *scales), block
        )
        found.companions |= {
            stem + ending for ending in own if scales and tensors.get(stem + ending) is scales[0]
        }
    if found.weights:
        found.companions |= set(filter(_OF_ACTIVATIONS.search, tensors))
        _refuse_unknown_scales(found, tensors)
    return found


def _refuse_unknown_scales(found: Found, tensors: Mapping[str, Stored]) -> None:
    """Codes whose scale has another name would pass for a plain cast."""
    for name, tensor in tensors.items():
        module, _, last = name.rpartition(".")
        codes = found.weights.get(f"{module}.weight")
        if codes and len(codes.parts) == 1 and "scale" in last and name not in found.companions:
            raise UnsupportedError(
                f"{tensor.origin} has {name} beside the fp8 {codes.name}, in a scheme that is not "
                "known; merge into the 16-bit original"
            )


def _block(codes: Stored, scale: Stored, model: Model) -> tuple[int, int]:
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
    settings = model.setting("quantization_config")
    declared = settings.get("weight_block_size") if isinstance(settings, dict) else None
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
