"""The codec for MXFP4, as gpt-oss, compressed-tensors and modelopt store it.

A code is a 4-bit float, and each 32 inputs share a power of two, stored as its exponent plus 127.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

from lorafold.deferred import torch
from lorafold.quantisation.base import Found, QuantisedWeight
from lorafold.quantisation.block_floats import (
    BlockFormat,
    BlockWeight,
    Float4Grid,
    block_weight,
    scales_misfit,
)
from lorafold.quantisation.levels import Float4Levels
from lorafold.quantisation.scaled_grid import ScaledGrid
from lorafold.quantisation.transposed import TransposedStack
from lorafold.quantisation.unexplained import activation_keys, unless_beside_strays
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.dtypes import DTYPES
from lorafold.storage.tensors import LazyTensor

_QUANT_METHODS = ("mxfp4", "compressed-tensors", "modelopt")
_BIAS = 127  # of an exponent, which is as far as one reaches on either side


class Mxfp4Grid(Float4Grid):
    """A grid of 4-bit floats whose scales are powers of two."""

    def refitted(self, scales: torch.Tensor, offsets: torch.Tensor | None = None) -> Self:
        # The powers on either side are equally near at 1.5 times the lower one.
        exponents = (scales.cpu().double().clamp_min(0) / 0.75).log2_().floor_().clamp_min_(-_BIAS)
        return replace(self, scales=exponents.exp2_().float().reshape(self.scales.shape))

    def _scales_for(self, peaks: torch.Tensor) -> torch.Tensor:
        return (peaks / self.levels.reach[1]).log2_().ceil_().exp2_()


class Mxfp4(BlockFormat):
    """The format of 4-bit floats under a power of two for each 32."""

    name = "MXFP4"
    block_size = 32

    def grid(self, scale_bytes: torch.Tensor, block: tuple[int, int]) -> ScaledGrid:
        scales = scale_bytes.view(DTYPES["float8_e8m0fnu"].native).float()
        return Mxfp4Grid(levels=Float4Levels(), scales=scales, block=block)

    def scale_bytes(self, grid: ScaledGrid) -> torch.Tensor:
        return (grid.scales.view(torch.int32) >> 23).to(torch.uint8)  # a float32's own exponent


def find(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Found:
    """Finds gpt-oss's stacks of experts, and the other libraries' linear layers."""
    tensors, method = checkpoint.tensors, settings.get("quant_method")
    # Unless the config is modelopt's, nothing says what bytes under the weight's own key mean.
    endings = (".weight_packed", ".weight") if method == "modelopt" else (".weight_packed",)
    weights = [*_stacks(tensors), *_layers(tensors, endings)]
    if not weights:
        return Found()
    weights = unless_beside_strays(weights, tensors)
    return Found(weights, activation_keys(tensors), method in _QUANT_METHODS)


def _stacks(tensors: Mapping[str, LazyTensor]) -> Iterator[QuantisedWeight]:
    """Yields the stacks, which are stored (experts, out, in) and loaded (experts, in, out)."""
    for key, codes in tensors.items():
        name = key.removesuffix("_blocks")
        scales = tensors.get(f"{name}_scales")
        if not key.endswith("_proj_blocks") or codes.dtype.name != "uint8" or not scales:
            continue
        parts = {key: codes, f"{name}_scales": scales}
        is_shaped = codes.shape == (*scales.shape, 16) and len(scales.shape) == 3 and codes.count
        if not is_shaped or not _holds_exponents(scales):
            raise scales_misfit(parts, Mxfp4())
        shape = (*scales.shape[:2], 2 * math.prod(codes.shape[2:]))
        stored = BlockWeight(name=name, shape=shape, scheme="MXFP4", parts=parts, format=Mxfp4())
        yield TransposedStack.of(stored)


def _layers(tensors: Mapping[str, LazyTensor], endings: tuple[str, ...]) -> Iterator[BlockWeight]:
    for key, codes in tensors.items():
        if not key.endswith(endings) or codes.dtype.name != "uint8":
            continue
        name = key.removesuffix("_packed")
        scales = tensors.get(f"{name}_scale")
        if not scales or not _holds_exponents(scales):
            continue
        if weight := block_weight(name, {key: codes, f"{name}_scale": scales}, Mxfp4()):
            yield weight


def _holds_exponents(scales: LazyTensor) -> bool:
    return scales.dtype.name in ("uint8", "float8_e8m0fnu")
