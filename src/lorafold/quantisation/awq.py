"""The codec for AWQ's 4-bit weights, in AutoAWQ's GEMM and GEMV layouts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from lorafold.deferred import torch
from lorafold.quantisation.base import Found
from lorafold.quantisation.bit_packing import pack_bits, unpack_bits
from lorafold.quantisation.grid import Grid, QuantisedTile
from lorafold.quantisation.slices import Slice, read_slice
from lorafold.quantisation.unexplained import UnexplainedWeight
from lorafold.quantisation.zero_points import (
    ZeroPointWeight,
    layout_of,
    misfit,
    packed_layers,
    settings_of,
)
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.tensors import LazyTensor

_BITS, _PER_WORD = 4, 8


class AwqWeight(ZeroPointWeight):
    """A weight whose inputs AWQ has rescaled, so that it is not the original's, even decoded."""


class AwqGemmWeight(AwqWeight):
    """A weight that is stored transposed, as are its scales and zero points.

    A word holds the codes of eight outputs: the four even ones, and above them the four odd ones.
    """

    @property
    def tile_rows(self) -> int:
        return _PER_WORD

    @property
    def packs_columns(self) -> bool:
        return True

    def read(self, rows: range) -> QuantisedTile:
        codes, scales, zero_points = self.parts.values()
        words = range(rows.start // _PER_WORD, rows.stop // _PER_WORD)
        return self.tile_of(
            _unpacked(read_slice(codes, words, axis=1)),
            read_slice(scales, rows, axis=1).T,
            _unpacked(read_slice(zero_points, words, axis=1)),
        )

    def pack(self, rows: range, grid: Grid, codes: torch.Tensor) -> Sequence[Slice]:
        (codes, scales, zero_points), word = self.parts_of(grid, codes), rows.start // _PER_WORD
        return [
            Slice(_packed(codes), word, axis=1),
            Slice(scales.T, rows.start, axis=1),
            Slice(_packed(zero_points), word, axis=1),
        ]


class AwqGemvWeight(AwqWeight):
    """A weight that is packed along each row. Its rows of scales and zero points are padded."""

    def read(self, rows: range) -> QuantisedTile:
        codes, scales, zero_points = (read_slice(part, rows) for part in self.parts.values())
        groups = self.width // self.group_size
        return self.tile_of(
            unpack_bits(codes, _BITS, self.width),
            scales[:, :groups],
            unpack_bits(zero_points, _BITS, groups),
        )

    def pack(self, rows: range, grid: Grid, codes: torch.Tensor) -> Sequence[Slice]:
        codes, scales, zero_points = self.parts_of(grid, codes)
        padding = 0, list(self.parts.values())[1].shape[1] - scales.shape[1]
        scales, zero_points = (torch.nn.functional.pad(t, padding) for t in (scales, zero_points))
        parts = (
            pack_bits(codes, _BITS, torch.int32),
            scales,
            pack_bits(zero_points, _BITS, torch.int32),
        )
        return [Slice(part, rows.start) for part in parts]


def _unpacked(words: torch.Tensor) -> torch.Tensor:
    """Returns GEMM's words, which are (n, out / 8), as uint8 codes of (out, n)."""
    words = words.T.contiguous()
    codes = torch.empty((len(words), _PER_WORD, words.shape[1]), dtype=torch.uint8)
    for output in range(_PER_WORD):
        codes[:, output] = words >> _shift(output)
    return codes.bitwise_and_(15).flatten(0, 1)


def _packed(codes: torch.Tensor) -> torch.Tensor:
    """Undoes `_unpacked`."""
    words = codes[::_PER_WORD].int()
    for output in range(1, _PER_WORD):
        words |= codes[output::_PER_WORD].int() << _shift(output)
    return words.T


def _shift(output: int) -> int:
    return output // 2 * _BITS + output % 2 * 16


def find(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Found:
    """Finds the weights of a model whose config names 4-bit AWQ in one of the two layouts."""
    own = settings_of("awq", checkpoint, settings)
    if own is None or (layout := layout_of(own) or "gemm") not in ("gemm", "gemv"):
        return Found()
    group_size = own.get("group_size", own.get("q_group_size", 128))
    if own.get("bits", own.get("w_bit", _BITS)) != _BITS or type(group_size) is not int:
        return Found()
    weights: list[LazyTensor] = []
    for layer, parts, strays in packed_layers(checkpoint):
        name, scheme = f"{layer}.weight", "AWQ int4"
        shape, size = _sizes(list(parts.values()), layout == "gemm", group_size)
        if strays:
            cause = f"beside {strays[0]}"
            weights.append(
                UnexplainedWeight(name=name, shape=shape, scheme=scheme, parts=parts, cause=cause)
            )
            continue
        weights.append(
            (AwqGemmWeight if layout == "gemm" else AwqGemvWeight)(
                name=name,
                shape=shape,
                scheme=scheme,
                parts=parts,
                bits=_BITS,
                group_size=size,
                is_symmetric=not own.get("zero_point", True) or bool(own.get("sym")),
            )
        )
    return Found(weights, claims_config=True)


def _sizes(parts: list[LazyTensor], is_gemm: bool, group_size: int) -> tuple[tuple[int, int], int]:
    """Returns the weight's shape and group size, and refuses parts that do not fit them."""
    codes, scales, zero_points = parts
    is_typed = codes.dtype.name == zero_points.dtype.name == "int32" and scales.dtype.holds_weights
    if not is_typed or not all(len(part.shape) == 2 and part.count for part in parts):
        raise misfit(codes)
    height, width = codes.shape[0], codes.shape[1] * _PER_WORD
    height, width = (width, height) if is_gemm else (height, width)
    group_size = group_size if group_size > 0 else width
    groups, rest = divmod(width, group_size)
    if is_gemm:
        is_shaped = scales.shape == (groups, height)
    else:  # the padding is less than four words
        is_shaped = scales.shape[0] == height and 0 <= scales.shape[1] - groups < 4 * _PER_WORD
    if rest or not is_shaped or zero_points.shape != (scales.shape[0], scales.shape[1] / _PER_WORD):
        raise misfit(codes)
    return (height, width), group_size
