"""Finds and places experts, whichever way the adapter and the base each lay them out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count, takewhile

from lorafold.adapters.adapter import Module, Orientation
from lorafold.adapters.expert_axis import ExpertFactors
from lorafold.architectures.core.experts import (
    ALTERNATING_GATES,
    GATE_AND_UP,
    IN_LIST,
    NUMBERED_LAYERS,
    ONE_BY_ONE,
    TRANSPOSED_UNKNOWN_TO_PEFT,
)
from lorafold.architectures.core.name_tables import RowSpan
from lorafold.architectures.registry import model_type_named
from lorafold.errors import MismatchError, UnsupportedError
from lorafold.matching.names import WeightIndex, fit_placements, shape_mismatch
from lorafold.matching.orientation import Orientations, unsettled
from lorafold.matching.refs import WeightRef
from lorafold.methods.lora import Lora
from lorafold.models.model import Model
from lorafold.placement import IndexMap, Placement
from lorafold.storage.tensors import MetaTensor, TensorSpec

_HALVES = (RowSpan(0, 1, 2), RowSpan(1, 2, 2))
_FUSED_ENDINGS = (("gate_up_proj", "down_proj"), ("input_linear.weight", "output_linear.weight"))


def expert_refs(module: Module, weight_index: WeightIndex) -> list[WeightRef]:
    """Returns where the base has each expert of a stacked module, or nothing if it has none."""
    refs = stack_refs(module.parameter, weight_index)
    if refs and len(refs) != module.experts:
        raise MismatchError(
            f"{module.name} was trained on {module.experts} experts, but {weight_index.label} has "
            f"{len(refs)}; was it trained on another model?"
        )
    return refs


def stack_refs(parameter: str, weight_index: WeightIndex) -> list[WeightRef]:
    """Returns where the base stores each expert of a parameter that is stacked in memory."""
    parent, _, layer = parameter.rpartition(".")
    stack = weight_index.name(parameter)
    first = WeightRef((stack,), expert=0) if stack else None
    first = first or one_expert_ref(f"{parent}.0.{layer}.weight", weight_index)
    if not first:
        return weight_index.loaded.expert_refs(parameter) if weight_index.loaded else []
    if first.expert is not None:
        return [replace(first, expert=e) for e in range(_length(first, weight_index))]
    if not all(".0." in name for name in first.targets):
        return []
    renumbered = (replace(first, targets=_of_expert(first.targets, e)) for e in count())
    return list(takewhile(lambda ref: weight_index.specs.keys() >= set(ref.targets), renumbered))


def _of_expert(names: tuple[str, ...], expert: int) -> tuple[str, ...]:
    """Returns the names of another expert's weights, given those of the first."""
    return tuple(f".{expert}.".join(name.rsplit(".0.", 1)) for name in names)


def _length(ref: WeightRef, weight_index: WeightIndex) -> int:
    shape = weight_index.specs[ref.targets[0]].shape
    return shape[0] if len(shape) == 3 else 0


def one_expert_ref(parameter: str, weight_index: WeightIndex) -> WeightRef | None:
    """Returns where the base has one expert's weight, or None if the name is not of such a one."""
    if not (found := ONE_BY_ONE.fullmatch(parameter) or IN_LIST.fullmatch(parameter)):
        return None
    if ref := weight_index.ref_by_tables(parameter):
        return ref
    parent, expert, layer = found.group("parent", "expert", "layer")
    for name in (layer, NUMBERED_LAYERS.get(layer, layer)):
        if ref := weight_index.ref_by_tables(f"{parent}.{expert}.{name}.weight"):
            return ref
    if listed := weight_index.name(f"{parent}.{layer}s.{expert}.weight"):
        return WeightRef((listed,))
    if layer in GATE_AND_UP:
        fused = weight_index.name(f"{parent}.gate_up_projs.{expert}.weight")
        return WeightRef((fused,), part=_HALVES[GATE_AND_UP.index(layer)]) if fused else None
    gate, up = (weight_index.name(f"{parent}.{part}") for part in GATE_AND_UP)
    if layer != "gate_up_proj" or not gate or not up:
        return None
    return WeightRef((gate, up), expert=int(expert))


def is_stack_transposed(ref: WeightRef, weight_index: WeightIndex) -> bool:
    """Says whether experts are stacked as (in, out), as a layer's two stacks show."""
    return ref.expert is not None and bool(_shown_by_shapes(ref.targets[0], weight_index.specs))


def _shown_by_shapes(stack: str, specs: Mapping[str, TensorSpec]) -> bool | None:
    """Compares a layer's two stacks, of which one has twice as many outputs as the other inputs."""
    for endings in _FUSED_ENDINGS:
        if ending := next(filter(stack.endswith, endings), None):
            widening, narrowing = (specs.get(stack.removesuffix(ending) + e) for e in endings)
            if widening and narrowing and len(narrowing.shape) == 3:
                _, height, width = narrowing.shape
                ways = {(width, 2 * height): True, (2 * width, height): False}
                return next((way for s, way in ways.items() if s == widening.shape[1:]), None)
    return None


def stack_orientation(stack: str, model: Model) -> bool | None:
    """Says whether a stack holds its experts as (in, out), or None if nothing shows that."""
    if model.checkpoint.metadata.get("format") == "mlx" and stack.endswith(".weight"):
        return False  # mlx-lm turns those of every family
    if (shown := _shown_by_shapes(stack, model.weights)) is not None:
        return shown
    is_listed = model_type_named(model.model_type).has_transposed_experts
    return is_listed or model.model_type in TRANSPOSED_UNKNOWN_TO_PEFT or None


def place_expert(
    module: Module,
    shapes: Mapping[bool, tuple[int, int]],
    ref: WeightRef,
    weight_index: WeightIndex,
    orientations: Orientations,
) -> tuple[Placement, ...]:
    """Returns where an update lands that has the true inputs and outputs of one expert's layer.

    `shapes` has the update's (out, in) for a base that is transposed, and for one that is not.
    """
    model, target = orientations.model, ref.targets[0]
    known = False if ref.expert is None else stack_orientation(target, model)
    ways = {
        way: placements
        for way in ((False, True) if known is None else (known,))
        if (placements := _fitted(ref, shapes[way], way, weight_index, model))
    }
    if not ways:
        raise shape_mismatch(module.origin, module.name, shapes[False], ref, weight_index)
    if len(ways) == 1:
        return next(iter(ways.values()))
    if (declared := orientations.declared(target)) is not None:
        return ways[declared]
    if not (stack := weight_index.loaded and weight_index.loaded.parameter(target)):
        raise unsettled(target, model)
    return ways[stack.is_transposed]


def _fitted(
    ref: WeightRef,
    shape: tuple[int, int],
    transposed: bool,
    weight_index: WeightIndex,
    model: Model,
) -> tuple[Placement, ...]:
    """Returns an expert's placements, where the rows of the gate and `up` may alternate."""
    if not (placements := fit_placements(ref, shape, transposed, weight_index)):
        return ()
    if ref.rows:
        return placements
    if len(placements) == 2 and model.model_type in ALTERNATING_GATES:
        return tuple(
            replace(placement, rows=(IndexMap(range(part, shape[0], 2), range(shape[0] // 2)),))
            for part, placement in enumerate(placements)
        )
    if ref.part and ref.part in _HALVES and _alternates(placements[0], model):
        rows = IndexMap(range(shape[0]), range(ref.part.start, 2 * shape[0], 2))
        return (replace(placements[0], rows=(rows,)),)
    return placements


def _alternates(placement: Placement, model: Model) -> bool:
    """Says whether a weight that fuses the gate and `up` has their rows in turn."""
    if not model.model_type and (placement.transposed or IN_LIST.fullmatch(placement.target)):
        raise MismatchError(
            f"{model.label} has no config.json, which tells whether the gate's rows in "
            f"{placement.target} come first, as in Llama 4, or alternate, as in gpt-oss; put it "
            "beside the weights"
        )
    return model.model_type in ALTERNATING_GATES


def unstack(
    module: Module, refs: list[WeightRef], weight_index: WeightIndex, orientations: Orientations
) -> Iterator[tuple[Lora, tuple[Placement, ...]]]:
    """Yields the low-rank pair of each expert in a stacked module, with its placements.

    PEFT's pairs come the way round that the base stores its experts, and others as (out, in).
    """
    update = module.update
    if not isinstance(update, Lora | ExpertFactors) or module.needs_base:
        raise UnsupportedError(
            f"{module.origin}: {module.name} is {module.kind} on stacked experts, which is not "
            "supported; merge it with its trainer's own tools"
        )
    if isinstance(update, ExpertFactors):
        shapes = dict.fromkeys((False, True), update.shape)
        first = place_expert(module, shapes, refs[0], weight_index, orientations)
        for ref, own in zip(refs, update.pairs(), strict=True):
            if ref.expert is not None and ref.targets == refs[0].targets:
                yield own, tuple(replace(placement, expert=ref.expert) for placement in first)
            else:
                yield own, place_expert(module, shapes, ref, weight_index, orientations)
        return
    for ref, own in zip(refs, module.packing.split_on_disk(update), strict=True):
        if ref.part in _HALVES and not ref.rows:  # the base is not laid out as the trained model
            shapes = dict.fromkeys((False, True), own.shape)
            yield own, place_expert(module, shapes, ref, weight_index, orientations)
            continue
        ways = [
            (way, _fitted(ref, way.shape, False, weight_index, orientations.model))
            for way in (own, own.T)
        ]
        ways = [way for way in ways if way[1]]
        if not ways:
            raise shape_mismatch(update.up.stored.origin, module.name, own.shape, ref, weight_index)
        yield ways[len(ways) > 1 and _is_flipped(module, ref, weight_index, orientations)]


def _is_flipped(
    module: Module, ref: WeightRef, weight_index: WeightIndex, orientations: Orientations
) -> bool:
    """Says whether a square expert's factors give the transpose of its stored update."""
    model, target = orientations.model, ref.targets[0]
    has_base = not isinstance(model.weights.get(target), MetaTensor)
    if has_base and (declared := orientations.declared(target)) is not None:
        return declared
    transposed = model_type_named(model.model_type).has_transposed_experts
    if has_base and not transposed and is_stack_transposed(ref, weight_index):
        if not (stack := weight_index.loaded and weight_index.loaded.parameter(module.parameter)):
            raise unsettled(target, model)
        transposed = stack.is_transposed
    if model.model_type == "gpt_oss" and ref.expert is None:  # linear layers, which are (out, in)
        return module.orientation is Orientation.REVERSED
    if module.orientation is Orientation.TRANSPOSED:
        return True
    return transposed != (module.orientation is Orientation.REVERSED)
