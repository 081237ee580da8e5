"""The codec for bitsandbytes, the format of QLoRA's bases.

By default a merge decodes the whole model. Under `--quantize same` it packs the weights again.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from lorafold.deferred import torch
from lorafold.errors import InputError, UnsupportedError
from lorafold.quantisation.base import Found, PackableWeight, QuantisedWeight
from lorafold.quantisation.bitsandbytes_grids import INT8_TOP, NestedGrid, NestedScales, PeakGrid
from lorafold.quantisation.grid import Grid, QuantisedTile
from lorafold.quantisation.levels import TableLevels
from lorafold.quantisation.scaled_grid import ScaledGrid
from lorafold.quantisation.slices import Slice, read_rows, read_slice, rows_slice
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.dtypes import DTYPES, DType
from lorafold.storage.files import parse_json_object
from lorafold.storage.tensors import LazyTensor, stored_bytes

_Weight = TypeVar("_Weight", bound=QuantisedWeight)
_STATE = re.compile(r"(.*)\.quant_state\.bitsandbytes__(nf4|fp4)")
_TABLES = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


@dataclass(frozen=True, eq=False, kw_only=True)
class Bnb4BitWeight(QuantisedWeight):
    """An NF4 or FP4 weight: 4-bit indices into a table, times a scale for each block.

    Blocks run through the flattened weight, so each counts as a row, and the last may be short.
    With double quantisation, the scales are themselves indices into a table, in nested blocks.
    """

    block_size: int
    nested_block_size: int  # the scales under one nested scale, or 0
    nested_offset: float

    @property
    def width(self) -> int:
        return self.block_size

    def decode(self, rows: range) -> torch.Tensor:
        grid, codes = self._read(rows, range(rows.start * self.width, rows.stop * self.width))
        return grid.decode(codes)

    def in_own_format(self) -> QuantisedWeight:
        return _as(PackableBnb4BitWeight, self)

    def _read(self, blocks: range, elements: range) -> QuantisedTile:
        """Reads those blocks, which hold those elements, as a tile of one row."""
        stored_codes, stored_scales, table, *nested = self.parts.values()
        start, stop = (-(-n // self._per_element) for n in (elements.start, elements.stop))
        span = range(start, min(stop, stored_codes.count))
        pairs = read_slice(stored_codes, span, axis=None).view(torch.uint8).to(torch.int16)
        codes = (pairs >> 4 | pairs << 8).bitwise_and_(0x0F0F).view(torch.uint8)
        codes = codes[None, : self.count - elements.start]
        scales, levels = read_slice(stored_scales, blocks, axis=None), _levels(table)
        if nested:
            outer = (
                nested[0]
                .load()
                .flatten()[torch.arange(blocks.start, blocks.stop) // self.nested_block_size]
            )
            scales = _levels(nested[1]).decode(scales) * outer + self.nested_offset
        grid = ScaledGrid(levels=levels, scales=scales[None], block=(1, self.block_size))
        return QuantisedTile(grid, codes)

    @property
    def _per_element(self) -> int:
        """The number of codes in each stored element, which may have any type."""
        return 2 * self.stored_codes.dtype.size_bytes


class PackableBnb4BitWeight(PackableWeight, Bnb4BitWeight):
    """An NF4 or FP4 weight that stays so. Its tables, and the offset of nested scales, are kept.

    It is read by its own rows if they hold whole blocks, and as one row if its last block is short.
    """

    @property
    def width(self) -> int:
        widths = (self.shape[-1], self.block_size, self.count)
        return next(
            n for n in widths if n == self.count or not (n % self.block_size or self.count % n)
        )

    @property
    def tile_rows(self) -> int:
        if self.width == self.count:
            return 1
        return math.lcm(self.width, self.block_size * (self.nested_block_size or 1)) // self.width

    def read(self, rows: range) -> QuantisedTile:
        blocks = self._blocks(rows)
        flat, codes = self._read(blocks, range(rows.start * self.width, rows.stop * self.width))
        assert isinstance(flat, ScaledGrid)
        grid = replace(flat, scales=flat.scales.view(len(rows), -1))
        if size := self.nested_block_size:
            _, stored_scales, _, outer, table = self.parts.values()
            nested = NestedScales(
                read_slice(stored_scales, blocks, axis=None),
                read_slice(outer, range(blocks.start // size, -(-blocks.stop // size)), axis=None),
                _levels(table),
                self.nested_offset,
                size,
            )
            grid = NestedGrid(
                levels=grid.levels, scales=grid.scales, block=grid.block, nested=nested
            )
        return QuantisedTile(grid, codes.view(len(rows), -1))

    def pack(self, rows: range, grid: Grid, codes: torch.Tensor) -> Sequence[Slice | None]:
        assert isinstance(grid, ScaledGrid)
        stored, codes, first = self.stored_codes, codes.flatten(), self._blocks(rows).start
        if len(codes) % 2:  # the last byte keeps its spare half
            codes = torch.cat([codes, stored.load().flatten().view(torch.uint8)[-1:] & 15])
        pairs = codes.view(torch.int16)
        packed = (pairs << 4 | pairs >> 8).to(torch.uint8).view(stored.dtype.native)
        head = Slice(packed, rows.start * self.width // self._per_element, axis=None)
        if not isinstance(grid, NestedGrid):
            return [head, Slice(grid.scales, first, axis=None), None]
        outer = Slice(grid.nested.outer, first // self.nested_block_size, axis=None)
        return [head, Slice(grid.nested.codes, first, axis=None), None, outer, None]

    def _blocks(self, rows: range) -> range:
        return range(*(-(-n * self.width // self.block_size) for n in (rows.start, rows.stop)))


class BnbInt8Weight(QuantisedWeight):
    """An LLM.int8 weight: int8 codes, and each row's largest magnitude, which 127 stands for."""

    def decode(self, rows: range) -> torch.Tensor:
        codes, peaks = (read_slice(part, rows) for part in self.parts.values())
        return (codes * peaks.float()[..., None]).mul_(1 / INT8_TOP)

    def in_own_format(self) -> QuantisedWeight:
        return _as(PackableBnbInt8Weight, self)


class PackableBnbInt8Weight(PackableWeight):
    """An LLM.int8 weight that stays so."""

    @property
    def width(self) -> int:
        return self.shape[-1]

    def read(self, rows: range) -> QuantisedTile:
        codes, peaks = self.parts.values()
        grid = PeakGrid.of(read_slice(peaks, rows, axis=None)[:, None])
        return QuantisedTile(grid, read_rows(codes, rows))

    def pack(self, rows: range, grid: Grid, codes: torch.Tensor) -> Sequence[Slice]:
        assert isinstance(grid, PeakGrid)
        return [rows_slice(codes, rows.start), rows_slice(grid.peaks, rows.start)]


def _as(kind: type[_Weight], weight: QuantisedWeight) -> _Weight:
    return kind(**{f.name: getattr(weight, f.name) for f in fields(weight) if f.init})


def _levels(table: LazyTensor) -> TableLevels:
    values = table.load().flatten().tolist()
    if len(set(values)) < 2 or not all(map(math.isfinite, values)):
        raise _damaged(table)
    return TableLevels(values)


def find(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Found:
    """Finds the 4-bit and int8 weights, which a merge writes in the model's 16-bit type."""
    tensors = checkpoint.tensors
    has_bfloat16 = any(tensor.dtype.name == "bfloat16" for tensor in tensors.values())
    plain = DTYPES["bfloat16" if has_bfloat16 else "float16"]
    weights: list[QuantisedWeight] = []
    companions = set()
    for key, tensor in tensors.items():
        if state := _STATE.fullmatch(key):
            keys = [state[1], *(f"{state[1]}.{table}" for table in _TABLES)]
            parts = {own: tensors[own] for own in keys if own in tensors}
            weights.append(_four_bit(state[1], state[2], parts, tensor, plain))
            companions.add(key)
        elif key.endswith(".SCB"):
            weights.append(_int8(key, tensors, plain))
            companions.add(key.removesuffix("SCB") + "weight_format")
    # Early releases of transformers wrote no quant_method.
    return Found(weights, companions, settings.get("quant_method") in (None, "bitsandbytes"))


def _int8(peaks_key: str, tensors: Mapping[str, LazyTensor], plain: DType) -> BnbInt8Weight:
    name, layout = (peaks_key.removesuffix("SCB") + end for end in ("weight", "weight_format"))
    codes, peaks = tensors.get(name), tensors[peaks_key]
    if not codes or codes.dtype.name != "int8" or codes.shape[:-1] != peaks.shape:
        raise _damaged(peaks)
    if layout in tensors and tensors[layout].scalar():
        raise UnsupportedError(
            f"{peaks.origin}: {name} is int8 in a GPU's own layout; load and save it with "
            "a recent bitsandbytes"
        )
    parts = {name: codes, peaks_key: peaks}
    return BnbInt8Weight(
        name=name, shape=codes.shape, scheme="bitsandbytes int8", parts=parts, plain_dtype=plain
    )


def _four_bit(
    name: str, kind: str, parts: Mapping[str, LazyTensor], state: LazyTensor, plain: DType
) -> Bnb4BitWeight:
    text = stored_bytes(state)
    stated = parse_json_object(text, f"{state.origin}: {state.name}")
    match stated, stated.get("nested_blocksize", 0), stated.get("nested_offset", 0.0):
        case {"shape": [*shape], "blocksize": int(block)}, int(outer), int(offset) | float(offset):
            if _fits(shape, block, outer, list(parts.values())):
                return Bnb4BitWeight(
                    name=name,
                    shape=tuple(shape),
                    scheme=f"bitsandbytes {kind.upper()}",
                    parts=parts,
                    plain_dtype=plain,
                    block_size=block,
                    nested_block_size=outer,
                    nested_offset=offset,
                )
    raise _damaged(state)


def _fits(shape: list[Any], block: int, outer: int, parts: list[LazyTensor]) -> bool:
    """Returns whether the stored tensors have the sizes that a 4-bit weight's state implies."""
    if block <= 0 or block % 16 or outer < 0 or not all(type(n) is int and n > 0 for n in shape):
        return False
    count = math.prod(shape)
    blocks = -(-count // block)
    counts = [blocks, 16, *([-(-blocks // outer), 256] if outer else [])]
    if [part.count for part in parts[1:]] != counts or parts[0].size_bytes != -(-count // 2):
        return False
    return parts[1].dtype.name == "uint8" if outer else parts[1].dtype.is_float


def _damaged(tensor: LazyTensor) -> InputError:
    return InputError(f"{tensor.origin}: {tensor.name} does not fit the tensors that go with it")
