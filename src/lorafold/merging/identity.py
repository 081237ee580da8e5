"""What a resumed merge must have in common with the one that was interrupted."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from lorafold.adapters.files import Hints
from lorafold.merging.planning import Plan
from lorafold.storage.arrangement import Arrangement


def other_inputs(arrangement: Arrangement, hints: Hints) -> Iterator[Path]:
    """Beside the weights of the base and the adapters."""
    yield from filter(os.path.isfile, hints.paths)
    yield from (file.path for file in arrangement.copies.values() if file.path)


def described(plan: Plan, arrangement: Arrangement) -> Iterator[object]:
    """The plan itself, so that it does not matter how the options were spelled."""
    for application in plan.applications:
        for dose in application.doses:
            module, placements = dose.match.module, [p for _, p in dose.match.pieces]
            initial = module.initial and module.initial.kind
            yield module.name, module.kind, initial, dose.scale_value, dose.strength, placements
        yield [(swap.target, swap.placement) for swap in application.matching.swaps]
    for name, recipe in plan.recipes.items():
        yield name, recipe.source.name, recipe.stored.dtype.name, recipe.stored.shape
    yield [(name, own.size_bytes, own.offsets) for name, own in arrangement.plans.items()]
    yield arrangement.texts, list(arrangement.copies)
