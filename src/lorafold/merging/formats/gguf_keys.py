"""Moves a plan from transformers' view of a GGUF template to the tensors of that file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from lorafold.architectures.core.gguf_mappings import GgufPart
from lorafold.merging.formats.rearranging import (
    Link,
    changed_recipe,
    rearranged_recipe,
    renamed_recipe,
)
from lorafold.merging.planning import MergePlan
from lorafold.merging.recipes import Recipe
from lorafold.models.gguf_views import AssembledTensor
from lorafold.quantisation.base import QuantisedWeight
from lorafold.storage.tensors import LazyTensor


def under_template_keys(plan: MergePlan) -> MergePlan:
    """Returns the plan for the decoded tensors of a GGUF template, under their keys and orders."""
    model, layout = plan.model, plan.model.gguf_layout
    if not model.checkpoint.is_gguf:
        return plan
    weights, recipes = dict(model.decoded_tensors), {}
    for key, weight in weights.items():
        parts = layout.by_key.get(key) if layout else None
        recipe = _recipe(key, weight, parts, plan) if parts else plan.recipes[key]
        if _has_type_of(recipe.source, weight) and not recipe.edits:
            weights[key] = recipe.source  # which is then copied, and not rounded a second time
        recipes[key] = recipe
    shard = replace(model.checkpoint.shards[0], tensors=weights)
    checkpoint = replace(model.checkpoint, shards=(shard,))
    return replace(
        plan, model=replace(model, checkpoint=checkpoint, gguf_layout=None), recipes=recipes
    )


def _recipe(key: str, weight: LazyTensor, parts: Sequence[GgufPart], plan: MergePlan) -> Recipe:
    """Returns the recipe of one stored tensor, from those of the parameters that it holds."""
    recipes = {part.source.name: plan.recipes[part.source.name] for part in parts}
    views = [plan.model.weights[name] for name in recipes]
    if not isinstance(views[0], AssembledTensor):
        recipe = renamed_recipe(recipes[parts[0].source.name], key, weight)
        return replace(recipe, source=weight) if recipe.source is views[0] else recipe
    held = {_held_as(r.source, view, key) for r, view in zip(recipes.values(), views, strict=True)}
    source = held.pop() if len(held) == 1 else None
    for part in parts:
        recipe, change = recipes[part.source.name], part.source.values
        if change and (recipe.edits or not source):
            source, recipes[part.source.name] = None, changed_recipe(recipe, change)
    links = [link for part in parts for link in _links(part)]
    recipe = rearranged_recipe(links, recipes, weight)
    return replace(recipe, source=source) if source else recipe


def _held_as(source: LazyTensor, view: LazyTensor, key: str) -> LazyTensor | None:
    """Returns the tensor of a GGUF base that has a parameter in the template's order already."""
    if not isinstance(source, AssembledTensor) or not isinstance(view, AssembledTensor):
        return None
    is_alike = (source.placements, source.values) == (view.placements, view.values)
    return source.stored[key] if is_alike else None


def _links(part: GgufPart) -> Iterator[Link]:
    for placement in part.placements:
        if not part.is_stack:
            yield Link(part.source.name, part.matrix, None, placement)
        for expert in range(part.shape[0] if part.is_stack else 0):
            yield Link(part.source.name, part.matrix, expert, replace(placement, expert=expert))


def _has_type_of(source: LazyTensor, weight: LazyTensor) -> bool:
    """Says whether a source is stored in the very blocks that the template has for a weight."""
    if not isinstance(source, QuantisedWeight) or not isinstance(weight, QuantisedWeight):
        return False
    ours, theirs = ([(p.dtype, p.shape) for p in w.parts.values()] for w in (source, weight))
    return ours == theirs and len(ours) == 1
