"""Finds each tensor of a merge in a checkpoint that another tool may have saved."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

from lorafold.errors import MismatchError
from lorafold.matching.names import WeightIndex, matrix_shape
from lorafold.merging.formats.counterparts import Counterpart, Counterparts
from lorafold.merging.formats.gguf_keys import under_template_keys
from lorafold.merging.planning import MergePlan
from lorafold.merging.recipes import Recipe
from lorafold.models.gguf_views import AssembledTensor
from lorafold.models.model import BUFFERS, Model
from lorafold.models.ties import find_tie
from lorafold.quantisation.base import QuantisedWeight
from lorafold.storage.sources import in_memory
from lorafold.storage.tensors import LazyTensor, TensorSpec

# llama.cpp keeps towers in another file, and may leave out the blocks that predict further tokens.
_NOT_IN_GGUF = re.compile(r"vision|visual|audio|multi_?modal|\bmtp\b")


@dataclass
class Pairing:
    """The checkpoint's tensor for each recipe of a merge, and the names that have no partner."""

    pairs: dict[str, tuple[Recipe, LazyTensor]] = field(default_factory=dict)
    reshaped: list[str] = field(default_factory=list)  # found, but in another shape
    missing: list[str] = field(default_factory=list)  # only in the plan
    unexpected: list[str] = field(default_factory=list)  # only in the checkpoint


def pair_up(plan: MergePlan, merged: Model) -> Pairing:
    """Pairs the plan's tensors with the checkpoint's. A tied head counts, stored or not."""
    recipes, stored = dict(plan.recipes), dict(merged.weights)
    if tie := find_tie(merged, merged.architecture or plan.model.architecture):
        stored = dict.fromkeys(tie.names, tie.embedding) | stored
    implied: dict[str, Recipe] = {}
    if (tie := find_tie(plan.model, plan.model.architecture)) and tie.embedding.name in recipes:
        implied = {name: recipes[tie.embedding.name] for name in tie.names if name not in recipes}
    weight_index = WeightIndex(stored, merged.label)
    pairing, unused = Pairing(), dict(merged.weights)
    for name, recipe in (recipes | implied).items():
        if not (found := weight_index.name(name)):
            pairing.missing += [] if name in implied or BUFFERS.search(name) else [name]
            continue
        unused.pop(found, None)
        if matrix_shape(stored[found]) != matrix_shape(recipe.spec):
            pairing.reshaped.append(name)
        elif not BUFFERS.search(name) and (name not in implied or found in merged.weights):
            pairing.pairs[name] = _as_read_back(recipe, stored[found]), stored[found]
    pairing.unexpected = [name for name in unused if not BUFFERS.search(name)]
    return pairing


def pair_up_as_stored(plan: MergePlan, merged: Model) -> tuple[MergePlan, Pairing]:
    """Moves a plan to the tensors of a quantised or GGUF checkpoint, and pairs it with those.

    Their grids follow the stored order, which need not be the base's.
    """
    base, recipes, pairing = plan.model, dict(plan.recipes), Pairing()
    tie = find_tie(base, base.architecture)
    tied = tie.members(base) if tie else []
    recipes = {name: recipes[tie.names[0]] for name in tied if tie} | recipes
    sources = {name: replace(r.source, shape=r.spec.shape) for name, r in recipes.items()}
    search = Counterparts(merged, base, sources)
    found: dict[str, Counterpart] = {}
    for name in merged.weights:
        try:
            found |= {name: own} if (own := search.of(name)) else {}
        except MismatchError:
            pairing.reshaped.append(name)
    used = {source for own in found.values() for source in own.sources}
    same = {recipes[name] for name in used if name in tied}  # a tied table is stored once
    is_converted = merged.checkpoint.is_gguf and not base.checkpoint.is_gguf
    for name, recipe in plan.recipes.items():
        is_left_out = is_converted and _NOT_IN_GGUF.search(name) and recipe.is_copy
        if not (name in used or recipe in same or is_left_out or BUFFERS.search(name)):
            pairing.missing += [] if name in pairing.reshaped else [name]
    for name, weight in merged.weights.items():
        is_computed = is_converted and len(weight.shape) < 2  # such as RoPE's factors
        if not (name in found or name in pairing.reshaped or is_computed or BUFFERS.search(name)):
            pairing.unexpected.append(name)

    moved = {
        name: found[name].recipe(name, weight, recipes) if name in found else Recipe(weight, weight)
        for name, weight in merged.weights.items()
    }
    plan = under_template_keys(replace(plan, model=merged, recipes=moved))
    for key, recipe in plan.recipes.items():
        if recipe.source is not (weight := merged.decoded_tensors[key]) and not BUFFERS.search(key):
            pairing.pairs[key] = _in_type_of(base, recipe, weight), weight
    return plan, pairing


def _in_type_of(base: Model, recipe: Recipe, actual: LazyTensor) -> Recipe:
    """Gives a changed weight its base's 16-bit type, which it may have had before a conversion."""
    is_changed = recipe.edits or recipe.is_replaced
    if not is_changed or isinstance(actual, QuantisedWeight) or base.main_dtype.size_bytes != 2:
        return recipe
    return replace(recipe, spec=TensorSpec(base.main_dtype, recipe.spec.shape))


def _as_read_back(recipe: Recipe, actual: LazyTensor) -> Recipe:
    """Gives a recipe's source the rounding of a GGUF file's change of values, such as plus one."""
    change = actual.values if isinstance(actual, AssembledTensor) else None
    if not change or isinstance(source := recipe.source, AssembledTensor):
        return recipe
    values = change.undone(change.applied(source.load().float()))
    return replace(recipe, source=in_memory(source.name, values, source.origin))
