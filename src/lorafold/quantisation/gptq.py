"""The codec for GPTQ, as AutoGPTQ and GPTQModel write it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from lorafold.deferred import torch
from lorafold.quantisation import bit_packing
from lorafold.quantisation.act_order import column_order
from lorafold.quantisation.base import Found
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

_BITS = (2, 3, 4, 8)  # GPTQModel stores other widths in planes of bits
_TABLE = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|\w*embeddings?)$")


@dataclass(frozen=True, eq=False, kw_only=True)
class GptqWeight(ZeroPointWeight):
    """A weight that is stored transposed, with each output's codes packed down its column.

    Its scales are (groups, out), and its zero points are packed along each row of that shape. A
    fourth part, if there is one, gives the group of each input.

    The first version of the format stores each zero point less 1. For a zero point of 0, programs
    disagree on whether that borrows from the next one in the word, so no new one is ever 0.
    """

    lessens: Literal["each", "words"] | None  # what the 1 is taken from, in the first version

    @property
    def tile_rows(self) -> int:
        return bit_packing.codes_in_whole_words(self.bits)

    @property
    def packs_columns(self) -> bool:
        return True

    def read(self, rows: range) -> QuantisedTile:
        codes, scales, zero_points, *g_idx = self.parts.values()
        return self.tile_of(
            bit_packing.unpack_bits(read_slice(codes, rows, axis=1).T, self.bits, self.width),
            read_slice(scales, rows, axis=1).T,
            self._zero_points_in(read_slice(zero_points, self._words(rows), axis=1), len(rows)).T,
            column_order(g_idx[0], self.group_size) if g_idx else None,
            avoids_zero=bool(self.lessens),
        )

    def pack(self, rows: range, grid: Grid, codes: torch.Tensor) -> Sequence[Slice | None]:
        codes, scales, zero_points = self.parts_of(grid, codes)
        return [
            Slice(bit_packing.pack_bits(codes, self.bits, torch.int32).T, rows.start, axis=1),
            Slice(scales.T, rows.start, axis=1),
            Slice(self._words_of(zero_points.T), self._words(rows).start, axis=1),
            None,
        ][: len(self.parts)]

    def _words(self, rows: range) -> range:
        return range(*(bit_packing.words_for(n, self.bits) for n in (rows.start, rows.stop)))

    @property
    def _ones(self) -> int:
        """The word in which every code is 1."""
        return sum(1 << place for place in range(0, bit_packing.WORD_BITS, self.bits))

    def _zero_points_in(self, words: torch.Tensor, count: int) -> torch.Tensor:
        words = words + self._ones if self.lessens == "words" else words
        stored = bit_packing.unpack_bits(words, self.bits, count)
        return stored + 1 & (1 << self.bits) - 1 if self.lessens == "each" else stored

    def _words_of(self, zero_points: torch.Tensor) -> torch.Tensor:
        stored = zero_points - 1 & (1 << self.bits) - 1 if self.lessens == "each" else zero_points
        words = bit_packing.pack_bits(stored, self.bits, torch.int32)
        return words - self._ones if self.lessens == "words" else words


def find(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Found:
    """Finds the weights of a model whose config names GPTQ in one of its two plain layouts."""
    own = settings_of("gptq", checkpoint, settings)
    if own is None or layout_of(own) not in (None, "gptq", "gptq_v2") or own.get("rotation"):
        return Found()
    dynamic = own.get("dynamic")
    overrides = list(dynamic.values()) if isinstance(dynamic, dict) else []
    schemes = [own, *({**own, **override} for override in overrides if isinstance(override, dict))]
    sizes = {
        (scheme["bits"], scheme.get("group_size", -1))
        for scheme in schemes
        if type(scheme.get("bits")) is type(scheme.get("group_size", -1)) is int
    }
    is_symmetric = any(scheme.get("sym", True) for scheme in schemes)
    weights: list[LazyTensor] = []
    for layer, parts, strays in packed_layers(checkpoint, optional=("g_idx",)):
        # The shapes show which override a layer has, even if it was renamed since.
        fitting = {found for size in sizes if (found := _fit(list(parts.values()), *size))}
        if len(fitting) != 1:
            raise misfit(parts[f"{layer}.qweight"])
        shape, bits, group_size = fitting.pop()
        name, scheme = f"{layer}.weight", f"GPTQ int{bits}"
        if cause := _unknown(layer, parts, strays, bits):
            shape = shape[::-1] if _TABLE.search(layer) else shape
            weights.append(
                UnexplainedWeight(name=name, shape=shape, scheme=scheme, parts=parts, cause=cause)
            )
            continue
        weights.append(
            GptqWeight(
                name=name,
                shape=shape,
                scheme=scheme,
                parts=parts,
                bits=bits,
                group_size=group_size,
                is_symmetric=is_symmetric,
                lessens=_lessens(own, bits),
            )
        )
    return Found(weights, claims_config=True)


def _fit(
    parts: list[LazyTensor], bits: int, group_size: int
) -> tuple[tuple[int, ...], int, int] | None:
    """Returns the weight's shape, bits and group size, if its parts can have those sizes."""
    codes, scales, zero_points, *g_idx = parts
    if bits <= 0 or len(codes.shape) != 2 or not codes.count or not scales.dtype.holds_weights:
        return None
    word_bits, height = 8 * codes.dtype.size_bytes, codes.shape[1]
    width = g_idx[0].count if g_idx else codes.shape[0] * word_bits // bits
    if not width or (g_idx and g_idx[0].shape != (width,)):
        return None
    group_size = min(group_size, width) if group_size > 0 else width
    groups = -(-width // group_size)
    is_shaped = (
        codes.shape[0] == -(-width * bits // word_bits)
        and scales.shape == (groups, height)
        and zero_points.shape == (groups, -(-height * bits // word_bits))
        and zero_points.dtype == codes.dtype
    )
    return ((height, width), bits, group_size) if is_shaped else None


def _unknown(layer: str, parts: Mapping[str, LazyTensor], strays: list[str], bits: int) -> str:
    """Returns what keeps a layer from being decoded, or ""."""
    if strays:
        return f"beside {strays[0]}"
    if bits not in _BITS or parts[f"{layer}.qweight"].dtype.name != "int32":
        return f"with GPTQ's codes of {bits} bits"
    return "for a table of embeddings in GPTQ" if _TABLE.search(layer) else ""


def _lessens(settings: Mapping[str, Any], bits: int) -> Literal["each", "words"] | None:
    """Returns how the program that wrote the model took 1 from its zero points."""
    if layout_of(settings) == "gptq_v2":
        return None
    return "words" if "gptqmodel" in str(settings.get("meta")).lower() and bits != 3 else "each"
