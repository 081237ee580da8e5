"""Finds each tensor of a merge in a checkpoint that another tool may have saved."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from lorafold.matching.names import WeightIndex, matrix_shape
from lorafold.merging.planning import MergePlan
from lorafold.merging.recipes import Recipe
from lorafold.models.gguf_views import AssembledTensor
from lorafold.models.model import BUFFERS, Model
from lorafold.models.ties import find_tie
from lorafold.storage.sources import in_memory
from lorafold.storage.tensors import LazyTensor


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


def _as_read_back(recipe: Recipe, actual: LazyTensor) -> Recipe:
    """Gives a recipe's source the rounding of a GGUF file's change of values, such as plus one."""
    change = actual.values if isinstance(actual, AssembledTensor) else None
    if not change or isinstance(source := recipe.source, AssembledTensor):
        return recipe
    values = change.undone(change.applied(source.load().float()))
    return replace(recipe, source=in_memory(source.name, values, source.origin))
