"""Gathers the updates of single experts into the stacks that PEFT adapts as one parameter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lorafold.adapters.builder import AS_PLAIN_LORA, AdapterBuilder
from lorafold.adapters.stacked import StackedExperts
from lorafold.adapters.sums import Term, sum_of
from lorafold.adapters.weight_updates import WeightUpdate, common_dtype
from lorafold.methods.updates import LowRankUpdate, Update
from lorafold.methods.views import transposed
from lorafold.storage.dtypes import FLOAT32


def restacked(changes: Sequence[WeightUpdate], builder: AdapterBuilder) -> list[WeightUpdate]:
    """Returns the changes with one for each stack, in the place of those of its experts."""
    stacks: dict[str, list[WeightUpdate]] = {}
    for change in changes:
        if change.in_stack:
            stacks.setdefault(change.in_stack.stack, []).append(change)
    others = [change for change in changes if not change.in_stack]
    return others + [_stacked(experts, builder) for experts in stacks.values()]


def _stacked(changes: Sequence[WeightUpdate], builder: AdapterBuilder) -> WeightUpdate:
    first, places = changes[0], [change.in_stack for change in changes if change.in_stack]
    is_flipped = any(place.is_flipped_in_peft for place in places)
    updates: list[Update | None] = [None] * places[0].experts
    for change, place in zip(changes, places, strict=True):
        builder.refuse_dora(change)
        update = sum_of(change.terms, change.matrix)
        if not isinstance(update, LowRankUpdate) and not builder.reduces:
            raise builder.refusal(f"the full-rank update of {change.name}", AS_PLAIN_LORA)
        updates[place.expert] = transposed(update) if is_flipped else update
    shape = first.matrix[::-1] if is_flipped else first.matrix
    # Scales go into the factors, which must not be rounded again unless they are made anew.
    dtypes = [change.dtype for change in changes] + [FLOAT32] * (not builder.reduces)
    return replace(
        first,
        module_path=first.module_path._replace(module=places[0].stack.removesuffix(".weight")),
        shape=shape,
        terms=(Term.of(StackedExperts(tuple(updates), shape)),),
        dtype=common_dtype(dtypes),
        parameter=places[0].stack,
        in_stack=None,
    )
