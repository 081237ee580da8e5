"""The bases of QLoRA: 4-bit codes into a table, with scales that may be codes too; and int8."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

from lorafold.deferred import torch
from lorafold.errors import InputError, UnsupportedError
from lorafold.models.model import Model
from lorafold.quantisation.base import Found, QuantisedWeight, read_range
from lorafold.storage.dtypes import DTYPES, FLOAT32, DType
from lorafold.storage.files import parse_json_object
from lorafold.storage.tensors import LazyTensor, stored_bytes

METHODS = ("bitsandbytes",)

_STATE = re.compile(r"(.*)\.quant_state\.bitsandbytes__(nf4|fp4)")
_TABLES = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


@dataclass(frozen=True, eq=False)
class _Bitsandbytes(QuantisedWeight):
    plain: DType

    @property
    def plain_dtype(self) -> DType:
        return self.plain


@dataclass(frozen=True, eq=False)
class FourBit(_Bitsandbytes):
    block: int
    outer_block: int  # of the scales, if they are nested
    offset: float

    @property
    def unit(self) -> int:
        return self.block

    def decode(self, elements: range) -> torch.Tensor:
        codes, peaks, table, *nested = self.parts
        per_element = 2 * codes.dtype.size_bytes  # they may be stored as any type
        packed = read_range(codes, elements.start // per_element, -(-elements.stop // per_element))
        values = table.load().float()
        pairs = torch.cartesian_prod(values, values)  # a byte's high half comes first
        decoded = pairs.index_select(0, packed.view(torch.uint8).int()).view(-1)[: len(elements)]
        blocks = range(elements.start // self.block, -(-elements.stop // self.block))
        scales = read_range(peaks, blocks.start, blocks.stop)
        if nested:
            outer = nested[0].load()[torch.arange(blocks.start, blocks.stop) // self.outer_block]
            scales = nested[1].load().float()[scales.long()] * outer + self.offset
        return decoded.mul_(scales.repeat_interleave(self.block)[: len(elements)])


@dataclass(frozen=True, eq=False)
class EightBit(_Bitsandbytes):
    @property
    def unit(self) -> int:
        return self.shape[1]

    def decode(self, elements: range) -> torch.Tensor:
        rows = read_range(self.parts[0], elements.start, elements.stop).view(-1, self.unit)
        peaks = read_range(self.parts[1], elements.start // self.unit, elements.stop // self.unit)
        return (rows * peaks.float()[:, None]).mul_(1 / 127).view(-1)


def find(model: Model) -> Found:
    found, tensors = Found(), model.weights
    has_brain_floats = any(tensor.dtype.name == "bfloat16" for tensor in tensors.values())
    plain = DTYPES["bfloat16" if has_brain_floats else "float16"]
    for key, tensor in tensors.items():
        if state := _STATE.fullmatch(key):
            names = [state[1], *(n for t in _TABLES if (n := f"{state[1]}.{t}") in tensors)]
            parts = tuple(tensors[name] for name in names if name in tensors)
            found.weights[state[1]] = _four_bit(state[1], state[2], parts, tensor, plain)
            found.companions |= {key, *names[1:]}
        elif key.endswith(".SCB"):
            name, layout = (key.removesuffix("SCB") + end for end in ("weight", "weight_format"))
            codes = tensors.get(name)
            if not codes or codes.dtype.name != "int8" or codes.shape[:-1] != tensor.shape:
                raise _damaged(tensor)
            if layout in tensors and tensors[layout].scalar():
                raise UnsupportedError(
                    f"{tensor.origin}: {name} is int8 in a GPU's own layout; load and save it with "
                    "a recent bitsandbytes"
                )
            stored = FLOAT32, codes.shape, name, codes.origin
            found.weights[name] = EightBit(*stored, "bitsandbytes int8", (codes, tensor), plain)
            found.companions |= {key, layout}
    return found


def _four_bit(
    name: str, kind: str, parts: tuple[LazyTensor, ...], state: LazyTensor, plain: DType
) -> FourBit:
    text = stored_bytes(state)
    fields = parse_json_object(text, f"{state.origin}: {state.name}")
    match fields, fields.get("nested_blocksize", 0), fields.get("nested_offset", 0.0):
        case {"shape": [*shape], "blocksize": int(block)}, int(outer), int(offset) | float(offset):
            if _fits(shape, block, outer, parts):
                stored = FLOAT32, tuple(shape), name, state.origin, f"bitsandbytes {kind.upper()}"
                return FourBit(*stored, parts, plain, block, outer, offset)
    raise _damaged(state)


def _fits(shape: list[Any], block: int, outer: int, parts: tuple[LazyTensor, ...]) -> bool:
    if block <= 0 or block % 16 or outer < 0 or not all(type(n) is int and n > 0 for n in shape):
        return False
    count = math.prod(shape)
    blocks = -(-count // block)
    counts = [blocks, 16, *([-(-blocks // outer), 256] if outer else [])]
    return [part.count for part in parts[1:]] == counts and parts[0].size_bytes == -(-count // 2)


def _damaged(tensor: LazyTensor) -> InputError:
    return InputError(f"{tensor.origin}: {tensor.name} does not fit the tensors that go with it")
