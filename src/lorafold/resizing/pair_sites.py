"""Finds where the pairs of a resized adapter act in the running model, by way of a merge's plan."""

from __future__ import annotations

from dataclasses import replace

from lorafold.calibration.adapters.sites import Site, SiteFinder
from lorafold.calibration.causal.parameters import CausalModel
from lorafold.deferred import torch
from lorafold.linalg.factored import Factors
from lorafold.linalg.precision import Precision
from lorafold.matching.modules import Piece
from lorafold.merging.planning import MergePlan
from lorafold.methods.updates import LowRankUpdate
from lorafold.resizing.modules import ResizeModule, resize_modules_of
from lorafold.resizing.plans import AdapterPlan

PairKey = tuple[ResizeModule, int]  # a module, and the number of an expert or fused part in it


def pair_sites(
    plan: AdapterPlan, merge: MergePlan, model: CausalModel
) -> dict[PairKey, list[Site]]:
    """Returns the sites of each pair, given the merge into `model` of a result with that plan.

    It lacks the pairs that a merge takes apart, as it does a factor that all experts share.
    """
    (adapter,), (applied,), finder = merge.adapters, merge.applied_adapters, SiteFinder(model)
    matches = [scaled.match for scaled in applied.scaled_matches if not scaled.match.layer]
    by_key = {m.module.tensors["up"].name: m for m in matches if m.module.has_factors}
    sites = {}
    for each, module_plan in plan.module_plans.items():
        if not (match := by_key.get(next(iter(module_plan.specs), each.module.tensors["up"].name))):
            continue
        (stored,) = resize_modules_of(replace(adapter, modules=(match.module,)))
        if len(pairs := stored.pairs(None)) == len(match.pieces):
            for index, (pair, piece) in enumerate(zip(pairs, match.pieces, strict=True)):
                sites[each, index] = _sites_of(pair, piece, finder, stored.precision)
    return sites


def _sites_of(pair: Factors, piece: Piece, finder: SiteFinder, precision: Precision) -> list[Site]:
    """Returns the sites of a piece, whose values show whether it is the pair or its transpose."""
    update, placements = piece
    assert isinstance(update, LowRankUpdate)
    up, down = update.all_factors(precision)
    if torch.equal(up, pair.up) and torch.equal(down, pair.down):
        return finder.sites(placements)
    if torch.equal(up, pair.down.T) and torch.equal(down, pair.up.T):
        return [site.of_transpose() for site in finder.sites(placements)]
    return []
