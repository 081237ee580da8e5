"""Reports how much of an update survived rounding, and what the user can do about it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import starmap

from lorafold.call_log import took_effect
from lorafold.execution.tasks import Measured
from lorafold.merging.planning import MergePlan
from lorafold.merging.recipes import Recipe
from lorafold.quantisation.rounding import LOW_SHARE_KEPT, Rounding, RoundingStats

_HIGH_ERROR = 0.3


@dataclass(frozen=True)
class RoundingLoss:
    """Compares the update that was meant, D, with the change that the stored weights show, S."""

    mode: str
    kept: float  # <S, D> / <D, D>
    error: float  # |S - D| / |D|
    unchanged: float  # the share of the weights that should have moved and did not
    sampled: int  # the number of weights measured


def rounding_loss(results: list[Measured], rounding: Rounding) -> RoundingLoss | None:
    total = sum(starmap(RoundingStats, filter(None, results)), RoundingStats())
    if not total.meant:
        return None
    error = math.sqrt(total.missed / total.meant)
    kept, unchanged = total.shown / total.meant, total.stuck / total.moved
    return RoundingLoss(rounding.mode, kept, error, unchanged, int(total.sampled))


def rounding_warnings(loss: RoundingLoss | None, plan: MergePlan, ran: bool) -> Iterator[str]:
    types = {recipe.stored.dtype.name for recipe in plan.recipes.values() if recipe.updates}
    if loss is None:
        if ran and not any(r.is_replaced or r.overwrites for r in plan.recipes.values()):
            yield "no weight changed: the strength is 0, or the adapter is untrained"
    elif loss.kept < LOW_SHARE_KEPT or loss.error > _HIGH_ERROR:
        remedies = ["--dtype float32 keeps all of it"]
        if "bfloat16" in types:
            remedies.append("--dtype float16 keeps most of it at the same size")
        elif not types <= {"float16", "float32"}:
            remedies.append("--dtype float16 keeps most of it")
        is_possible = any(_can_round_stochastically(r) for r in plan.recipes.values() if r.updates)
        if loss.mode == "nearest" and loss.kept < LOW_SHARE_KEPT and is_possible:
            remedies.append("--rounding stochastic keeps it on average, with more noise")
        if plan.model.checkpoint.is_gguf and plan.model.checkpoint.gguf_field(
            "tokenizer.ggml.model"
        ):
            remedies.append("`lorafold convert --to gguf` keeps the adapter apart, and whole")
        verdict = ", which is worse than not merging" if loss.error > 1 else ""
        yield (
            f"the update is small for {' and '.join(sorted(types))}: rounding left "
            f"{loss.unchanged:.0%} of the adapted weights unchanged, for an error of "
            f"{loss.error:.0%} of the update{verdict}. {'; '.join(remedies)}"
        )


def stochastic_warnings(rounding: Rounding, plan: MergePlan) -> Iterator[str]:
    """Names the types that are rounded to nearest although stochastic rounding was asked for."""
    if rounding.mode != "stochastic":
        return
    computed = [r for r in plan.recipes.values() if not r.is_copy and not r.follows]
    if any(map(_can_round_stochastically, computed)):
        took_effect("rounding", "seed")
    if types := {
        r.encoder.name for r in computed if r.encoder and not _can_round_stochastically(r)
    }:
        took_effect("rounding")
        yield (
            f"--rounding stochastic does not apply to {' and '.join(sorted(types))}, so those "
            "tensors are rounded to nearest; --dtype float16 keeps more of a small update"
        )


def _can_round_stochastically(recipe: Recipe) -> bool:
    if recipe.encoder:
        return recipe.encoder.can_round_stochastically
    return recipe.spec.dtype.size_bytes < max(4, recipe.source.dtype.size_bytes)
