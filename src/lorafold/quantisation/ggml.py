"""GGUF's blocks, through the gguf package. Q8_0, which most merges write, also has a faster way."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from lorafold.deferred import gguf, numpy, torch
from lorafold.errors import InputError, OutputError, UnsupportedError
from lorafold.linalg.precision import all_finite
from lorafold.quantisation.base import Encoded, Encoder, QuantisedWeight, at_random, read_range
from lorafold.quantisation.unexplained import Neighbours, Unexplained
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.dtypes import FLOAT32, GgmlType
from lorafold.storage.gguf import dtype_of
from lorafold.storage.tensors import LazyTensor, TensorSpec

_Q8_0 = 8
_NO_PART_OF_A_WEIGHT = (".input_scale", ".lora_a", ".lora_b")
_EVENLY_SPACED = ("Q4_0", "Q4_1", "Q5_0", "Q5_1")  # their blocks begin with the step, in float16


@dataclass(frozen=True, eq=False)
class Ggml(QuantisedWeight):
    kind: GgmlType

    @property
    def unit(self) -> int:
        return self.kind.elements

    def decode(self, elements: range) -> torch.Tensor:
        start, stop = (
            n // self.unit * self.kind.block_bytes for n in (elements.start, elements.stop)
        )
        try:
            return _decode(read_range(self.parts[0], start, stop), self.kind)
        except NotImplementedError:
            raise UnsupportedError(
                f"{self.origin}: {self.name} is {self.kind.name}, which gguf cannot decode"
            ) from None

    def encoder(self) -> Encoder:
        kind = self.kind if _can_encode(self.kind) else dtype_of(_Q8_0)
        assert isinstance(kind, GgmlType)
        return _Encoder(self, kind)


class _Encoder(Encoder):
    def __init__(self, weight: Ggml, kind: GgmlType) -> None:
        *rows, size_bytes = weight.parts[0].shape
        length = size_bytes // weight.kind.block_bytes * weight.kind.elements
        self._weight, self._kind, self.name, self.unit = weight, kind, kind.name, kind.elements
        self.specs = [TensorSpec(kind, (*rows, length // kind.elements * kind.block_bytes))]
        self.can_round_stochastically = kind.number == _Q8_0 or kind.name in _EVENLY_SPACED

    def offsets(self, start: int) -> Sequence[int]:
        return [start // self.unit * self._kind.block_bytes]

    def encode(
        self,
        values: torch.Tensor,
        start: int,
        generator: torch.Generator | None,
        decode: bool,
        doublings: int,
    ) -> Encoded:
        kind, blocks = self._kind, values.view(-1, self.unit)
        if kind.number == _Q8_0:
            steps = blocks.abs().amax(1, keepdim=True).div_(127)
            codes = blocks * steps.reciprocal().nan_to_num_(0.0, 0.0)
            codes = at_random(codes, generator).clamp_(-127, 127) if generator else codes.round_()
            stored = torch.cat([steps.half().view(torch.int8), codes.to(torch.int8)], 1)
            stored = stored.cpu().view(torch.uint8)
        else:
            stored = _encode(blocks := blocks.cpu(), kind)
            if generator and kind.name in _EVENLY_SPACED:
                near, steps = _decode(stored, kind).view_as(blocks), _steps(stored).abs()
                moves = at_random(((blocks - near) / steps).nan_to_num_(0.0, 0.0, 0.0), generator)
                low, high = near.aminmax(dim=1, keepdim=True)
                stored = _encode(moves.mul_(steps).add_(near).clamp_(low, high), kind)
        if self.can_round_stochastically and not all_finite(_steps(stored)):
            raise OutputError(f"{self._weight.name} overflows {kind.name}; use --dtype float32")
        return Encoded([stored.view(-1)], _decode(stored, kind).to(values) if decode else None)


def _steps(blocks: torch.Tensor) -> torch.Tensor:
    return blocks.view(torch.float16)[:, :1].float()


def _decode(stored: torch.Tensor, kind: GgmlType) -> torch.Tensor:
    blocks = stored.view(-1, kind.block_bytes)
    if kind.number == _Q8_0:
        return blocks[:, 2:].view(torch.int8).float().mul_(_steps(blocks)).view(-1)
    with numpy.errstate(all="ignore"):  # what is not finite is refused later, by name
        values = gguf.dequantize(blocks.view(1, -1).numpy(), gguf.GGMLQuantizationType(kind.number))
    return torch.from_numpy(values).view(-1)


def _encode(blocks: torch.Tensor, kind: GgmlType) -> torch.Tensor:
    with numpy.errstate(all="ignore"):
        stored = gguf.quantize(blocks.view(1, -1).numpy(), gguf.GGMLQuantizationType(kind.number))
    return torch.from_numpy(stored).view(-1, kind.block_bytes)


@cache
def _can_encode(kind: GgmlType) -> bool:
    with suppress(NotImplementedError):
        return _encode(torch.ones(kind.elements, dtype=torch.float32), kind) is not None
    return False


def logical(checkpoint: Checkpoint) -> dict[str, LazyTensor]:
    """ComfyUI's converter reshapes tensors whose rows are no whole blocks, and notes that."""
    tensors: dict[str, LazyTensor] = {}
    neighbours = Neighbours(checkpoint.tensors)
    for name, tensor in checkpoint.tensors.items():
        if isinstance(kind := tensor.dtype, GgmlType):
            shape = (*tensor.shape[:-1], tensor.shape[-1] // kind.block_bytes * kind.elements)
            tensor = Ggml(FLOAT32, shape, name, tensor.origin, f"GGUF {kind.name}", (tensor,), kind)
        if (gguf_field := checkpoint.gguf_field(f"comfy.gguf.orig_shape.{name}")) is not None:
            is_shape = isinstance(gguf_field, tuple) and all(
                type(n) is int and n > 0 for n in gguf_field
            )
            if not is_shape or math.prod(gguf_field) != tensor.count:
                raise InputError(f"{tensor.origin} notes a shape for {name} that does not fit it")
            tensor = replace(tensor, shape=gguf_field)
        # llama.cpp multiplies a layer of any type by the `.scale` beside it, as for NVFP4.
        beside = neighbours.of(name) if name.endswith(".weight") and tensor.shape[1:] else []
        if strays := [other for other in beside if not other.endswith(_NO_PART_OF_A_WEIGHT)]:
            tensor = Unexplained.of(
                (checkpoint.tensors[name],), tensor.shape, f"beside {strays[0]}"
            )
        tensors[name] = tensor
    return tensors
