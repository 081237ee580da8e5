"""loralib's pairs, whose type of layer only the base shows."""

from __future__ import annotations

import math
from dataclasses import replace

from lorafold.adapters.adapter import Module
from lorafold.adapters.packings import Reshaped
from lorafold.errors import MismatchError
from lorafold.layouts.placement import Placement, Run
from lorafold.matching.fitting import misfit
from lorafold.matching.names import Catalogue
from lorafold.matching.sites import Site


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
