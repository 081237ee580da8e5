"""Modules that hold a pair for each of some parts of one weight, such as Q and V."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate

from lorafold.adapters.adapter import Module, Orientation
from lorafold.adapters.packings import Fused
from lorafold.adapters.updates.low_rank import LowRank
from lorafold.errors import MismatchError
from lorafold.layouts.placement import Placement, Run
from lorafold.matching.fitting import matrix_shape, misfit
from lorafold.matching.names import Catalogue
from lorafold.matching.orientation import Orientations
from lorafold.matching.sites import Site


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
