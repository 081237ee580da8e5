"""Describes a merge, so that a resumed run can tell whether it is the interrupted one."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

from lorafold.adapters.files import AdapterHints
from lorafold.merging.planning import MergePlan
from lorafold.quantisation.base import PackableWeight
from lorafold.storage.arrangement import OutputLayout


def other_inputs(layout: OutputLayout, hints: AdapterHints) -> Iterator[Path]:
    """Yields the local files that a merge reads besides the base's and the adapters' weights."""
    yield from filter(os.path.isfile, hints.paths)
    yield from (file.path for file in layout.copies.values() if file.path)


def described(plan: MergePlan, layout: OutputLayout) -> Iterator[object]:
    """Yields plain values that describe the plan, whose reprs go into the journal's identity.

    They describe the plan rather than the options, so it does not matter how those were spelled.
    The caller adds the `Rounding` and the device.
    """
    for applied in plan.applied_adapters:
        for scaled in applied.scaled_matches:
            module, placements = scaled.match.module, [p for _, p in scaled.match.pieces]
            yield module.name, module.kind, scaled.scale_value, scaled.strength, placements
        yield [
            (matched.target, matched.placement) for matched in applied.matched_adapter.replacements
        ]
    for name, recipe in plan.recipes.items():
        yield name, recipe.source.name, recipe.stored.dtype.name, recipe.stored.shape
        if recipe.packed:
            yield recipe.outputs, recipe.has_new_scales, _format_of(recipe.packed)
    yield [(name, own.size_bytes, own.offsets) for name, own in layout.plans.items()]
    yield layout.texts, list(layout.copies)


def _format_of(weight: PackableWeight) -> object:
    """Returns the settings that decide a weight's grids and tiles, which may come from a config."""
    values = [getattr(weight, field.name) for field in fields(weight) if field.name != "origin"]
    settings = [value for value in values if isinstance(value, int | float | str | tuple)]
    return type(weight).__name__, weight.width, weight.tile_rows, settings
