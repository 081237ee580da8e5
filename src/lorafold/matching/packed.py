"""loralib's pairs, whose type of layer only the base shows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

from lorafold.adapters.adapter import Module, Orientation
from lorafold.adapters.packings import Fused, Reshaped
from lorafold.architectures.generic import TRANSPOSED_EXPERTS
from lorafold.errors import MismatchError, UnsupportedError
from lorafold.matching.names import Catalogue, fit, matrix_shape, misfit
from lorafold.matching.orientation import Orientations, unsettled
from lorafold.matching.refs import Site
from lorafold.methods.lora import LowRank
from lorafold.placement import Placement, Run


def expert_sites(module: Module, catalogue: Catalogue) -> list[Site]:
    """One for each expert of a stacked module; none if the base has no such layer."""
    sites = stack_sites(module.parameter, catalogue)
    if sites and len(sites) != module.experts:
        raise MismatchError(
            f"{module.name} was trained on {module.experts} experts, but {catalogue.label} has "
            f"{len(sites)}; was it trained on another model?"
        )
    return sites


def stack_sites(parameter: str, catalogue: Catalogue) -> list[Site]:
    """Returns where the base stores each expert of a parameter that is stacked in memory."""
    if stack := catalogue.name(parameter):
        return [Site((stack,), expert=e) for e in range(catalogue.specs[stack].shape[0])]
    parent, _, layer = parameter.rpartition(".")
    sites: list[Site] = []
    while site := catalogue.site_by_tables(f"{parent}.{len(sites)}.{layer}.weight"):
        if site.expert is not None:
            break
        sites.append(site)
    return sites or (catalogue.loaded.expert_sites(parameter) if catalogue.loaded else [])


def unstack(
    module: Module, sites: list[Site], catalogue: Catalogue, orientations: Orientations
) -> Iterator[tuple[LowRank, tuple[Placement, ...]]]:
    """PEFT gives an expert consecutive rows of `down`, but strided columns of `up`."""
    update, count = module.update, module.experts
    if not isinstance(update, LowRank) or module.magnitude or module.initial:
        raise UnsupportedError(f"{module.name}: {module.kind} on stacked experts is not supported")
    rank = update.rank // count
    for expert, site in enumerate(sites):
        own = LowRank(
            update.up.cut(columns=range(expert, update.rank, count)),
            update.down.cut(range(expert * rank, (expert + 1) * rank)),
        )
        ways = [(way, fit(site, way.shape, False, catalogue)) for way in (own, own.T)]
        ways = [way for way in ways if way[1]]
        if not ways:
            raise misfit(update.up.stored.origin, module.name, own.shape, site, catalogue)
        yield ways[len(ways) > 1 and _is_flipped(module, site, catalogue, orientations)]


def _is_flipped(
    module: Module, site: Site, catalogue: Catalogue, orientations: Orientations
) -> bool:
    """Whether a square expert's factors give the transpose of the stored matrix's update."""
    if (declared := orientations.declared(site.targets[0])) is not None:
        return declared
    transposed = orientations.model.model_type in TRANSPOSED_EXPERTS
    if not transposed and is_stack_transposed(site, catalogue):
        if not (stack := catalogue.loaded and catalogue.loaded.parameter(module.parameter)):
            raise unsettled(site.targets[0], orientations.model)
        transposed = stack.is_transposed
    if module.orientation is Orientation.TRANSPOSED:
        return True
    return transposed != (module.orientation is Orientation.REVERSED)


def is_stack_transposed(site: Site, catalogue: Catalogue) -> bool:
    """Whether experts are stacked as (in, out), which the two stacks of a layer show together."""
    parent = site.targets[0].rpartition(".")[0]
    widening, narrowing = (catalogue.specs.get(f"{parent}.{p}_proj") for p in ("gate_up", "down"))
    if site.expert is None or not widening or not narrowing:
        return False
    return widening.shape[1:] == (narrowing.shape[-1], 2 * narrowing.shape[-2])


def unfuse(
    module: Module, site: Site, catalogue: Catalogue, orientations: Orientations
) -> Iterator[tuple[LowRank, tuple[Placement, ...]]]:
    update, packing, target = module.update, module.packing, site.targets[0]
    assert isinstance(update, LowRank) and isinstance(packing, Fused)
    (rows, width), origin = update.shape, update.up.stored.origin
    stored = matrix_shape(catalogue.specs[target])
    ways = [
        transposed
        for transposed in ((False,) if module.orientation is Orientation.PLAIN else (False, True))
        for height, columns in [stored[::-1] if transposed else stored]
        if columns == width and (height == packing.height if packing.height else height >= rows)
    ]
    if not ways or site != Site((target,)):
        raise misfit(origin, module.name, (packing.height or rows, width), site, catalogue)
    transposed = orientations.settle(module, target, set()) if len(ways) > 1 else ways[0]
    if not packing.shares or (not packing.runs and stored[transposed] > rows):
        raise MismatchError(
            f"{origin}: {module.name} adapts {packing.count} of the parts of {target}, and the "
            "files do not say which; pass --fused-parts, which is 1,0,1 for Q and V"
        )
    rank = update.rank // packing.count
    for part, (share, end) in enumerate(
        zip(packing.shares, accumulate(packing.shares), strict=True)
    ):
        down = update.down.cut(range(part * rank, (part + 1) * rank))
        runs = packing.runs[part] if packing.runs else (Run.of(share, 0, end - share),)
        placement = Placement(target, stored, runs, (Run.of(width),), transposed)
        yield LowRank(update.up.cut(range(end - share, end)), down), (placement,)


def with_layer_type(module: Module, site: Site, catalogue: Catalogue) -> Module:
    """A convolution's factors have the inner size rank × kernel, but the scale alpha / rank."""
    packing, spec = module.packing, catalogue.specs[site.targets[0]]
    if not isinstance(packing, Reshaped):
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
    return replace(module, packing=Reshaped(kernel), scale=scale)


def as_kernel(module: Module, site: Site, catalogue: Catalogue) -> Placement:
    (rows, columns), spec = module.update.shape, catalogue.specs[site.targets[0]]
    if rows * columns != spec.count or columns % (spec.shape[1] * spec.shape[2]):
        raise misfit(module.origin, module.name, (rows, columns), site, catalogue)
    return Placement(site.targets[0], (rows, columns), (Run.of(rows),), (Run.of(columns),))


def may_be_convolution(module: Module) -> bool:
    """Of an odd kernel. Nearly every linear layer has the shapes of an even one."""
    is_open = isinstance(module.packing, Reshaped) and module.packing.kernel is None
    return is_open and math.gcd(module.rank or 0, *module.update.shape, 3 * 5 * 7) > 1
