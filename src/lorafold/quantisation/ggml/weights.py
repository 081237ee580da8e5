"""Finds the quantised weights of a GGUF file, and reads and writes their blocks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lorafold.deferred import torch
from lorafold.errors import InputError
from lorafold.quantisation.base import Found, PackableWeight
from lorafold.quantisation.ggml import fp4, iq4, k_quants, q8, simple_types
from lorafold.quantisation.ggml.block_grid import BlockGrid, BlockLayout, BlocksAsRead
from lorafold.quantisation.ggml.other_types import LibraryGrid, WidenedGrid, library_can_encode
from lorafold.quantisation.grid import Grid, QuantisedTile
from lorafold.quantisation.slices import Slice, read_slice
from lorafold.quantisation.unexplained import RelatedKeys, UnexplainedWeight
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.dtypes import FLOAT32, GgmlType
from lorafold.storage.gguf import dtype_of
from lorafold.storage.tensors import LazyTensor, TensorSpec

_Q8_0 = 8  # the type's number in a GGUF header
_NO_PART_OF_A_WEIGHT = (".input_scale", ".lora_a", ".lora_b")
_LAYOUTS: Mapping[str, BlockLayout] = {
    "Q8_0": q8.Q8_0,
    **simple_types.LAYOUTS,
    **k_quants.LAYOUTS,
    **iq4.LAYOUTS,
    **fp4.LAYOUTS,
}


def find(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Found:
    """Finds the tensors of a GGUF file that are quantised, or stored in another shape."""
    if not checkpoint.is_gguf:
        return Found()
    stored = checkpoint.tensors
    weights = [
        replace(t, name=key) for key, t in logical(checkpoint).items() if t is not stored[key]
    ]
    layers = [w.name.removesuffix("weight") for w in weights if isinstance(w, GainedWeight)]
    return Found(weights, {f"{layer}input_scale" for layer in layers} & stored.keys())


def logical(checkpoint: Checkpoint) -> dict[str, LazyTensor]:
    """Returns every tensor of a GGUF file as the weight that it stands for, by its stored key."""
    tensors: dict[str, LazyTensor] = {}
    related = RelatedKeys(checkpoint.tensors)
    for key, stored in checkpoint.tensors.items():
        shape, parts, kind = _logical_shape(checkpoint, key), {key: stored}, stored.dtype
        # llama.cpp multiplies a layer of any type by the `.scale` beside it, as for NVFP4.
        beside = related.of(key) if key.endswith(".weight") and shape[1:] else []
        strays = {n: checkpoint.tensors[n] for n in beside if not n.endswith(_NO_PART_OF_A_WEIGHT)}
        if strays and not (kind.name == "NVFP4" and _are_gains(strays, key, shape)):
            tensors[key] = UnexplainedWeight.of(parts, shape, f"beside {next(iter(strays))}")
        elif isinstance(kind, GgmlType):
            tensors[key] = (GainedWeight if strays else GgmlWeight)(
                name=key, shape=shape, scheme=f"GGUF {kind.name}", parts=parts | strays, kind=kind
            )
        else:
            tensors[key] = stored if shape == stored.shape else replace(stored, shape=shape)
    return tensors


def _are_gains(beside: Mapping[str, LazyTensor], key: str, shape: tuple[int, ...]) -> bool:
    """Returns whether all that is beside a weight is one `.scale`, or one for each expert."""
    gains = beside.get(f"{key.removesuffix('weight')}scale")
    if gains is None or len(beside) > 1 or gains.dtype != FLOAT32:
        return False
    return gains.count == 1 or (len(shape) == 3 and gains.shape == shape[:1])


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
        raise InputError(
            f"{stored.origin} notes a shape for {key} that does not fit it; download the file again"
        )
    return tuple(original)


@dataclass(frozen=True, eq=False, kw_only=True)
class GgmlWeight(PackableWeight):
    """A weight in one of GGUF's block types. Each block counts as a row."""

    kind: GgmlType
    keeps_k_quant: bool = False  # by default, a K-quant that changes becomes Q8_0

    @property
    def width(self) -> int:
        return self.kind.elements

    @property
    def output_kind(self) -> GgmlType:
        """The type that a changed weight is written in: its own, or else Q8_0."""
        if self.kind.name in k_quants.LAYOUTS:
            stays = self.keeps_k_quant
        else:
            stays = self.kind.name in _LAYOUTS or library_can_encode(self.kind)
        kind = self.kind if stays else dtype_of(_Q8_0)
        assert isinstance(kind, GgmlType)
        return kind

    @property
    def type_name(self) -> str:
        return self.output_kind.name

    @property
    def is_quick(self) -> bool:
        return self.kind.name == "Q8_0"

    @property
    def can_round_stochastically(self) -> bool:
        return self.type_name in _LAYOUTS

    def in_own_format(self) -> GgmlWeight:
        is_widened = self.kind.name in k_quants.LAYOUTS and not self.keeps_k_quant
        return replace(self, keeps_k_quant=True) if is_widened else self

    def output_specs(self) -> Sequence[TensorSpec]:
        (*rows, size_bytes), kind = self.stored_codes.shape, self.output_kind
        length = size_bytes // self.kind.block_bytes * self.kind.elements
        codes = TensorSpec(kind, (*rows, length // kind.elements * kind.block_bytes))
        return [codes, *super().output_specs()[1:]]

    def read(self, rows: range) -> QuantisedTile:
        grid, codes = self._unpacked(rows)
        if self.output_kind != self.kind:
            grid = WidenedGrid(grid)
        elif isinstance(grid, BlockGrid):
            grid = replace(grid, as_read=BlocksAsRead(grid, codes))
        return QuantisedTile(grid, codes)

    def pack(self, rows: range, grid: Grid, codes: torch.Tensor) -> Sequence[Slice]:
        kind = self.output_kind
        if layout := _LAYOUTS.get(kind.name):
            codes = layout.packed(grid, codes.reshape(-1, kind.elements))
        return [
            Slice(codes, rows.start * self.width // kind.elements * kind.block_bytes, axis=None)
        ]

    def _unpacked(self, rows: range) -> QuantisedTile:
        size_bytes = self.kind.block_bytes
        span = range(rows.start * size_bytes, rows.stop * size_bytes)
        blocks = read_slice(self.stored_codes, span, axis=None).view(-1, size_bytes)
        if layout := _LAYOUTS.get(self.kind.name):
            return layout.unpacked(blocks)
        return QuantisedTile(LibraryGrid(self.kind, f"{self.origin}: {self.name}", blocks), blocks)


class GainedWeight(GgmlWeight):
    """An NVFP4 weight that llama.cpp multiplies by its second part, the `.scale` beside it."""

    @property
    def has_tensor_scale(self) -> bool:
        return True

    def _unpacked(self, rows: range) -> QuantisedTile:
        (grid, codes), (_, stored) = super()._unpacked(rows), self.parts.values()
        assert isinstance(grid, fp4.Fp4Grid)
        gains = read_slice(stored, range(stored.count), axis=None)
        indices = torch.arange(rows.start, rows.stop) // (self.count // self.width // len(gains))
        return QuantisedTile(grid.under(gains, indices[:, None]), codes)

    def pack(self, rows: range, grid: Grid, codes: torch.Tensor) -> Sequence[Slice]:
        assert isinstance(grid, fp4.Fp4Grid) and grid.gains is not None
        return [*super().pack(rows, grid, codes), Slice(grid.gains, 0, axis=None)]
