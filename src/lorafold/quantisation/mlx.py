"""The codec for MLX's affine integers and its modes of small floats, as mlx-lm writes them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lorafold.deferred import torch
from lorafold.errors import InputError
from lorafold.quantisation.base import Found, PackableWeight
from lorafold.quantisation.bit_packing import WORD_BITS, pack_bits, unpack_bits
from lorafold.quantisation.block_floats import BlockFormat, BlockWeight
from lorafold.quantisation.fp8 import Mxfp8
from lorafold.quantisation.grid import Grid, QuantisedTile
from lorafold.quantisation.levels import Float4Levels, IntegerLevels
from lorafold.quantisation.mxfp4 import Mxfp4
from lorafold.quantisation.nvfp4 import Nvfp4Grid
from lorafold.quantisation.scaled_grid import ScaledGrid
from lorafold.quantisation.slices import Slice, read_rows, rows_slice
from lorafold.quantisation.unexplained import RelatedKeys, UnexplainedWeight
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.tensors import LazyTensor

# The bits and the group size that each mode has unless the config gives others.
_MODES = {"affine": (4, 64), "mxfp4": (4, 32), "nvfp4": (4, 16), "mxfp8": (8, 32)}


@dataclass(frozen=True, eq=False, kw_only=True)
class MlxWeight(PackableWeight):
    """A weight whose values are `scale * code + bias`, in groups of its last axis.

    The codes are packed along that axis into uint32. Stacked experts have one more axis in front.
    """

    bits: int

    @property
    def width(self) -> int:
        return self.shape[-1]

    def read(self, rows: range) -> QuantisedTile:
        words, scales, biases = (read_rows(part, rows) for part in self.parts.values())
        grid = ScaledGrid(levels=IntegerLevels(0, 2**self.bits - 1), scales=scales, offsets=biases)
        return QuantisedTile(grid, unpack_bits(words, self.bits, self.width))

    def pack(self, rows: range, grid: Grid, codes: torch.Tensor) -> Sequence[Slice]:
        assert isinstance(grid, ScaledGrid)
        assert grid.offsets is not None
        parts = pack_bits(codes, self.bits, torch.uint32), grid.scales, grid.offsets
        return [rows_slice(part, rows.start) for part in parts]


class _MlxFp8Weight(BlockWeight):
    """An MXFP8 weight whose codes are stored four to a word."""

    def read(self, rows: range) -> QuantisedTile:
        grid, words = super().read(rows)
        return QuantisedTile(grid, words.view(torch.float8_e4m3fn))


class _BareNvfp4(BlockFormat):
    """The format of NVFP4's codes and blocks' scales, without a scale for the tensor."""

    name = "NVFP4"
    block_size = 16

    def grid(self, scale_bytes: torch.Tensor, block: tuple[int, int]) -> ScaledGrid:
        return Nvfp4Grid(
            levels=Float4Levels(),
            scales=scale_bytes.view(torch.float8_e4m3fn).float(),
            block=block,
            tensor_scale=torch.ones((), dtype=torch.float32),
            divides=False,
            is_pinned=True,
        )

    def scale_bytes(self, grid: ScaledGrid) -> torch.Tensor:
        return grid.scales.to(torch.float8_e4m3fn).view(torch.uint8)


_FLOAT_MODES = {"mxfp4": Mxfp4(), "nvfp4": _BareNvfp4(), "mxfp8": Mxfp8()}


def find(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Found:
    """Finds the weights of a model whose config has MLX's settings, which name no method."""
    if settings.get("quant_method") or not {"bits", "group_size"} <= settings.keys():
        return Found()
    tensors = checkpoint.tensors
    related = RelatedKeys(tensors)
    weights = []
    for layer in (key.removesuffix(".scales") for key in tensors if key.endswith(".scales")):
        codes = tensors.get(name := f"{layer}.weight")
        if codes and codes.dtype.name == "uint32":
            keys = dict.fromkeys((name, f"{layer}.scales", f"{layer}.biases", *related.of(name)))
            own = settings[layer] if isinstance(settings.get(layer), dict) else settings
            weights.append(_weight({key: tensors[key] for key in keys if key in tensors}, own))
    return Found(weights, claims_config=True)


def _weight(parts: Mapping[str, LazyTensor], settings: Mapping[str, Any]) -> LazyTensor:
    (name, codes), (_, scales), *others = parts.items()
    mode = str(settings.get("mode") or "affine")
    usual_bits, usual_size = _MODES.get(mode, _MODES["affine"])
    bits, size = settings.get("bits") or usual_bits, settings.get("group_size") or usual_size
    is_shaped = (
        type(bits) is type(size) is int
        and 1 <= bits <= 8
        and len(codes.shape) > 1
        and codes.count > 0
        and scales.shape == (*codes.shape[:-1], codes.shape[-1] * WORD_BITS / bits / size)
    )
    biases = parts.get(name.removesuffix("weight") + "biases")
    is_affine = all(
        t and t.dtype.holds_weights and t.shape == scales.shape for t in (scales, biases)
    )
    if not is_shaped or (mode == "affine") != is_affine:
        raise InputError(
            f"{codes.origin}: {name} and the tensors beside it are not {mode} with {bits} bits in "
            f"groups of {size}, as config.json says; keep the model's own config beside it, or "
            "give this layer an entry under its quantization"
        )
    shape = (*codes.shape[:-1], scales.shape[-1] * size)
    if mode == "affine" and len(others) == 1:
        return MlxWeight(name=name, shape=shape, scheme=f"MLX int{bits}", parts=parts, bits=bits)
    scheme, block_format = f"MLX {mode}", _FLOAT_MODES.get(mode)
    if block_format and not others and (bits, size, scales.dtype.name) == (*_MODES[mode], "uint8"):
        kind = _MlxFp8Weight if bits == 8 else BlockWeight
        return kind(name=name, shape=shape, scheme=scheme, parts=parts, format=block_format)
    cause = f"in MLX's {mode} mode" + (f", beside {others[-1][0]}" if others else "")
    return UnexplainedWeight(name=name, shape=shape, scheme=scheme, parts=parts, cause=cause)
