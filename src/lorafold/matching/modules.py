"""Where each module of an adapter lands."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from lorafold.adapters.adapter import Module
from lorafold.adapters.updates.base import Update
from lorafold.errors import MismatchError, UnsupportedError
from lorafold.layouts.placement import Placement
from lorafold.layouts.transformers import TRANSPOSED_EXPERTS
from lorafold.matching.experts import expert_sites, is_stack_transposed, unstack
from lorafold.matching.fitting import fit, misfit
from lorafold.matching.names import Catalogue, Site
from lorafold.matching.orientation import Orientations

Piece = tuple[Update, tuple[Placement, ...]]


@dataclass(frozen=True)
class Match:
    module: Module
    pieces: tuple[Piece, ...]  # one, or one for each expert

    @cached_property
    def targets(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(p.target for _, placements in self.pieces for p in placements))


def sites_of(module: Module, catalogue: Catalogue) -> list[Site]:
    if module.experts:
        return expert_sites(module, catalogue)
    site = catalogue.site(module.parameter)
    return [site] if site else []


def place(
    located: Mapping[Module, list[Site]], catalogue: Catalogue, orientations: Orientations
) -> Iterator[Match]:
    ways = {
        module: _ways(module, sites[0], catalogue, orientations)
        for module, sites in located.items()
        if not module.experts
    }
    votes = {
        found[0][0].transposed
        for module, found in ways.items()
        if len(found) == 1 and len(orientations.options(module, found[0][0].target)) > 1
    }
    owners: dict[Site, Module] = {}
    for module, sites in located.items():
        if (
            owner := owners.setdefault(sites[0], module)
        ) is not module and owner.kind == module.kind:
            raise MismatchError(
                f"{_origin(module)}: both {owner.name} and {module.name} change "
                f"{sites[0].targets[0]}; leave one of them out with --skip"
            )
        if module.experts:
            yield Match(module, tuple(unstack(module, sites, catalogue, orientations)))
            continue
        found = ways[module]
        transposed = len(found) > 1 and orientations.settle(module, sites[0].targets[0], votes)
        yield Match(module, ((module.update, found[transposed]),))


def _ways(
    module: Module, site: Site, catalogue: Catalogue, orientations: Orientations
) -> list[tuple[Placement, ...]]:
    """The placements for each way round that fits, the plain way first."""
    update, target = module.update, site.targets[0]
    if site.expert is None:
        options = orientations.options(module, target)
    elif site.part and orientations.model.model_type in TRANSPOSED_EXPERTS:
        raise UnsupportedError(
            f"{_origin(module)}: {module.name} has no rows of its own in {target}"
        )
    else:
        options = (is_stack_transposed(site, catalogue),)
    kernel = catalogue.specs[target].shape[2:]
    ways = [way for option in options if (way := fit(site, update.shape, option, catalogue))]
    if len(update.kernel) == len(kernel) and update.kernel != kernel:
        raise misfit(
            _origin(module), f"the kernel of {module.name}", update.kernel, site, catalogue
        )
    if not ways:
        raise misfit(_origin(module), module.name, update.shape, site, catalogue)
    return ways


def _origin(module: Module) -> str:
    return next(iter(module.tensors.values())).origin
