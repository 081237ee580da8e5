"""Measures how much of an update survived rounding, and tells the user how to keep more."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields

from lorafold.call_log import took_effect
from lorafold.deferred import torch
from lorafold.execution.tasks import Measured
from lorafold.merging.planning import MergePlan
from lorafold.merging.recipes import Recipe
from lorafold.quantisation.rounding import LOW_SHARE_KEPT, Rounding
from lorafold.wording import listed

_HIGH_ERROR = 0.3  # a report warns if the rounding error is above this share of the update
_FEWEST_MEASURED = 2**11  # elements in the sample of one task
_PIECE_ELEMENTS = 2**18  # that are measured at a time, since that takes several temporaries


@dataclass(frozen=True, kw_only=True)
class RoundingStats:
    """Sums over some tiles that compare the update that was meant with the one that was stored."""

    meant: float = 0.0  # <meant, meant>
    shown: float = 0.0  # <shown, meant>, where shown is the change in the stored values
    missed: float = 0.0  # <shown - meant, shown - meant>
    moved: float = 0.0  # the number of elements that were meant to move
    stuck: float = 0.0  # the number of those that did not
    sampled: float = 0  # the number of elements measured

    @staticmethod
    def of(
        before: torch.Tensor, exact: torch.Tensor, after: torch.Tensor, stands_for: float
    ) -> RoundingStats:
        """Measures a flat tile, which stands for that many tiles. `after` is `exact` as stored."""
        meant = (exact - before).nan_to_num_(0.0, 0.0, 0.0)
        shown = after.to(exact.dtype) - before.to(after.dtype).to(exact.dtype)
        shown.nan_to_num_(0.0, 0.0, 0.0)
        moved = meant.bool()
        count = torch.count_nonzero(moved)
        stuck = count - torch.count_nonzero(moved.logical_and_(shown.bool()))
        sums = [meant.dot(meant), shown.dot(meant), shown.sub_(meant).dot(shown), count, stuck]
        return RoundingStats.from_numbers([*(stands_for * n.item() for n in sums), exact.numel()])

    @staticmethod
    def of_sample(
        before: torch.Tensor,
        exact: torch.Tensor,
        after: torch.Tensor,
        share: float,
        width: int,
        stands_for: float = 1.0,
    ) -> RoundingStats:
        """Measures a flat tile as `of` does, but on only `share` of the elements it stands for.

        They are evenly spaced, at a distance that visits every place in a row of `width`.
        """
        count = len(exact)
        step = min(int(1 / (share * stands_for)), count // _FEWEST_MEASURED)
        if step > 1:
            step = next(n for n in range(step, step + width + 1) if math.gcd(n, width) == 1)
            before, exact, after = (own[::step].contiguous() for own in (before, exact, after))
        stats, stands_for = RoundingStats(), stands_for * count / len(exact)
        for start in range(0, len(exact), _PIECE_ELEMENTS):
            cut = slice(start, start + _PIECE_ELEMENTS)
            stats += RoundingStats.of(before[cut].to(exact), exact[cut], after[cut], stands_for)
        return stats

    @property
    def numbers(self) -> tuple[float, ...]:
        """The sums in the fields' order, as a task reports them."""
        return self.meant, self.shown, self.missed, self.moved, self.stuck, self.sampled

    @staticmethod
    def from_numbers(numbers: Iterable[float]) -> RoundingStats:
        """Returns the sums from their values in the fields' order, as a task reports them."""
        names = (field.name for field in fields(RoundingStats))
        return RoundingStats(**dict(zip(names, numbers, strict=True)))

    def __add__(self, other: RoundingStats) -> RoundingStats:
        return RoundingStats.from_numbers(map(operator.add, self.numbers, other.numbers))


@dataclass(frozen=True, kw_only=True)
class RoundingLoss:
    """What rounding cost a merge, from the update that was meant, D, and the stored change, S."""

    mode: str
    kept: float  # <S, D> / <D, D>
    error: float  # |S - D| / |D|
    unchanged: float  # the share of the weights that should have moved and did not
    sampled: int  # the number of weights measured


def rounding_loss(results: list[Measured], rounding: Rounding) -> RoundingLoss | None:
    """Returns the loss that the tasks measured, or None if no weight was meant to move."""
    total = sum(map(RoundingStats.from_numbers, filter(None, results)), RoundingStats())
    if not total.meant:
        return None
    error = math.sqrt(total.missed / total.meant)
    kept, unchanged = total.shown / total.meant, total.stuck / total.moved
    return RoundingLoss(
        mode=rounding.mode, kept=kept, error=error, unchanged=unchanged, sampled=int(total.sampled)
    )


def rounding_warnings(loss: RoundingLoss | None, plan: MergePlan, ran: bool) -> Iterator[str]:
    """Warns if a merge that ran changed nothing, or if rounding lost much of its update."""
    types = {_type_name(recipe) for recipe in plan.recipes.values() if recipe.updates}
    if loss is None:
        if ran and not any(r.is_replaced or r.overwrites for r in plan.recipes.values()):
            yield "no weight changed: the strength is 0, or the adapter is untrained"
    elif loss.kept < LOW_SHARE_KEPT or loss.error > _HIGH_ERROR:
        remedies = "; ".join(_remedies(loss, plan, types))
        verdict = ", which is worse than not merging" if loss.error > 1 else ""
        yield (
            f"the update is small for {listed(types)}: rounding left "
            f"{loss.unchanged:.0%} of the adapted weights unchanged, for an error of "
            f"{loss.error:.0%} of the update{verdict}. {remedies[0].upper()}{remedies[1:]}"
        )


def _remedies(loss: RoundingLoss, plan: MergePlan, types: set[str]) -> Iterator[str]:
    """Yields the ways to keep more of an update, beginning with those that keep the size."""
    updated, model = [recipe for recipe in plan.recipes.values() if recipe.updates], plan.model
    is_gguf_text = model.checkpoint.gguf_field("tokenizer.ggml.model")
    if any(recipe.packed for recipe in updated):
        if is_gguf_text or re.search("CausalLM|LMHead|ConditionalGen", model.architecture):
            yield "--calibrate TEXT keeps more of its effect at the same size"
        yield "a merge into the 16-bit original with this base as --like keeps it"
    yield "--dtype float32 keeps all of it"
    if "bfloat16" in types:
        yield "--dtype float16 keeps most of it at the same size"
    elif not types <= {"float16", "float32"}:
        yield "--dtype float16 keeps most of it"
    is_possible = any(map(_can_round_stochastically, updated))
    if loss.mode == "nearest" and loss.kept < LOW_SHARE_KEPT and is_possible:
        yield "--rounding stochastic keeps it on average, with more noise"
    if is_gguf_text:
        yield "`lorafold convert --to gguf` keeps the adapter apart, in a file of its own"


def stochastic_warnings(rounding: Rounding, plan: MergePlan) -> Iterator[str]:
    """Names the types that are rounded to nearest although stochastic rounding was asked for."""
    if rounding.mode != "stochastic":
        return
    computed = [r for r in plan.recipes.values() if not r.is_copy and not r.written_by]
    if any(map(_can_round_stochastically, computed)):
        took_effect("rounding", "seed")
    if types := {_type_name(r) for r in computed if r.packed and not _can_round_stochastically(r)}:
        took_effect("rounding")
        yield (
            f"--rounding stochastic does not apply to {listed(types)}, so those "
            "tensors are rounded to nearest; --dtype float16 keeps more of a small update"
        )


def _type_name(recipe: Recipe) -> str:
    return recipe.packed.type_name if recipe.packed else recipe.spec.dtype.name


def _can_round_stochastically(recipe: Recipe) -> bool:
    if recipe.packed:
        return recipe.packed.can_round_stochastically
    return recipe.spec.dtype.size_bytes < max(4, recipe.source.dtype.size_bytes)
