"""Follows transformers' conversion operations on strips of rows, without touching a value.

To support another operation, add a function to `_OPERATIONS` under its class name.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import Any

from lorafold.models.loading.conversions import Operation
from lorafold.models.loading.strips import StoredLayout, Strip, Strips, height_of, take_rows

Shape = tuple[int, ...]
_Tensor = tuple[Strips, ...]  # a matrix for each expert, or else just one
# The operations that begin by stacking each list of stored experts.
STACKING = ("MergeModulelist", "ErnieFuseAndSplitTextVisionExperts")


class _UnknownOperationError(Exception):
    """An error for a conversion that strips of rows cannot describe."""


@dataclass(frozen=True)
class _Context:
    """What an operation needs to know besides its input: the results' shapes, and the config."""

    targets: Sequence[Shape]
    is_stack: bool
    config: Mapping[str, Any]

    @property
    def row_axis(self) -> int:
        return int(self.is_stack)


def converted(
    operations: Sequence[Operation],
    sources: Mapping[str, Shape],
    targets: Mapping[str, Shape],
    groups: int,
    config: Mapping[str, Any],
) -> dict[str, StoredLayout]:
    """Returns the layout of each target of one of transformers' weight converters.

    `sources` are in the converter's order, as `groups` equal lists (one for each of its patterns).
    A layout has no matrices where an operation is unknown, or the shapes do not work out.
    """
    shapes = list(targets.values())
    acts_on_experts = any(op.name in STACKING or 1 in (op.dim, op.dim0) for op in operations) or (
        operations[0].name == "Inkling2LoopDequantizeExperts"
    )
    context = _Context(shapes, acts_on_experts and all(len(s) == 3 for s in shapes), config)
    if operations[0].name in STACKING:
        matrices = [_stored(name, shape, False)[0] for name, shape in sources.items()]
        count = len(matrices) // groups
        tensors = [tuple(matrices[i * count : (i + 1) * count]) for i in range(groups)]
    else:
        tensors = [_stored(name, shape, context.is_stack) for name, shape in sources.items()]
    try:
        for operation in operations:
            tensors = _OPERATIONS.get(operation.name, _unknown)(operation, tensors, context)
        _require(len(tensors) == len(shapes))
        _require(all(_has_shape(t, s, context) for t, s in zip(tensors, shapes, strict=True)))
    except _UnknownOperationError:
        return dict.fromkeys(targets, StoredLayout(tuple(sources)))
    return {
        name: StoredLayout(tuple(sources), tensor, context.is_stack)
        for name, tensor in zip(targets, tensors, strict=True)
    }


def copied(name: str, shape: Shape) -> StoredLayout:
    """Returns the layout of a parameter that is one stored tensor as it is."""
    return StoredLayout((name,), _stored(name, shape, False), is_copy=True)


def _stored(name: str, shape: Shape, is_stack: bool) -> _Tensor:
    if is_stack and len(shape) == 3:
        return tuple(
            (Strip(tensor=name, rows=range(shape[1]), width=shape[2], expert=e),)
            for e in range(shape[0])
        )
    return ((Strip(tensor=name, rows=range(math.prod(shape[:1])), width=math.prod(shape[1:])),),)


def _has_shape(tensor: _Tensor, shape: Shape, context: _Context) -> bool:
    experts, height, *rest = shape if context.is_stack else (1, *(shape or (1,)))
    return len(tensor) == experts and all(
        height_of(matrix) == height and all(strip.width == math.prod(rest) for strip in matrix)
        for matrix in tensor
    )


def _require(condition: bool) -> None:
    if not condition:
        raise _UnknownOperationError


def _unknown(operation: Operation, tensors: list[_Tensor], context: _Context) -> list[_Tensor]:
    raise _UnknownOperationError


def _picked(tensor: _Tensor, ranges: Sequence[range]) -> _Tensor:
    return tuple(tuple(chain(*(take_rows(matrix, rows) for rows in ranges))) for matrix in tensor)


def _stacked(operation: Operation, tensors: list[_Tensor], context: _Context) -> list[_Tensor]:
    _require(operation.dim == 0 and context.is_stack)
    return tensors


def _unquantised(operation: Operation, tensors: list[_Tensor], context: _Context) -> list[_Tensor]:
    """Passes on a weight that has no scales beside it, since nothing is then decoded."""
    _require(len(tensors) == 1)
    return tensors


def _deal_experts(operation: Operation, tensors: list[_Tensor], context: _Context) -> list[_Tensor]:
    """Fuses each expert's weights, and gives each target an equal run of the experts."""
    _require((operation.stack_dim, operation.concat_dim) == (0, 1))
    (fused,) = _concatenate(replace(operation, dim=1), tensors, context)
    each = -(-len(fused) // len(context.targets))
    return [fused[start : start + each] for start in range(0, len(fused), each)]


def _concatenate(operation: Operation, tensors: list[_Tensor], context: _Context) -> list[_Tensor]:
    _require(operation.dim == context.row_axis and len(set(map(len, tensors))) == 1)
    return [tuple(tuple(chain(*parts)) for parts in zip(*tensors, strict=True))]


def _split(operation: Operation, tensors: list[_Tensor], context: _Context) -> list[_Tensor]:
    heights = [shape[context.row_axis] for shape in context.targets]
    _require(operation.dim == context.row_axis and len(tensors) == 1)
    _require(sum(heights) == height_of(tensors[0][0]))
    ends = zip(accumulate(heights), heights, strict=True)
    return [_picked(tensors[0], [range(end - height, end)]) for end, height in ends]


def _pairs_apart(tensor: _Tensor, heads: int) -> _Tensor:
    """Within each head, puts the even rows before the odd ones."""
    height = height_of(tensor[0])
    _require(0 < 2 * heads <= height and height % (2 * heads) == 0)
    size = height // heads
    starts = range(0, height, size)
    return _picked(tensor, [range(s + odd, s + size, 2) for s in starts for odd in (0, 1)])


def _interleave(operation: Operation, tensors: list[_Tensor], context: _Context) -> list[_Tensor]:
    _require(operation.dim == context.row_axis and not operation.inverse and len(tensors) == 1)
    return [_pairs_apart(tensors[0], 1)]


def _permute_for_rope(
    operation: Operation, tensors: list[_Tensor], context: _Context
) -> list[_Tensor]:
    config = context.config.get(operation.subconfig_key or "") or context.config
    # After a cut into Q, K and V, it names the first two.
    names = operation.permute_layer_names
    _require(not operation.inverse)
    _require(names is None or (names == ["q_proj", "k_proj"] and len(tensors) == 3))
    count = len(names or tensors)
    heads: Any = config.get("num_attention_heads")
    _require(isinstance(heads, int))
    return [_pairs_apart(tensor, heads) for tensor in tensors[:count]] + tensors[count:]


def _transpose(operation: Operation, tensors: list[_Tensor], context: _Context) -> list[_Tensor]:
    axes = {context.row_axis, context.row_axis + 1}
    _require({operation.dim0, operation.dim1} == axes and len(tensors) == 1)
    if operation.check_dims and _has_shape(tensors[0], context.targets[0], context):
        return tensors
    _require(all(len(m) == 1 and m[0].rows == range(len(m[0].rows)) for m in tensors[0]))
    return [
        tuple(
            (replace(s, rows=range(s.width), width=len(s.rows), transposed=not s.transposed),)
            for (s,) in tensors[0]
        )
    ]


def _drop_padding(operation: Operation, tensors: list[_Tensor], context: _Context) -> list[_Tensor]:
    return [_picked(tensors[0], [range(context.targets[0][0])])]


_OPERATIONS: dict[str, Callable[[Operation, list[_Tensor], _Context], list[_Tensor]]] = {
    "MergeModulelist": _stacked,
    "ErnieFuseAndSplitTextVisionExperts": _deal_experts,
    "Inkling2LoopDequantizeExperts": _unquantised,
    "Chunk": _split,
    "Split": _split,
    "Concatenate": _concatenate,
    "Interleave": _interleave,
    "PermuteForRope": _permute_for_rope,
    "Transpose": _transpose,
    "Inkling2UnpadVocab": _drop_padding,
}
