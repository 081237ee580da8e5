"""Lines up adapters and whole models on the weights of one model, which gives all of them names.

Each input becomes the recipes of a merge, so a comparison sees what a merge would write.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.bases import other_base_warning
from lorafold.comparing.models import recipes_of_model
from lorafold.comparing.weights import ComparedWeight, Lineup, WeightChange, by_shape
from lorafold.errors import MismatchError
from lorafold.matching.adapters import (
    MatchedAdapter,
    bind_to_base,
    match_adapters,
    require_fit,
    require_plain_targets,
)
from lorafold.merging.applying import apply_module, apply_replacements, base_recipes
from lorafold.merging.frozen_base import without_frozen_base
from lorafold.merging.planning import MergeOptions
from lorafold.merging.recipes import Recipe
from lorafold.models.heads import LABEL_LAYER
from lorafold.models.model import Model
from lorafold.models.ties import Tie, find_tie
from lorafold.quantisation.schemes import quantisation
from lorafold.storage.tensors import LazyTensor, same_values
from lorafold.wording import counted, shape_text, some

Compared = Adapter | Model


def line_up_on_base(
    inputs: Sequence[tuple[Compared, float]], base: Model, options: MergeOptions
) -> Lineup:
    """Returns each input's update of the base's weights. A model's is its difference from them."""
    given = [without_frozen_base(own, base) for own, _ in inputs if isinstance(own, Adapter)]
    base, bound = bind_to_base(base, given)
    adapters, tie = iter(bound), find_tie(base, base.architecture)
    before = {name: recipe.source for name, recipe in base_recipes(base, tie).items()}
    results: list[Mapping[str, Recipe]] = []
    matched_adapters, warnings = [], list[str]()
    for own, strength in inputs:
        if isinstance(own, Model):
            results.append(recipes_of_model(own, base, options.selection, warnings))
            continue
        matched, recipes = _recipes_of_adapter(next(adapters), strength, base, options, warnings)
        matched_adapters.append(matched)
        results.append(recipes)
    if matched_adapters:
        require_fit(matched_adapters, base, allow_unmatched=False)
    weights, saved = [], []
    for name in _names(results, tie, base):
        parts = [_split(name, before.get(name), own.get(name)) for own in results]
        updates, values = zip(*parts, strict=True)
        weights += [ComparedWeight(name, updates)] * any(updates)
        is_table = any(value and value.offset for value in values)
        title = f"{name}, added rows" if is_table else name
        saved += by_shape(ComparedWeight(title, values)) * any(values)
    if saved:
        warnings.append(
            f"{base.label} has no values to subtract from {some([own.name for own in saved], 2)}, "
            "so these tensors are compared as they are saved, and are reported separately from "
            "the updates"
        )
    skipped = [name for matched in matched_adapters for name in matched.skipped]
    warnings += options.schedule.warnings(bound)
    return Lineup(weights=weights, saved=saved, skipped=skipped, warnings=warnings)


def _split(
    name: str, before: LazyTensor | None, recipe: Recipe | None
) -> tuple[WeightChange | None, WeightChange | None]:
    """Returns a result's update of the base's weight, and the values that the base has none for.

    A token table keeps its old rows when it is resized, but a head for other labels is all new.
    """
    if not recipe:
        return None, None
    if before and before.count == recipe.spec.count:
        return WeightChange.between(before, recipe), None
    if not before or LABEL_LAYER.fullmatch(name) or before.shape[1:] != recipe.spec.shape[1:]:
        return None, WeightChange(recipe)
    added = WeightChange(recipe, offset=before.count)
    return WeightChange(recipe, before), added if added.count > 0 else None


def line_up_models(models: Sequence[Model], options: MergeOptions) -> Lineup:
    """Returns the weights themselves of whole models that have no base.

    They take the names of a converted model, if there is one, since the tables lead from those.
    """
    converted = (model for model in models if model.gguf_layout or quantisation(model))
    reference, warnings = next(converted, models[0]), list[str]()
    results = [recipes_of_model(model, reference, options.selection, warnings) for model in models]
    ties = (find_tie(model, model.architecture) for model in (reference, *models))
    tie = next(filter(None, ties), None)  # a state dict may not show its own
    weights = [
        ComparedWeight(
            name, tuple(WeightChange(own[name]) if name in own else None for own in results)
        )
        for name in _names(results, tie, None)
    ]
    for weight in weights:
        _check_shapes(weight, models, warnings)
    return Lineup(weights=weights, warnings=warnings)


def _recipes_of_adapter(
    adapter: Adapter, strength: float, base: Model, options: MergeOptions, warnings: list[str]
) -> tuple[MatchedAdapter, dict[str, Recipe]]:
    """Matches an adapter, and returns the recipes of the weights that it changes."""
    (matched,), tie = match_adapters(base, [adapter], options.selection, options.fan_in_fan_out)
    require_plain_targets([matched], base, tie)
    recipes = base_recipes(base, tie)
    untouched = set(recipes.values())
    tied = tie.members(base) if tie and matched.replacements else []
    apply_replacements(recipes, [matched], base, tied)
    schedule = options.schedule.of(adapter)
    scaled_matches = list(schedule.scaled_matches(matched.matches, strength, base.weights))
    for scaled in scaled_matches:
        apply_module(recipes, scaled)
    warnings += filter(None, [*adapter.warnings, other_base_warning(adapter, base)])
    if matched.replacements and any(scaled.strength != 1 for scaled in scaled_matches):
        count = counted(len(matched.replacements), "tensor")
        warnings.append(
            f"{adapter.label} replaces {count}, to which no strength applies, so they are compared "
            "at their saved values"
        )
    return matched, {
        name: recipe
        for name, recipe in recipes.items()
        if recipe not in untouched and recipe.spec.dtype.is_float
    }


def _names(
    results: Sequence[Mapping[str, Recipe]],
    tie: Tie | None,
    base: Model | None,
) -> Iterator[str]:
    """Yields the name of each weight that some input has. A table that stays tied counts once."""
    twins = (tie.members(base) if base else tie.names)[1:] if tie and _has(results, tie) else ()
    for name in dict.fromkeys(name for own in results for name in own):
        if tie and name in twins and all(_are_tied(own, tie.names[0], name) for own in results):
            continue
        yield name


def _has(results: Sequence[Mapping[str, Recipe]], tie: Tie) -> bool:
    return any(name in own for own in results for name in tie.names[1:])


def _are_tied(recipes: Mapping[str, Recipe], table: str, twin: str) -> bool:
    first, second = recipes.get(table), recipes.get(twin)
    if not first or not second:
        return first is second
    places = [[replace(e.placement, target="") for e in own.overwrites] for own in (first, second)]
    is_plain = not first.updates and not second.updates and places[0] == places[1]
    return is_plain and same_values(first.source, second.source)


def _check_shapes(weight: ComparedWeight, models: Sequence[Model], warnings: list[str]) -> None:
    """Warns of a table or a head with more rows in one model, and refuses rows of other lengths."""
    pairs = zip(models, weight.changes, strict=True)
    (first, ours), *others = ((model.label, own.recipe.spec) for model, own in pairs if own)
    for second, theirs in others:
        if ours.count == theirs.count:
            continue
        difference = (
            f"{weight.name} is {shape_text(ours.shape)} in {first} and {shape_text(theirs.shape)} "
            f"in {second}"
        )
        if ours.shape[1:] != theirs.shape[1:]:
            raise MismatchError(f"{difference}; leave it out with --skip")
        warnings.append(
            f"{difference}; the rows that one lacks count as zeros, unless you --skip it"
        )
