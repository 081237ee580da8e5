"""Places modules whose factors are packed: stacked experts, fused parts and loralib's kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from lorafold.adapters.adapter import Module, Orientation
from lorafold.adapters.packings import FusedPacking, KernelPacking
from lorafold.architectures.registry import model_type_named
from lorafold.errors import MismatchError, UnsupportedError
from lorafold.matching.names import WeightIndex, fit_placements, matrix_shape, shape_mismatch
from lorafold.matching.orientation import Orientations, unsettled
from lorafold.matching.refs import WeightRef
from lorafold.methods.lora import Lora
from lorafold.placement import IndexMap, Placement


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
    if stack := weight_index.name(parameter):
        return [WeightRef((stack,), expert=e) for e in range(weight_index.specs[stack].shape[0])]
    parent, _, layer = parameter.rpartition(".")
    refs: list[WeightRef] = []
    while ref := weight_index.ref_by_tables(f"{parent}.{len(refs)}.{layer}.weight"):
        if ref.expert is not None:
            break
        refs.append(ref)
    return refs or (weight_index.loaded.expert_refs(parameter) if weight_index.loaded else [])


def unstack(
    module: Module, refs: list[WeightRef], weight_index: WeightIndex, orientations: Orientations
) -> Iterator[tuple[Lora, tuple[Placement, ...]]]:
    """Yields the low-rank pair of each expert in a stacked module, with its placements."""
    update = module.update
    if not isinstance(update, Lora) or module.needs_base:
        raise UnsupportedError(f"{module.name}: {module.kind} on stacked experts is not supported")
    for ref, own in zip(refs, module.packing.split_on_disk(update), strict=True):
        ways = [(way, fit_placements(ref, way.shape, False, weight_index)) for way in (own, own.T)]
        ways = [way for way in ways if way[1]]
        if not ways:
            raise shape_mismatch(update.up.stored.origin, module.name, own.shape, ref, weight_index)
        yield ways[len(ways) > 1 and _is_flipped(module, ref, weight_index, orientations)]


def _is_flipped(
    module: Module, ref: WeightRef, weight_index: WeightIndex, orientations: Orientations
) -> bool:
    """Says whether a square expert's factors give the transpose of its stored update."""
    if (declared := orientations.declared(ref.targets[0])) is not None:
        return declared
    transposed = model_type_named(orientations.model.model_type).has_transposed_experts
    if not transposed and is_stack_transposed(ref, weight_index):
        if not (stack := weight_index.loaded and weight_index.loaded.parameter(module.parameter)):
            raise unsettled(ref.targets[0], orientations.model)
        transposed = stack.is_transposed
    if module.orientation is Orientation.TRANSPOSED:
        return True
    return transposed != (module.orientation is Orientation.REVERSED)


def is_stack_transposed(ref: WeightRef, weight_index: WeightIndex) -> bool:
    """Says whether experts are stacked as (in, out), as a layer's two stacks show."""
    parent = ref.targets[0].rpartition(".")[0]
    widening, narrowing = (
        weight_index.specs.get(f"{parent}.{p}_proj") for p in ("gate_up", "down")
    )
    if ref.expert is None or not widening or not narrowing:
        return False
    return widening.shape[1:] == (narrowing.shape[-1], 2 * narrowing.shape[-2])


def unfuse(
    module: Module, ref: WeightRef, weight_index: WeightIndex, orientations: Orientations
) -> Iterator[tuple[Lora, tuple[Placement, ...]]]:
    """Yields the low-rank pair of each adapted part of a fused weight, with its placement."""
    update, packing, target = module.update, module.packing, ref.targets[0]
    assert isinstance(update, Lora) and isinstance(packing, FusedPacking)
    (rows, width), origin = update.shape, update.up.stored.origin
    stored = matrix_shape(weight_index.specs[target])
    ways = [
        transposed
        for transposed in ((False,) if module.orientation is Orientation.PLAIN else (False, True))
        for height, columns in [stored[::-1] if transposed else stored]
        if columns == width and (height == packing.height if packing.height else height >= rows)
    ]
    if not ways or ref != WeightRef((target,)):
        raise shape_mismatch(
            origin, module.name, (packing.height or rows, width), ref, weight_index
        )
    transposed = orientations.settle(module, target, set()) if len(ways) > 1 else ways[0]
    if not packing.shares or (not packing.runs and stored[transposed] > rows):
        raise MismatchError(
            f"{origin}: {module.name} adapts {packing.count} of the parts of {target}, and the "
            "files do not say which; pass --fused-parts, which is 1,0,1 for Q and V"
        )
    for part, pair in enumerate(packing.split_on_disk(update)):
        in_place = IndexMap.of(packing.shares[part], 0, sum(packing.shares[:part]))
        runs = packing.runs[part] if packing.runs else (in_place,)
        yield (
            pair,
            (
                Placement(
                    target, stored, rows=runs, columns=(IndexMap.of(width),), transposed=transposed
                ),
            ),
        )


def with_layer_type(module: Module, ref: WeightRef, weight_index: WeightIndex) -> Module:
    """Returns a loralib module with the packing and scale that the base's layer shows.

    A convolution's factors have the inner size rank × kernel, but the scale alpha / rank.
    """
    packing, spec = module.packing, weight_index.specs[ref.targets[0]]
    if not isinstance(packing, KernelPacking):
        return module
    if packing.otherwise and math.prod(module.update.shape) < spec.count:
        return replace(module, packing=packing.otherwise)
    kernel, scale = (*spec.shape, 0, 0, 0)[2], module.scale
    if kernel and (module.rank or 0) % kernel:
        raise MismatchError(
            f"{module.origin}: {module.name} has the inner size {module.rank}, where loralib has a "
            f"multiple of the kernel size, {kernel}; if it was resized, resize it with --base"
        )
    if kernel and scale.divisor:
        scale = replace(scale, divisor=scale.divisor / kernel)
    return replace(module, packing=KernelPacking(kernel), scale=scale)


def as_kernel(module: Module, ref: WeightRef, weight_index: WeightIndex) -> Placement:
    """Returns the placement of loralib's product in a convolution's weight, element by element."""
    (rows, columns), spec = module.update.shape, weight_index.specs[ref.targets[0]]
    if rows * columns != spec.count or columns % (spec.shape[1] * spec.shape[2]):
        raise shape_mismatch(module.origin, module.name, (rows, columns), ref, weight_index)
    return Placement(
        ref.targets[0], (rows, columns), rows=(IndexMap.of(rows),), columns=(IndexMap.of(columns),)
    )


def may_be_convolution(module: Module) -> bool:
    """Says whether a loralib module has the shapes of a convolution with an odd kernel.

    Even kernels are not considered, since nearly every linear layer has their shapes.
    """
    is_open = isinstance(module.packing, KernelPacking) and module.packing.kernel is None
    return is_open and math.gcd(module.rank or 0, *module.update.shape, 3 * 5 * 7) > 1
