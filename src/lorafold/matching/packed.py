"""Places modules whose factors are packed: fused parts and loralib's kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from lorafold.adapters.adapter import Module, Orientation
from lorafold.adapters.packings import FusedPacking, KernelPacking
from lorafold.errors import MismatchError
from lorafold.matching.names import WeightIndex, matrix_shape, shape_mismatch
from lorafold.matching.orientation import Orientations
from lorafold.matching.refs import WeightRef
from lorafold.methods.lora import Lora
from lorafold.placement import IndexMap, Placement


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
            f"multiple of the kernel size, {kernel}; if it was resized, make it again with "
            "`lorafold resize --base`"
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
