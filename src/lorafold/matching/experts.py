"""Experts, which an adapter and a base may each hold stacked or one by one."""

from __future__ import annotations

from collections.abc import Iterator

from lorafold.adapters.adapter import Module, Orientation
from lorafold.adapters.updates.low_rank import LowRank
from lorafold.errors import MismatchError, UnsupportedError
from lorafold.layouts.placement import Placement
from lorafold.layouts.transformers import TRANSPOSED_EXPERTS
from lorafold.matching.fitting import fit, misfit
from lorafold.matching.names import Catalogue
from lorafold.matching.orientation import Orientations, unsettled
from lorafold.matching.sites import Site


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
