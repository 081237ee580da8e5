"""Takes the frozen base out of an adapter that was given as a whole PEFT model's state dict."""

from __future__ import annotations

from dataclasses import replace

from lorafold.adapters.adapter import Adapter, Replacement
from lorafold.deferred import torch
from lorafold.matching.names import WeightIndex
from lorafold.merging.applying import base_recipes
from lorafold.models.model import Model
from lorafold.models.ties import find_tie
from lorafold.quantisation.base import QuantisedWeight
from lorafold.storage.tensors import LazyTensor
from lorafold.wording import counted, some


def without_frozen_base(adapter: Adapter, base: Model | None) -> Adapter:
    """Returns the adapter as `save_pretrained` would save it.

    With the base at hand, a tensor outside the adapted layers that differs from the base's is kept,
    since it was trained after all. Without it, a warning says what was left out.
    """
    frozen = [replacement for replacement in adapter.replacements if replacement.is_incidental]
    if not frozen:
        return adapter
    warnings = adapter.warnings
    if base:
        frozen = _untrained(frozen, adapter, base)
    else:
        warnings += (
            f"{adapter.label} holds a whole model, of which {counted(len(frozen), 'tensor')} "
            f"({some([r.parameter for r in frozen], 2)}) are left out as frozen; if you trained or "
            "resized any of them, pass --base, and those that differ from it are kept",
        )
    keys = {replacement.tensor.name for replacement in frozen}
    shards = tuple(
        replace(shard, tensors={k: tensor for k, tensor in shard.tensors.items() if k not in keys})
        for shard in adapter.checkpoint.shards
    )
    return replace(
        adapter,
        checkpoint=replace(adapter.checkpoint, shards=shards),
        replacements=tuple(r for r in adapter.replacements if r.tensor.name not in keys),
        warnings=warnings,
    )


def _untrained(candidates: list[Replacement], adapter: Adapter, base: Model) -> list[Replacement]:
    recipes = base_recipes(base, find_tie(base, base.architecture))
    weight_index = WeightIndex(
        {name: recipe.spec for name, recipe in recipes.items()}, base.label, base
    )
    adapted = {module.parameter for module in adapter.modules}
    return [
        candidate
        for candidate in candidates
        if candidate.parameter in adapted
        or not (name := weight_index.name(candidate.parameter))
        or not _differs(candidate.tensor, recipes[name].source)
    ]


def _differs(ours: LazyTensor, theirs: LazyTensor) -> bool:
    """A weight that was only loaded in another type, or quantised, does not count."""
    if not ours.dtype.holds_weights or isinstance(theirs, QuantisedWeight):
        return False
    everything = range(ours.count)
    return ours.count != theirs.count or any(
        not torch.equal(new, old.to(new.dtype))
        for new, old in zip(ours.chunks(everything), theirs.chunks(everything), strict=True)
    )
