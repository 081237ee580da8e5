"""The codec for NVFP4, as modelopt and compressed-tensors store it.

A code is a 4-bit float. Each 16 inputs share an 8-bit float scale, and all share a tensor's scale.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from lorafold.deferred import torch
from lorafold.quantisation.base import Found, QuantisedWeight
from lorafold.quantisation.block_floats import (
    BlockFormat,
    BlockWeight,
    Float4Grid,
    block_weight,
    doublings_for,
)
from lorafold.quantisation.comfy_markers import leaves_layout_open
from lorafold.quantisation.grid import Grid
from lorafold.quantisation.levels import Float4Levels
from lorafold.quantisation.scaled_grid import ScaledGrid
from lorafold.quantisation.slices import Slice
from lorafold.quantisation.unexplained import (
    UnexplainedWeight,
    activation_keys,
    unless_beside_strays,
)
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.sources import in_memory
from lorafold.storage.tensors import CHUNK_ELEMENTS, LazyTensor

_QUANT_METHODS = ("compressed-tensors", "modelopt")
# By the ending of the tensor's scale: the ending of the codes, and whether that scale divides.
_LIBRARIES = {"_scale_2": ("", False), "_global_scale": ("_packed", True)}
_TOP_SCALE, _LEAST_SCALE = 448.0, 2.0**-9  # of a block
_TOP_CODE = 6.0
# The layers that runtimes fuse into one matrix, for which they keep only one tensor's scale.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("to_q", "to_k", "to_v"),
    ("add_q_proj", "add_k_proj", "add_v_proj"),
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Nvfp4Grid(Float4Grid):
    """A grid of 4-bit floats, each of whose scales is an 8-bit float times the tensor's scale.

    The tensor's scale only ever doubles, which leaves old values on the grid. A pinned one cannot
    change, so a value beyond its reach is an overflow.
    """

    tensor_scale: torch.Tensor  # as it is stored
    divides: bool  # whether the stored number is the inverse of the scale
    is_pinned: bool

    @property
    def name(self) -> str:
        return "NVFP4"

    @property
    def unit(self) -> float:
        """The factor on every block's stored scale, which is 0 if the tensor's scale is."""
        stored = self.tensor_scale.item()
        return 1 / stored if self.divides and stored else stored

    def with_block_scales(self, stored: torch.Tensor) -> Self:
        """Returns the grid whose blocks have those 8-bit scales."""
        scale = self.tensor_scale.float().reshape(())
        scales = stored.float() / scale if self.divides and scale else stored.float() * scale
        return replace(self, scales=scales)

    def block_scales(self, scales: torch.Tensor) -> torch.Tensor:
        """Returns the 8-bit scales that come nearest to giving those effective ones."""
        stored = (scales.cpu().float() / (self.unit or 1.0)).clamp_(-_TOP_SCALE, _TOP_SCALE)
        return stored.to(torch.float8_e4m3fn).reshape(self.scales.shape)

    def refitted(self, scales: torch.Tensor, offsets: torch.Tensor | None = None) -> Self:
        # The hardware reads a scale without its sign.
        return self.with_block_scales(self.block_scales(scales.clamp_min(0)))

    def fitted_to(self, target: torch.Tensor) -> Grid:
        peaks = self._peaks(target)
        peak, top = peaks.max().item(), _TOP_SCALE * self.unit
        if peak <= top * self.levels.reach[1]:
            return self._holding(peaks)
        if self.is_pinned or top < 0:
            return replace(self, scales=torch.full_like(self.scales, math.inf))
        unit = peak / (_TOP_SCALE * _TOP_CODE)
        if top:
            unit = self.unit * 2.0 ** doublings_for(unit, self.unit)
        return self._with_unit(unit).refitted(self.scales)._holding(peaks)

    def afresh(self, target: torch.Tensor, peak: float | None) -> Grid:
        grid = self
        if peak is not None:
            grid = self._with_unit(peak / (_TOP_SCALE * _TOP_CODE) or 1.0)
        return grid.refitted(grid._scales_for(self._peaks(target))).fitted_to(target)

    def sharing(self, other: Grid) -> Grid:
        assert isinstance(other, Nvfp4Grid)
        if other.unit == self.unit:
            return self
        return replace(self, tensor_scale=other.tensor_scale).refitted(self.scales)

    def _with_unit(self, unit: float) -> Self:
        stored = torch.full_like(self.tensor_scale, 1 / unit if self.divides else unit)
        return replace(self, tensor_scale=stored)

    def _scales_for(self, peaks: torch.Tensor) -> torch.Tensor:
        nearest = self.refitted(peaks / _TOP_CODE).scales
        # The least scales are so far apart that the nearest may be too small.
        is_short = nearest * self.levels.reach[1] < peaks
        return torch.where(is_short, nearest + _LEAST_SCALE * self.unit, nearest)


@dataclass(frozen=True, eq=False)
class Nvfp4(BlockFormat):
    """The format of 4-bit floats under an 8-bit scale for each 16, and one for the tensor."""

    name = "NVFP4"
    block_size = 16

    tensor_scale: LazyTensor
    divides: bool = False
    fused: str = ""  # a name for the layers that a runtime fuses with this one
    fused_scales: tuple[LazyTensor, ...] = ()  # those other layers' scales

    @cached_property
    def stored_scale(self) -> torch.Tensor:
        """The tensor's scale, as it is stored."""
        return self.tensor_scale.load().clone()

    @cached_property
    def is_pinned(self) -> bool:
        """Whether a layer that is fused with this one has the same scale, which must stay so."""
        own = self.stored_scale.item()
        return own > 0 and any(scale.scalar() == own for scale in self.fused_scales)

    @property
    def has_tensor_scale(self) -> bool:
        return not self.is_pinned

    @property
    def top(self) -> float:
        """The largest value that can be stored under the tensor's scale, which is not 0."""
        return _TOP_CODE * _TOP_SCALE * self.stored_scale.item() ** (-1 if self.divides else 1)

    def grid(self, scale_bytes: torch.Tensor, block: tuple[int, int]) -> ScaledGrid:
        stored = scale_bytes.view(torch.float8_e4m3fn)
        return Nvfp4Grid(
            levels=Float4Levels(),
            scales=stored,
            block=block,
            tensor_scale=self.stored_scale,
            divides=self.divides,
            is_pinned=self.is_pinned,
        ).with_block_scales(stored)

    def scale_bytes(self, grid: ScaledGrid) -> torch.Tensor:
        assert isinstance(grid, Nvfp4Grid)
        return grid.block_scales(grid.scales).view(torch.uint8)

    def tensor_slices(self, grid: ScaledGrid) -> Sequence[Slice | None]:
        assert isinstance(grid, Nvfp4Grid)
        return [None if self.is_pinned else Slice(grid.tensor_scale, 0, axis=None)]


@dataclass(frozen=True, eq=False, kw_only=True)
class _DividedScales(LazyTensor):
    """The blocks' scales of a weight, divided by a power of two. None of them becomes zero."""

    source: LazyTensor
    divisor: float

    @property
    def identity(self) -> tuple[object, float]:
        return self.source.identity, self.divisor

    def chunks(self, elements: range, step: int = CHUNK_ELEMENTS) -> Iterator[torch.Tensor]:
        for chunk in self.source.chunks(elements, step):
            old = chunk.view(torch.float8_e4m3fn).float()
            new = (old.abs() / self.divisor).clamp_min_(_LEAST_SCALE).mul_(old.sign())
            yield new.to(torch.float8_e4m3fn).view(self.dtype.native)


def with_wider_range(weight: BlockWeight, doublings: int) -> BlockWeight:
    """Returns a pinned weight with the same codes and values, and its tensor's scale doubled."""
    old, factor, scales = weight.format, 2.0**doublings, weight.stored_scales
    assert isinstance(old, Nvfp4)
    value = old.stored_scale / factor if old.divides else old.stored_scale * factor
    scale = in_memory(old.tensor_scale.name, value, old.tensor_scale.origin)
    divided = _DividedScales(
        scales.dtype, scales.shape, scales.name, scales.origin, source=scales, divisor=factor
    )
    parts = dict(zip(weight.parts, (weight.stored_codes, divided, scale), strict=True))
    new = replace(old, tensor_scale=scale, fused_scales=(scale,))
    return replace(weight, parts=parts, format=new)


def find(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Found:
    """Finds a weight for each tensor's scale that has bytes and blocks' scales beside it."""
    tensors, weights = checkpoint.tensors, []
    for key in tensors:
        for ending in _LIBRARIES:
            if key.endswith(f"weight{ending}") and (weight := _weight(key, ending, tensors)):
                weights.append(weight)
    if not weights:
        return Found()
    weights = unless_beside_strays(weights, tensors)
    if leaves_layout_open(checkpoint):
        cause = "with NVFP4's scales, in an order that the file does not state"
        weights = [UnexplainedWeight.like(weight, cause) for weight in weights]
    return Found(weights, activation_keys(tensors), settings.get("quant_method") in _QUANT_METHODS)


def _weight(
    scale_key: str, ending: str, tensors: Mapping[str, LazyTensor]
) -> QuantisedWeight | None:
    of_codes, divides = _LIBRARIES[ending]
    stem = scale_key.removesuffix(ending)
    name = stem.removesuffix("_weight")  # a stack's key does not end in "weight"
    keys = (name + of_codes, f"{stem}_scale", scale_key)
    if not all(key in tensors for key in keys) or tensors[keys[0]].dtype.name != "uint8":
        return None
    parts = {key: tensors[key] for key in keys}
    _, scales, scale = parts.values()
    if scale.count != 1 or not scale.dtype.holds_weights or scales.dtype.name != "float8_e4m3fn":
        return None
    parent, dot, layer = name.removesuffix(".weight").rpartition(".")
    group = next((group for group in _FUSED if layer in group), ())
    others = (tensors.get(f"{parent}{dot}{n}.weight{ending}") for n in group if n != layer)
    fused_scales = tuple(other for other in others if other and other.count == 1)
    block_format = Nvfp4(scale, divides, f"{parent}{dot}{'+'.join(group)}", fused_scales)
    return block_weight(name, parts, block_format)
