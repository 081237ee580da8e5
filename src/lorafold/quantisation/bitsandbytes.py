"""The codec for bitsandbytes, the format of QLoRA's bases. It decodes, and does not encode."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lorafold.deferred import torch
from lorafold.errors import InputError, UnsupportedError
from lorafold.quantisation.base import Found, QuantisedWeight
from lorafold.quantisation.levels import TableLevels
from lorafold.quantisation.scaled_grid import ScaledGrid
from lorafold.quantisation.slices import read_slice
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.dtypes import DTYPES, DType
from lorafold.storage.files import parse_json_object
from lorafold.storage.tensors import LazyTensor, stored_bytes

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
        stored_codes, stored_scales, table, *nested = self.parts.values()
        per_element = 2 * stored_codes.dtype.size_bytes  # they may be stored as any type
        start, stop = (n * self.width // per_element for n in (rows.start, rows.stop))
        span = range(start, min(stop, stored_codes.count))
        pairs = read_slice(stored_codes, span, axis=None).view(torch.uint8)
        codes = torch.stack([pairs >> 4, pairs & 15], 1).view(1, -1)
        scales = read_slice(stored_scales, rows, axis=None)
        if nested:
            outer = nested[0].load()[torch.arange(rows.start, rows.stop) // self.nested_block_size]
            scales = nested[1].load().float()[scales.long()] * outer + self.nested_offset
        levels = TableLevels(table.load().flatten().tolist())
        return ScaledGrid(levels=levels, scales=scales[None], block=(1, self.width)).decode(codes)


class BnbInt8Weight(QuantisedWeight):
    """An LLM.int8 weight: int8 codes, and each row's largest magnitude, which 127 stands for."""

    def decode(self, rows: range) -> torch.Tensor:
        codes, peaks = (read_slice(part, rows) for part in self.parts.values())
        return (codes * peaks.float()[..., None]).mul_(1 / 127)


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
    fields = parse_json_object(text, f"{state.origin}: {state.name}")
    match fields, fields.get("nested_blocksize", 0), fields.get("nested_offset", 0.0):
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
    return [part.count for part in parts[1:]] == counts and parts[0].size_bytes == -(-count // 2)


def _damaged(tensor: LazyTensor) -> InputError:
    return InputError(f"{tensor.origin}: {tensor.name} does not fit the tensors that go with it")
