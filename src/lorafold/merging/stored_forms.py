"""Prepares the recipes of quantised weights for what their formats need beyond one tile."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from lorafold.linalg.precision import Precision
from lorafold.merging.edits import ApplyModule, Overwrite
from lorafold.merging.planning import MergePlan
from lorafold.merging.recipes import Edit, Recipe
from lorafold.methods.lora import Lora
from lorafold.methods.transforms import Addition
from lorafold.quantisation.base import PackableWeight
from lorafold.quantisation.block_floats import BlockWeight, doublings_for
from lorafold.quantisation.codecs import with_tensors_replaced
from lorafold.quantisation.nvfp4 import Nvfp4, with_wider_range
from lorafold.quantisation.transposed import TransposedStack
from lorafold.storage.tensors import TensorSpec

# A value counts as held up to 7, where the largest 4-bit float is 6. This leaves room for rounding.
_HEADROOM = 0.16

_Change = tuple[str, PackableWeight, Recipe]  # a weight's key, its new form, and its new recipe


def in_stored_forms(plan: MergePlan) -> MergePlan:
    """Returns a plan with the same values, for a merge whose weights stay quantised."""
    changes = [*_untransposed(plan), *_with_room(plan)]
    if not changes:
        return plan
    weights = {key: (key, weight) for key, weight, _ in changes}
    model = replace(plan.model, checkpoint=with_tensors_replaced(plan.model.checkpoint, weights))
    recipes = plan.recipes | {key: recipe for key, _, recipe in changes}
    return replace(plan, model=model, recipes=recipes)


def _untransposed(plan: MergePlan) -> Iterator[_Change]:
    """Turns the edits of transposed stacks the way that those are stored, for small tiles."""
    for key, recipe in plan.recipes.items():
        stack = recipe.source
        if not isinstance(stack, TransposedStack) or stack is not plan.model.weights.get(key):
            continue
        if all(edit.placement.expert is not None for edit in recipe.edits):
            turned = replace(
                recipe,
                source=stack.stored,
                spec=TensorSpec(recipe.spec.dtype, stack.stored.shape),
                overwrites=tuple(map(_turned, recipe.overwrites)),
                updates=tuple(map(_turned, recipe.updates)),
            )
            yield key, stack.stored, turned


def _turned(edit: Edit) -> Edit:
    assert isinstance(edit, ApplyModule | Overwrite)
    old = edit.placement
    placement = replace(old, shape=old.shape[::-1], transposed=not old.transposed)
    if isinstance(edit, Overwrite):
        return replace(edit, placement=placement)
    return replace(edit, placement=placement, operands=replace(edit.operands, placement=placement))


def _with_room(plan: MergePlan) -> Iterator[_Change]:
    """Widens the range of all the NVFP4 layers that share a scale, if any of them outgrows it.

    Runtimes fuse such layers and keep only one of their scales, so these must stay equal.
    """
    for top, group in _fused_groups(plan):
        peak = max(_peak(plan.recipes[key], top) for key in group)
        if (1 + _HEADROOM) * top < peak < math.inf:
            for key, weight in group.items():
                wider = with_wider_range(weight, doublings_for(peak, top))
                recipe = plan.recipes[key]
                if recipe.source is weight:
                    recipe = replace(recipe, source=wider)
                yield key, wider, recipe


def _fused_groups(plan: MergePlan) -> Iterator[tuple[float, Mapping[str, BlockWeight]]]:
    """Yields each set of layers with one scale that an adapter changes, and their largest value."""
    formats = {
        key: (weight, weight.format)
        for key, weight in plan.model.weights.items()
        if isinstance(weight, BlockWeight) and isinstance(weight.format, Nvfp4)
        if key in plan.recipes
    }
    changed = {own.fused for key, (_, own) in formats.items() if _is_changed(plan.recipes[key])}
    groups = defaultdict[tuple[str, float], dict[str, BlockWeight]](dict)
    for key, (weight, own) in formats.items():
        if own.fused in changed and own.is_pinned:
            groups[own.fused, own.top][key] = weight
    yield from ((top, group) for (_, top), group in groups.items())


def _is_changed(recipe: Recipe) -> bool:
    return bool(recipe.edits or recipe.is_replaced)


def _peak(recipe: Recipe, top: float) -> float:
    """Returns a merged weight's largest magnitude, or 0 if its updates are surely small enough."""
    is_overwritten = recipe.is_replaced or recipe.overwrites
    if not is_overwritten and sum(map(_bound, recipe.updates)) <= _HEADROOM * top:
        return 0.0
    tiles = recipe.tiles(range(recipe.spec.count), Precision())
    return max(tile.values.abs_().amax().item() for tile in tiles)


def _bound(edit: Edit) -> float:
    """Returns a number that no element of an update exceeds, judging by its factors alone."""
    if not isinstance(edit, ApplyModule) or not isinstance(edit.transform, Addition):
        return math.inf
    if not isinstance(update := edit.operands.update, Lora):
        return math.inf
    up, down = (factor.load(Precision()) for factor in (update.up, update.down))
    longest = up.norm(dim=1).amax() * down.norm(dim=0).amax()
    return abs(edit.strength * edit.operands.scale) * float(longest)
