"""Builds the recipe of every output tensor: replacements first, then updates in adapter order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from lorafold.errors import MismatchError
from lorafold.matching.adapters import Matching
from lorafold.matching.replacements import Swap, is_declared
from lorafold.matching.schedules import Dose
from lorafold.merging.edits import Add, AddAndRescale, Overwrite
from lorafold.merging.recipes import Edit, Recipe
from lorafold.methods.matrices import Matrix
from lorafold.models.model import Model
from lorafold.models.ties import Tie
from lorafold.storage.sources import in_memory
from lorafold.storage.tensors import Spec, Stored, same_values


def base_recipes(model: Model, tie: Tie | None) -> dict[str, Recipe]:
    """Every name of a tie gets one, as if the base stored them all."""
    sources = dict(model.weights)
    if tie:
        sources |= {name: tie.table for name in tie.names if name not in sources}
        sources |= {copy: sources[original] for copy, original in tie.biases.items()}
    return {name: Recipe(tensor, tensor) for name, tensor in sources.items()}


def apply_swaps(
    recipes: dict[str, Recipe], matchings: Sequence[Matching], model: Model, tied: Sequence[str]
) -> None:
    """`tied` are the names under which the base has one table."""
    wholes: dict[str, Stored] = {}
    parts: dict[str, list[Swap]] = {}
    for matching in matchings:
        for swap in with_followers(matching, model, tied):
            if swap.replacement.frozen:
                _refuse_merged(swap, model)
            elif swap.placement:
                _refuse_overlap(swap, parts.setdefault(swap.target, []))
                parts[swap.target].append(swap)
            elif _takes_over(swap, wholes.get(swap.target), model.weights.get(swap.target)):
                wholes[swap.target] = tensor = swap.replacement.tensor
                dtype = swap.spec.dtype if swap.target in recipes else tensor.dtype
                if swap.target not in recipes and dtype.is_float:
                    dtype = model.main_dtype
                if not dtype.is_float and dtype != tensor.dtype:  # a count, which floats may round
                    tensor = in_memory(tensor.name, tensor.load().to(dtype.native), tensor.origin)
                recipes[swap.target] = Recipe(
                    tensor, Spec(dtype, swap.spec.shape), is_replaced=True
                )
    for target, swaps in parts.items():
        edits = [
            Overwrite(s.placement, Matrix.of(s.replacement.tensor)) for s in swaps if s.placement
        ]
        recipes[target] = replace(recipes[target], overwrites=tuple(edits))


def with_followers(matching: Matching, model: Model, tied: Sequence[str]) -> list[Swap]:
    """What is done to the base's own table, rather than to a copy, is done under all its names."""
    swaps = list(matching.swaps)
    own = [swap for swap in swaps if swap.target in tied]
    copies = {s.target for s in own if not s.placement and not s.replacement.in_place}
    copies = {name for name in copies if is_declared(name, matching.adapter)}
    for swap in own:
        resized = swap.spec.shape != model.weights[tied[0]].shape and swap.target not in copies
        if swap.replacement.in_place or resized:
            taken = copies | {s.target for s in swaps if bool(s.placement) == bool(swap.placement)}
            swaps += [replace(swap, target=name) for name in tied if name not in taken]
    return swaps


def _refuse_merged(swap: Swap, model: Model) -> None:
    tensor, base = swap.replacement.tensor, model.weights.get(swap.target)
    if not base or not same_values(tensor, base):
        raise MismatchError(
            f"{tensor.origin} holds {tensor.name} beside its factors, and not with the base's "
            "values; eval() may have merged them already. Save only the factors, with "
            "lora_state_dict()"
        )


def _takes_over(swap: Swap, earlier: Stored | None, base: Stored | None) -> bool:
    """Adapters often carry untrained copies, which give way to a trained one."""
    tensor = swap.replacement.tensor
    if earlier is None:
        return True
    if same_values(tensor, earlier) or (base and same_values(tensor, base)):
        return False
    if base and same_values(earlier, base):
        return True
    raise _conflict(swap.target, earlier, tensor)


def _refuse_overlap(swap: Swap, earlier: Iterable[Swap]) -> None:
    def rows(swap: Swap) -> set[tuple[int | None, int]]:
        assert swap.placement
        return {(swap.placement.expert, row) for run in swap.placement.rows for row in run.target}

    tensor = swap.replacement.tensor
    for other in earlier:
        same = swap.placement == other.placement and same_values(tensor, other.replacement.tensor)
        if not same and not rows(swap).isdisjoint(rows(other)):
            raise _conflict(swap.target, other.replacement.tensor, tensor)


def _conflict(target: str, first: Stored, second: Stored) -> MismatchError:
    return MismatchError(
        f"{first.origin} and {second.origin} both replace {target}, with different values; "
        "leave it out with --skip, or merge one adapter after the other so that the last wins"
    )


def apply_dose(recipes: dict[str, Recipe], dose: Dose) -> None:
    module = dose.match.module
    for update, placements in dose.match.pieces if dose.strength else ():
        reads_base = module.needs_base
        inputs = tuple((p, recipes[p.target]) for p in placements) if reads_base else ()
        terms = (update, dose.scale_value, dose.strength, module.initial, inputs)
        for placement in placements if dose.scale_value or reads_base else ():
            edit: Edit = (
                AddAndRescale(placement, *terms, module.magnitude)
                if module.magnitude
                else Add(placement, *terms)
            )
            recipe = recipes[placement.target]
            recipes[placement.target] = replace(recipe, updates=(*recipe.updates, edit))
