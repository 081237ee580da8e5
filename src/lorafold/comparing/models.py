"""Presents a whole model's tensors under the names, and in the layout, of another model."""

from __future__ import annotations

from collections.abc import Mapping

from lorafold.dialects.single_file.binding import require_known_qkv_order
from lorafold.errors import MismatchError
from lorafold.matching.names import WeightIndex
from lorafold.matching.replacements import may_resize
from lorafold.matching.selection import Selection
from lorafold.merging.applying import base_recipes
from lorafold.merging.formats.counterparts import Counterpart, Counterparts
from lorafold.merging.recipes import Recipe
from lorafold.models.model import BUFFERS, Model
from lorafold.models.ties import find_tie
from lorafold.quantisation.schemes import quantisation, refuse_quantised
from lorafold.storage.sources import in_memory
from lorafold.storage.tensors import LazyTensor, same_values
from lorafold.wording import shape_text, some


def recipes_of_model(
    model: Model, reference: Model, selection: Selection, warnings: list[str]
) -> dict[str, Recipe]:
    """Returns a recipe for each chosen weight of a model, under the reference's name for it.

    A tensor that the reference lacks keeps its own name. A tied table is there under all its names.
    """
    refuse_quantised(model)
    refuse_quantised(reference)
    tie = find_tie(model, model.architecture or reference.architecture)
    own = base_recipes(model, tie)
    if model is reference:
        return _chosen(own, model, selection)
    require_known_qkv_order(reference, model)
    if quantisation(model) and not model.checkpoint.is_gguf:
        own |= _without_shifts(model, reference)
    found = _counterparts(model, reference, own, selection)
    used = {source for counterpart in found.values() for source in counterpart.sources}
    recipes = {}
    for name, counterpart in found.items():
        is_as_stored = not counterpart.links and not counterpart.values
        spec = own[counterpart.sources[0]].spec if is_as_stored else reference.weights[name]
        recipes[name] = counterpart.recipe(name, spec, own)
    if changed := [
        name
        for name, recipe in recipes.items()
        if not recipe.spec.dtype.is_float and name in reference.weights and not BUFFERS.search(name)
        if selection.takes(name) and not same_values(recipe.source, reference.weights[name])
    ]:
        warnings.append(
            f"{model.label} and {reference.label} also differ in {some(changed)}, which hold whole "
            "numbers and so do not count in the figures"
        )
    recipes |= {name: own[name] for name in model.weights if name not in used}
    return _chosen(recipes, model, selection)


def _counterparts(
    model: Model, reference: Model, own: Mapping[str, Recipe], selection: Selection
) -> dict[str, Counterpart]:
    """Finds the model's tensors that make up each of the reference's, and refuses other shapes."""
    sources = {name: recipe.source for name, recipe in own.items()}
    search, index = Counterparts(reference, model, sources), WeightIndex(sources, model.label)
    found, misfits = {}, {}
    for name, recipe in base_recipes(
        reference, find_tie(reference, reference.architecture)
    ).items():
        twin = index.name(name)
        is_resized = twin and may_resize(name) and sources[twin].shape[1:] == recipe.spec.shape[1:]
        if twin and (is_resized or name not in reference.weights):
            found[name] = Counterpart((twin,))
        elif name in reference.weights:
            try:
                found |= {name: counterpart} if (counterpart := search.of(name)) else {}
            except MismatchError:
                misfits[name] = f"{shape_text(sources[twin].shape)}" if twin else "of another shape"
    for name, theirs in misfits.items():
        if selection.takes(name.removesuffix(".weight")) and not BUFFERS.search(name):
            raise MismatchError(
                f"{name} is {shape_text(reference.weights[name].shape)} in {reference.label} and "
                f"{theirs} in {model.label}; only models of one architecture and size can be "
                "compared, unless you leave such tensors out with --skip"
            )
    if not any(len(sources[counterpart.sources[0]].shape) > 1 for counterpart in found.values()):
        raise MismatchError(
            f"{model.label} and {reference.label} have no weight in common: the first has names "
            f"like {some(model.weights, 1)}, and the second like {some(reference.weights, 1)}; "
            "only models of one architecture and size can be compared"
        )
    return found


def _without_shifts(model: Model, reference: Model) -> dict[str, Recipe]:
    """Returns the norms to which mlx-lm has added one, as the reference would have them."""
    search, recipes = Counterparts(model, reference, reference.weights), {}
    for name, weight in model.weights.items():
        is_norm = "norm" in name and name in reference.weights and len(weight.shape) == 1
        is_alike = is_norm and weight.shape == reference.weights[name].shape
        if is_alike and (counterpart := search.of(name)) and counterpart.values:
            values = counterpart.values.undone(weight.load().float())
            tensor = in_memory(name, values, weight.origin)
            recipes[name] = Recipe(tensor, tensor)
    return recipes


def _chosen(recipes: Mapping[str, Recipe], model: Model, selection: Selection) -> dict[str, Recipe]:
    return {
        name: recipe
        for name, recipe in recipes.items()
        if _is_learnt(name, recipe.source, model)
        and selection.takes(name.removesuffix(".weight"), *selection.component_of(name))
    }


def _is_learnt(name: str, tensor: LazyTensor, model: Model) -> bool:
    """Says whether a tensor is a weight, unlike a mask or the RoPE factors that llama.cpp adds."""
    is_computed = model.checkpoint.is_gguf and name.startswith("rope_")
    return tensor.dtype.is_float and tensor.count > 0 and not (is_computed or BUFFERS.search(name))
