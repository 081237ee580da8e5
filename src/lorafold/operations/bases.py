"""The weights that an adapter's modules change, for steps whose result depends on the base."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lorafold.adapters.adapter import Adapter, Module
from lorafold.deferred import torch
from lorafold.linalg.arithmetic import Arithmetic
from lorafold.matching.adapters import Selection, bound, match_adapters, require_fit
from lorafold.operations.merge.drafts import apply_swaps, base_recipes
from lorafold.operations.merge.edits import whole_weight
from lorafold.weights.models import Model
from lorafold.weights.quantised import refuse_quantised

WeightLoader = Callable[[], "torch.Tensor"]  # gives a whole weight, as (out, in)


def on_base(
    model: Model, adapter: Adapter, fan_in_fan_out: bool | None
) -> tuple[Adapter, dict[Module, WeightLoader]]:
    """The adapter with what the base shows about its modules, and their weights.

    Where the adapter brings its own copy of a weight, that copy is the one.
    """
    refuse_quantised(model)
    model, adapters = bound(model, [adapter])
    matchings, tie = match_adapters(model, adapters, Selection(), fan_in_fan_out)
    require_fit(matchings, model, allow_unmatched=False)
    recipes = base_recipes(model, tie)
    apply_swaps(recipes, matchings, model, tie.members(model) if tie else [])
    modules = tuple(match.module for match in matchings[0].matches)
    return replace(adapter, modules=modules), {
        match.module: partial(
            whole_weight,
            update.shape,
            tuple((placement, recipes[placement.target]) for placement in placements),
            Arithmetic(),
        )
        for match in matchings[0].matches
        for update, placements in match.pieces[:1]
    }
