"""Where each module of an adapter lands."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from lorafold.adapters.adapter import Module
from lorafold.adapters.packings import Experts, Fused, Reshaped
from lorafold.adapters.sums import FactoredSum, Term
from lorafold.architectures.generic import TRANSPOSED_EXPERTS
from lorafold.errors import MismatchError, UnsupportedError
from lorafold.matching.names import Catalogue, fit, misfit
from lorafold.matching.orientation import Orientations, may_be_table
from lorafold.matching.packed import (
    as_kernel,
    expert_sites,
    is_stack_transposed,
    unfuse,
    unstack,
    with_layer_type,
)
from lorafold.matching.refs import Site
from lorafold.methods.updates import Update
from lorafold.models.model import Model
from lorafold.models.rotary import interleaving
from lorafold.placement import Placement, Run

Piece = tuple[Update, tuple[Placement, ...]]


@dataclass(frozen=True)
class Match:
    module: Module
    pieces: tuple[Piece, ...]  # one, or one for each expert or fused part

    @cached_property
    def targets(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(p.target for _, placements in self.pieces for p in placements))


def sites_of(module: Module, catalogue: Catalogue) -> list[Site]:
    if module.experts:
        return expert_sites(module, catalogue)
    site = catalogue.site(module.parameter)
    if not site and isinstance(module.packing, Reshaped):  # loralib wraps a convolution
        site = catalogue.site(f"{module.name}.conv.weight")
    return [site] if site else []


def place(
    located: Mapping[Module, list[Site]], catalogue: Catalogue, orientations: Orientations
) -> Iterator[Match]:
    located = {with_layer_type(m, sites[0], catalogue): sites for m, sites in located.items()}
    ways = {
        module: _ways(module, sites[0], catalogue, orientations)
        for module, sites in located.items()
        if not isinstance(module.packing, Experts | Fused)
    }
    votes = {
        found[0][0].transposed
        for module, found in ways.items()
        if len(found) == 1
        and len(orientations.options(module, found[0][0].target)) > 1
        and not (found[0][0].transposed and may_be_table(found[0][0].target, catalogue.specs))
    }
    owners: dict[Site, Module] = {}
    for module, sites in located.items():
        owner = owners.setdefault(sites[0], module)
        if owner is not module and owner.kind == module.kind:
            raise MismatchError(
                f"{module.origin}: both {owner.name} and {module.name} change "
                f"{sites[0].targets[0]}; leave one of them out with --skip"
            )
        if module.experts:
            yield Match(module, tuple(unstack(module, sites, catalogue, orientations)))
            continue
        if isinstance(module.packing, Fused):
            yield Match(module, tuple(unfuse(module, sites[0], catalogue, orientations)))
            continue
        found = ways[module]
        transposed = len(found) > 1 and orientations.settle(module, sites[0].targets[0], votes)
        yield Match(module, ((_in_halves(module, orientations.model), found[transposed]),))


def _in_halves(module: Module, model: Model) -> Update:
    """With its rows in transformers' order, from which placements start."""
    update = module.update
    runs = interleaving(module.parameter, update.shape[0], model) if module.is_interleaved else None
    if not runs:
        return update
    return FactoredSum(
        (Term(update, 1.0, tuple(Run(new, old) for old, new in runs)),), update.shape
    )


def _ways(
    module: Module, site: Site, catalogue: Catalogue, orientations: Orientations
) -> list[tuple[Placement, ...]]:
    """The placements for each way round that fits, the plain way first."""
    update, target = module.update, site.targets[0]
    if isinstance(module.packing, Reshaped) and module.packing.kernel:
        return [(as_kernel(module, site, catalogue),)]
    if site.expert is None:
        options = orientations.options(module, target)
    elif site.part and orientations.model.model_type in TRANSPOSED_EXPERTS:
        raise UnsupportedError(f"{module.origin}: {module.name} has no rows of its own in {target}")
    else:
        options = (is_stack_transposed(site, catalogue),)
    kernel = catalogue.specs[target].shape[2:]
    ways = [way for option in options if (way := fit(site, update.shape, option, catalogue))]
    if len(update.kernel) == len(kernel) and update.kernel != kernel:
        raise misfit(module.origin, f"the kernel of {module.name}", update.kernel, site, catalogue)
    if not ways:
        raise misfit(module.origin, module.name, update.shape, site, catalogue)
    return ways
