"""Builds the recipe of every output tensor: replacements first, then updates in adapter order."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile

from lorafold.call_log import offered
from lorafold.errors import MismatchError
from lorafold.matching.adapters import MatchedAdapter
from lorafold.matching.modules import MatchedModule, Piece
from lorafold.matching.replacements import MatchedReplacement, is_declared
from lorafold.matching.schedules import ScaledMatch
from lorafold.merging.edits import ApplyModule, Overwrite, RecipeWeight
from lorafold.merging.recipes import Recipe
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.transforms import (
    Operands,
)
from lorafold.models.model import Model
from lorafold.models.ties import Tie
from lorafold.placement import IndexMap
from lorafold.quantisation.base import QuantisedWeight
from lorafold.storage.sources import in_memory
from lorafold.storage.tensors import LazyTensor, TensorSpec, same_values


def base_recipes(model: Model, tie: Tie | None) -> dict[str, Recipe]:
    """Returns a recipe that copies each of the base's tensors.

    Every name of a tie gets one, as if the base stored them all.
    """
    sources = dict(model.weights)
    if tie:
        sources |= {name: tie.embedding for name in tie.names if name not in sources}
        sources |= {copy: sources[original] for copy, original in tie.biases.items()}
    return {name: Recipe(tensor, tensor) for name, tensor in sources.items()}


def apply_replacements(
    recipes: dict[str, Recipe],
    matched_adapters: Sequence[MatchedAdapter],
    model: Model,
    tied: Sequence[str],
) -> None:
    """Makes the adapters' whole tensors the sources of the recipes that they replace.

    `tied` are the names under which the base has one table. Two adapters that replace one tensor
    with different values are refused.
    """
    wholes: dict[str, LazyTensor] = {}
    parts: dict[str, list[MatchedReplacement]] = {}
    for matched_adapter in matched_adapters:
        for matched in repeated_for_tied_names(matched_adapter, model, tied):
            if matched.replacement.frozen:
                _refuse_merged(matched, model)
            elif matched.placement:
                _refuse_overlap(matched, parts.setdefault(matched.target, []))
                parts[matched.target].append(matched)
            elif _takes_over(
                matched, wholes.get(matched.target), model.weights.get(matched.target)
            ):
                wholes[matched.target] = tensor = matched.replacement.tensor
                dtype = matched.spec.dtype if matched.target in recipes else tensor.dtype
                old = recipes[matched.target].source if matched.target in recipes else None
                is_untied = matched.target not in model.weights and isinstance(old, QuantisedWeight)
                if (not old or is_untied) and dtype.is_float:
                    dtype = model.main_dtype
                if not dtype.is_float and dtype != tensor.dtype:  # a count, which floats may round
                    tensor = in_memory(tensor.name, tensor.load().to(dtype.native), tensor.origin)
                recipes[matched.target] = Recipe(
                    tensor, TensorSpec(dtype, matched.spec.shape), is_replaced=True
                )
    for target, replacements in parts.items():
        edits = [
            Overwrite(s.placement, LazyMatrix.of(s.replacement.tensor))
            for s in replacements
            if s.placement
        ]
        recipes[target] = replace(recipes[target], overwrites=tuple(edits))


def repeated_for_tied_names(
    matched_adapter: MatchedAdapter, model: Model, tied: Sequence[str]
) -> list[MatchedReplacement]:
    """Returns an adapter's replacements, repeated for the names that are tied to them.

    What is done to the base's own table, and not to a copy of it, is done under all its names.
    """
    replacements = list(matched_adapter.replacements)
    own = [matched for matched in replacements if matched.target in tied]
    copies = {s.target for s in own if not s.placement and not s.replacement.in_place}
    copies = {name for name in copies if is_declared(name, matched_adapter.adapter)}
    for matched in own:
        resized = (
            matched.spec.shape != model.weights[tied[0]].shape and matched.target not in copies
        )
        if matched.replacement.in_place or resized:
            taken = copies | {
                s.target for s in replacements if bool(s.placement) == bool(matched.placement)
            }
            replacements += [replace(matched, target=name) for name in tied if name not in taken]
    return replacements


def _refuse_merged(matched: MatchedReplacement, model: Model) -> None:
    """Refuses a copy of an adapted weight that differs from the base's, as after `eval()`."""
    tensor, base = matched.replacement.tensor, model.weights.get(matched.target)
    if not base or not same_values(tensor, base):
        raise MismatchError(
            f"{tensor.origin} holds {tensor.name} beside its factors, and its values are not the "
            "base's; eval() may have merged them already. Save only the factors, with "
            "lora_state_dict()"
        )


def _takes_over(
    matched: MatchedReplacement, earlier: LazyTensor | None, base: LazyTensor | None
) -> bool:
    """Says whether a replacement wins over an earlier one. An untrained copy gives way."""
    tensor = matched.replacement.tensor
    if earlier is None:
        return True
    if same_values(tensor, earlier) or (base and same_values(tensor, base)):
        return False
    if base and same_values(earlier, base):
        return True
    raise _conflict(matched.target, earlier, tensor)


def _refuse_overlap(matched: MatchedReplacement, earlier: Iterable[MatchedReplacement]) -> None:
    """Refuses two replacements that give the same rows different values."""

    def rows(matched: MatchedReplacement) -> set[tuple[int | None, int]]:
        assert matched.placement
        return {
            (matched.placement.expert, row) for run in matched.placement.rows for row in run.target
        }

    tensor = matched.replacement.tensor
    for other in earlier:
        same = matched.placement == other.placement and same_values(
            tensor, other.replacement.tensor
        )
        if not same and not rows(matched).isdisjoint(rows(other)):
            raise _conflict(matched.target, other.replacement.tensor, tensor)


def _conflict(target: str, first: LazyTensor, second: LazyTensor) -> MismatchError:
    return MismatchError(
        f"{first.origin} and {second.origin} both replace {target}, with different values; leave "
        f"it out with {offered('--skip')}, or merge one adapter after the other so that the last "
        "wins"
    )


def weight_under(match: MatchedModule, piece: Piece, recipes: Mapping[str, Recipe]) -> RecipeWeight:
    """Returns the weight that a piece of a module is computed from, as the recipes now have it.

    A bias that depends on its layer's weight is followed by the columns of that weight, without
    this module's own change to them.
    """
    update, placements = piece
    (outs, ins), parts = update.shape, [(p, recipes[p.target]) for p in placements]
    if not match.layer or not match.module.transform.reads_layer_weight:
        return RecipeWeight((outs, ins), tuple(parts))
    ((layer_update, layer_placements),), own = match.layer.pieces, match.layer.module.transform
    for placement in layer_placements:
        recipe = recipes[placement.target]
        earlier = takewhile(
            lambda edit: not (isinstance(edit, ApplyModule) and edit.transform is own),
            recipe.updates,
        )
        columns = tuple(
            IndexMap(range(source.start + ins, source.stop + ins, source.step), target)
            for source, target in placement.columns
        )
        parts.append((replace(placement, columns=columns), replace(recipe, updates=tuple(earlier))))
    return RecipeWeight((outs, ins + layer_update.shape[1]), tuple(parts))


@lru_cache(maxsize=256)
def _unread_weight(shape: tuple[int, int]) -> RecipeWeight:
    return RecipeWeight(shape, ())


def apply_module(recipes: dict[str, Recipe], scaled: ScaledMatch) -> None:
    """Appends a module's edits to the recipes of the tensors that it changes."""
    module = scaled.match.module
    if not scaled.strength or not (scaled.scale_value or module.needs_base):
        return
    for update, placements in scaled.match.pieces:
        # A task carries its edits to a worker, so an edit holds other recipes only if it must.
        weight = _unread_weight(update.shape)
        if module.needs_base:
            weight = weight_under(scaled.match, (update, placements), recipes)
        for placement in placements:
            operands = Operands(update, scaled.scale_value, weight, placement)
            edit = ApplyModule(placement, module.transform, operands, scaled.strength)
            recipe = recipes[placement.target]
            recipes[placement.target] = recipe.with_update(edit)
