"""Loads the base's weights that modules change, for steps whose result depends on them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from lorafold.adapters.adapter import Adapter, Module
from lorafold.errors import LorafoldError
from lorafold.linalg.precision import Precision
from lorafold.matching.adapters import MatchedAdapter, bind_to_base, match_adapters, require_fit
from lorafold.matching.selection import Selection
from lorafold.merging.applying import apply_replacements, base_recipes, weight_under
from lorafold.methods.transforms import WeightFunction, WeightLoader
from lorafold.models.model import Model
from lorafold.models.ties import Tie
from lorafold.quantisation.schemes import refuse_quantised


def require_fitting(
    model: Model, adapter: Adapter, fan_in_fan_out: bool | None, option: str
) -> tuple[Model, MatchedAdapter, Tie | None]:
    """Matches an adapter to a base, and refuses it unless every module has a place.

    `option` is the flag that the error offers for leaving modules out, if there is one.
    """
    model, adapters = bind_to_base(model, [adapter])
    (matched_adapter,), tie = match_adapters(model, adapters, Selection(), fan_in_fan_out)
    require_fit([matched_adapter], model, False, option)
    return model, matched_adapter, tie


def on_base(
    model: Model, adapter: Adapter, fan_in_fan_out: bool | None
) -> tuple[Adapter, dict[Module, WeightLoader], dict[Module, tuple[int, ...]]]:
    """Returns the adapter as the base completes it, with each module's weight loader and kernel."""
    model, matched_adapter, tie = require_fitting(model, adapter, fan_in_fan_out, "")
    targets = {
        match.module: model.weights.get(match.targets[0]) for match in matched_adapter.matches
    }
    kernels = {module: weight.shape[2:] for module, weight in targets.items() if weight}
    return (
        replace(adapter, modules=tuple(targets)),
        weight_loaders(model, matched_adapter, tie),
        kernels,
    )


def squared_effects(model: Model, adapter: Adapter, names: Collection[str]) -> dict[str, float]:
    """Returns the squared norm of W′ − W at a scale of 1, for named modules such as OFT's.

    Those have no update whose norm would show it. If any does not fit the base, none is measured.
    """
    named = [m for m in adapter.modules if m.name in names]
    if not (modules := tuple(m for m in named if isinstance(m.transform, WeightFunction))):
        return {}
    try:
        (matched,), tie = match_adapters(
            model, [replace(adapter, modules=modules, replacements=())], Selection()
        )
        squares: dict[str, float] = defaultdict(float)
        loaders = weight_loaders(model, matched, tie)
        for match in matched.matches:  # a bias counts with its layer
            module = match.module
            update, _ = module.transform.as_update(match.pieces[0][0], 1.0, loaders[module])
            name = (match.layer or match).module.name
            squares[name] += float(update.to_dense(Precision()).norm()) ** 2
    except LorafoldError:  # which may be the very reason that they were skipped
        return {}
    return squares


def weight_loaders(
    model: Model, matched_adapter: MatchedAdapter, tie: Tie | None
) -> dict[Module, WeightLoader]:
    """Returns for each module a function that loads its weight, as (out, in).

    Where the adapter brings its own copy of a weight, that copy is loaded.
    """
    refuse_quantised(model)
    recipes = base_recipes(model, tie)
    apply_replacements(recipes, [matched_adapter], model, tie.members(model) if tie else [])
    return {
        match.module: partial(weight_under(match, piece, recipes).original, Precision())
        for match in matched_adapter.matches
        for piece in match.pieces[:1]
    }
