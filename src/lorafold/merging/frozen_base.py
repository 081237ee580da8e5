"""Deals with the frozen base in an adapter that was given as a whole PEFT model's state dict."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice

from lorafold.adapters.adapter import Adapter, Replacement
from lorafold.deferred import torch
from lorafold.errors import MismatchError
from lorafold.linalg.precision import Precision
from lorafold.matching.adapters import MatchedAdapter
from lorafold.matching.names import WeightIndex
from lorafold.merging.applying import base_recipes
from lorafold.merging.recipes import Recipe
from lorafold.models.model import Model
from lorafold.models.ties import find_tie
from lorafold.quantisation.base import QuantisedWeight
from lorafold.storage.tensors import LazyTensor
from lorafold.wording import counted, some

_WEIGHTS_TO_COMPARE = 8
_MERGED_COSINE = 0.5  # it is near 1 after a merge, and near 0 otherwise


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


def refuse_merged_state_dict(
    matched: MatchedAdapter, recipes: Mapping[str, Recipe], base: Model
) -> None:
    """Refuses a whole PEFT model's state dict whose weights have the update in them already.

    The sign is that a weight differs from the base's in the direction of its own update. The first
    tile of a few adapted weights shows that.
    """
    names = (own.target for own in matched.replacements if own.replacement.is_incidental)
    adapted = (name for name in names if recipes[name].updates and name in base.weights)
    for name in islice(adapted, _WEIGHTS_TO_COMPARE):
        recipe, old = recipes[name], base.weights[name]
        if old.shape != recipe.spec.shape:
            continue
        first = range(min(old.count, recipe.tile_elements("cpu")))
        (tile,) = recipe.tiles(first, Precision(), keeps_before=lambda _: True)
        (old_values,) = old.chunks(first, len(first))
        assert tile.before is not None
        held, update = tile.before.float() - old_values.float(), tile.values - tile.before
        if held.dot(update) > _MERGED_COSINE * held.norm() * update.norm():
            raise MismatchError(
                f"{matched.adapter.label} holds {name} with the update in it already, as after "
                "merge_adapter(), so it would be merged twice; call unmerge_adapter() first, or "
                "pass only the adapter, from get_peft_model_state_dict()"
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
