"""What a resumed merge must have in common with the one that was interrupted."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from lorafold.adapters.files import AdapterHints
from lorafold.merging.planning import MergePlan
from lorafold.storage.arrangement import OutputLayout


def other_inputs(arrangement: OutputLayout, hints: AdapterHints) -> Iterator[Path]:
    """Beside the weights of the base and the adapters."""
    yield from filter(os.path.isfile, hints.paths)
    yield from (file.path for file in arrangement.copies.values() if file.path)


def described(plan: MergePlan, arrangement: OutputLayout) -> Iterator[object]:
    """The plan itself, so that it does not matter how the options were spelled."""
    for application in plan.applications:
        for scaled in application.scaled_matches:
            module, placements = scaled.match.module, [p for _, p in scaled.match.pieces]
            yield module.name, module.kind, scaled.scale_value, scaled.strength, placements
        yield [
            (matched.target, matched.placement)
            for matched in application.matched_adapter.replacements
        ]
    for name, recipe in plan.recipes.items():
        yield name, recipe.source.name, recipe.stored.dtype.name, recipe.stored.shape
    yield [(name, own.size_bytes, own.offsets) for name, own in arrangement.plans.items()]
    yield arrangement.texts, list(arrangement.copies)
