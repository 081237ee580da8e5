"""Works out the shapes that a conversion gives, where no model in memory shows them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from lorafold.models.loading.conversions import Conversion, Operation
from lorafold.models.loading.operations import STACKING, Shape

_SAME_SHAPE = ("Interleave", "PermuteForRope", "Inkling2LoopDequantizeExperts")


def result_shapes(
    conversion: Conversion, sources: Sequence[Shape], groups: int, config: Mapping[str, Any]
) -> list[Shape] | None:
    """Returns the shape of each of a conversion's targets, or None if they are not known.

    `sources` are `groups` equal lists, one for each pattern. `config` is the whole model's.
    """
    shapes, count = list(sources), len(conversion.targets)
    settings = {**config, **_language(config), **_language(conversion.config or {})}
    try:
        for step in conversion.operations:
            if step.name in STACKING:
                shapes = _stacks(step, shapes, groups, count)
            shapes = _after(step, shapes, count, settings)
    except (LookupError, ArithmeticError, TypeError, ValueError):  # a setting or an axis is missing
        return None
    return shapes if len(shapes) == count else None


def _stacks(step: Operation, shapes: list[Shape], groups: int, count: int) -> list[Shape]:
    """Returns a stack for each list of experts, or ERNIE's fused stack for each of its targets."""
    experts = len(shapes) // groups
    if step.name == "MergeModulelist":
        return [(experts, *shape) for shape in shapes[::experts]]
    each = experts // count
    return [(each, groups * height, *rest) for height, *rest in shapes[:experts:each]]


def _after(
    step: Operation, shapes: list[Shape], count: int, settings: Mapping[str, Any]
) -> list[Shape]:
    first = shapes[0]
    match step.name:
        case name if name in STACKING or name in _SAME_SHAPE:
            return shapes
        case "Concatenate":
            return [_with(first, step.dim, sum(shape[step.dim] for shape in shapes))]
        case "Chunk":
            return [_with(first, step.dim, first[step.dim] // count)] * count
        case "Split":
            shares = _shares(count, settings)
            return [_with(first, step.dim, first[step.dim] * n // sum(shares)) for n in shares]
        case "Transpose" if not step.check_dims:
            return [_with(_with(first, step.dim0, first[step.dim1]), step.dim1, first[step.dim0])]
        case "Inkling2UnpadVocab":
            return [_with(first, 0, int(settings["unpadded_vocab_size"]))]
    raise LookupError(step.name)


def _shares(count: int, settings: Mapping[str, Any]) -> list[int]:
    """Returns the proportions of Q, K and V, or of a gated delta net's QKV, Z, B and A."""
    if count == 3:
        return [settings["num_attention_heads"], *[settings["num_key_value_heads"]] * 2]
    heads = settings["linear_num_value_heads"]
    keys = settings["linear_num_key_heads"] * settings["linear_key_head_dim"]
    values = heads * settings["linear_value_head_dim"]
    return [2 * keys + values, values, heads, heads]


def _language(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return text if isinstance(text := config.get("text_config"), dict) else config


def _with(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis:][1:])
