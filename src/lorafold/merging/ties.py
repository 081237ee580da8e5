"""Decides from the merged values whether tied tables are still one table.

An adapter's config cannot tell: PEFT saves `ensure_weight_tying` also where it tied nothing.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

from lorafold.errors import UnsupportedError
from lorafold.linalg.precision import Precision
from lorafold.merging.recipes import Recipe
from lorafold.models.model import Model
from lorafold.models.ties import Tie
from lorafold.wording import some


def settle_aliases(recipes: dict[str, Recipe], model: Model, tied: Collection[str]) -> list[str]:
    """Returns warnings about names that were one tensor in the base, and now differ.

    loralib lists a convolution's tensors twice, so in `recipes` the second name follows the first.
    """
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for name, weight in model.weights.items():
        if weight.count and name not in tied:
            groups[weight.identity].append(name)
    warnings = []
    for names in (names for names in groups.values() if len(names) > 1):
        changed = [name for name in names if recipes[name].edits or recipes[name].is_replaced]
        for name in changed:
            module, _, parameter = name.rpartition(".")
            if (twin := f"{module}.conv.{parameter}") in names and twin not in changed:
                recipes[twin] = recipes[name]
        stale = [
            name for name in names if not recipes[name].edits and not recipes[name].is_replaced
        ]
        if changed and stale:
            warnings.append(
                f"{changed[0]} was one tensor with {some(stale)}, but only it is adapted; load "
                "the result only into a model that keeps them apart"
            )
    return warnings


_SAME = 1e-6  # relative; mirrored factors give the same sum, but in another order


def settle_tie(recipes: dict[str, Recipe], tie: Tie, tied: Sequence[str], model: Model) -> bool:
    """Returns whether the tied tables now differ, and else drops the names that need no storing."""
    apart = any(not _same_result(recipes[tied[0]], recipes[name]) for name in tied[1:])
    for copy, original in tie.biases.items():
        if not recipes[copy].is_replaced and not recipes[copy].edits:
            recipes[copy] = recipes[original]
        elif recipes[copy].is_replaced and not recipes[original].is_replaced and not apart:
            recipes[original] = recipes[copy]
        apart = apart or not _same_result(recipes[copy], recipes[original])
    if not tie.splittable and (apart or len(tied) == 1):
        raise UnsupportedError(
            f"the adapter changes {tie.embedding.name} or the output head that is tied to it, but "
            f"not both alike, and the name that {model.architecture or model.label} has for a "
            "separate head is unknown; save the base untied, with both tensors, and merge into "
            "that"
        )
    if not apart:
        recipes.update(dict.fromkeys(tied, recipes[tie.embedding.name]))
        for name in (*tie.names, *tie.biases):
            if name not in model.weights:
                del recipes[name]
    return apart


def _same_result(first: Recipe, second: Recipe) -> bool:
    if first.spec.shape != second.spec.shape:
        return False
    if first.source.identity == second.source.identity and first.edits == second.edits:
        return True
    everything, precision = range(first.spec.count), Precision()
    width = math.lcm(*(edit.placement.shape[1] for edit in second.edits))
    step = first.tile_elements("cpu", width)
    ours, theirs = (recipe.tiles(everything, precision, step) for recipe in (first, second))
    return all(
        (a.values - b.values).abs_().max() <= _SAME * a.values.abs().max()
        for a, b in zip(ours, theirs, strict=True)
    )
