"""Moves a merge from transformers' view of a GGUF language model to the tensors of the file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from lorafold.architectures.core import llama_cpp
from lorafold.architectures.core.gguf_layouts import GgufLayout
from lorafold.architectures.core.gguf_mappings import GgufPart
from lorafold.call_log import offered
from lorafold.deferred import torch
from lorafold.errors import UnsupportedError
from lorafold.linalg.precision import Precision
from lorafold.merging.edits import ApplyModule, Overwrite
from lorafold.merging.planning import MergePlan
from lorafold.merging.recipes import Edit, Recipe
from lorafold.methods.matrices import LazyMatrix
from lorafold.models.gguf_views import AssembledTensor
from lorafold.models.model import Model
from lorafold.placement import IndexMap, Placement
from lorafold.storage.dtypes import DType
from lorafold.storage.sources import in_memory
from lorafold.storage.tensors import LazyTensor, TensorSpec


def under_gguf_keys(plan: MergePlan, dtype: DType | None) -> MergePlan:
    """Returns the plan for the decoded tensors of a GGUF base, under their own keys and orders."""
    model, layout = plan.model, plan.model.gguf_layout
    if not layout:
        return plan
    keys = {name: parts[0].key for name, parts in layout.by_parameter.items()}
    keys |= {head.name: "output.weight" for head in layout.mapping.sources("output.weight")}
    weights: dict[str, LazyTensor] = {}
    recipes: dict[str, Recipe] = {}
    overwrites, updates = defaultdict[str, list[Edit]](list), defaultdict[str, list[Edit]](list)
    for name, recipe in plan.recipes.items():
        weight = model.weights.get(name)
        if not isinstance(weight, AssembledTensor):
            recipes[keys.get(name, name)] = recipe
            weights |= {keys.get(name, name): weight} if weight else {}
            continue
        weights |= weight.stored
        for key, tensor in weight.stored.items():
            recipes[key] = Recipe(tensor, TensorSpec(dtype or tensor.dtype, tensor.shape))
        edit_lists = _edits(recipe, weight, layout.by_parameter[name][0])
        for moved, edits in zip((overwrites, updates), edit_lists, strict=True):
            for own in chain.from_iterable(_moved(edit, layout) for edit in edits):
                moved[own.placement.target].append(own)
    for key in {*overwrites, *updates}:
        recipes[key] = replace(
            recipes[key], overwrites=tuple(overwrites[key]), updates=tuple(updates[key])
        )
    shard = replace(model.checkpoint.shards[0], tensors=weights)
    checkpoint = replace(model.checkpoint, shards=(shard,))
    return replace(
        plan, model=replace(model, checkpoint=checkpoint, gguf_layout=None), recipes=recipes
    )


def require_place_in_gguf(key: str, recipe: Recipe, weight: LazyTensor, stored: Model) -> None:
    """Refuses a new or resized tensor, which the rest of a GGUF file would not follow."""
    remedy = "merge into the safetensors original, then convert that with llama.cpp"
    if key not in stored.weights and key != "output.weight":
        raise UnsupportedError(
            f"the adapter adds {key}, which the other tensors and settings of a GGUF file would "
            f"not match; {remedy}"
        )
    if recipe.spec.count != weight.count:
        raise UnsupportedError(
            f"the adapter has {recipe.spec.shape[0]:,} rows for {key}, and the GGUF file has "
            f"{weight.shape[0]:,}: either the adapter resizes it, or llama.cpp's converter cut "
            f"off its padding; {remedy}"
        )
    architecture = stored.checkpoint.gguf_field("general.architecture")
    if key not in stored.weights and not llama_cpp.can_load_a_head(architecture):
        skip = offered("--skip 'lm_head|embed_tokens'")
        raise UnsupportedError(
            "the adapter makes the output head differ from the token embeddings, but llama.cpp's "
            f"{architecture} always uses one table for both; leave them out with {skip}, or merge "
            "into the safetensors original"
        )


def _edits(
    recipe: Recipe, weight: AssembledTensor, part: GgufPart
) -> tuple[tuple[Edit, ...], tuple[Edit, ...]]:
    """Returns a parameter's overwrites and its updates, with any new source among the former."""
    is_placed = all(
        edit.placement.shape == part.matrix and (edit.placement.expert is not None) == part.is_stack
        for edit in recipe.edits
    )
    if recipe.spec.count != weight.count or not is_placed:
        raise UnsupportedError(
            f"the adapter resizes or reshapes {weight.name}, and {part.key} in {weight.origin} "
            "cannot take the new shape; merge into the safetensors original, then convert that "
            "with llama.cpp"
        )
    if weight.values and (recipe.is_replaced or recipe.edits):
        # Only norms and the like have their values changed, so they are computed here and now.
        tiles = recipe.tiles(range(weight.count), Precision())
        values = weight.values.applied(torch.cat([tile.values.clone() for tile in tiles]))
        return _overwrites(in_memory(weight.name, values, recipe.source.origin), part), ()
    whole = _overwrites(recipe.source, part) if recipe.is_replaced else ()
    return whole + recipe.overwrites, recipe.updates


def _overwrites(tensor: LazyTensor, part: GgufPart) -> tuple[Edit, ...]:
    """Returns the edits that give all of a parameter the values of a tensor."""
    height, width = part.matrix
    values, rows, columns = LazyMatrix.of(tensor, width), IndexMap.of(height), IndexMap.of(width)
    whole = Placement(part.source.name, part.matrix, rows=(rows,), columns=(columns,))
    if not part.is_stack:
        return (Overwrite(whole, values),)
    return tuple(
        Overwrite(replace(whole, expert=e), values.cut(range(e * height, (e + 1) * height)))
        for e in range(part.shape[0])
    )


def _moved(edit: Edit, layout: GgufLayout) -> Iterator[Edit]:
    """Yields an edit of a parameter as edits of the tensors that hold it."""
    assert isinstance(edit, ApplyModule | Overwrite)
    for _, placement in layout.stored(edit.placement):
        if isinstance(edit, Overwrite):
            yield Overwrite(placement, edit.values)
        else:
            operands = replace(edit.operands, placement=placement)
            yield replace(edit, placement=placement, operands=operands)
