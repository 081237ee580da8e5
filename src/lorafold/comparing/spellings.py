"""Finds the weights that adapters name differently, or that only some of them fuse.

A diffusion family's table does this for its layouts. This is for transformers' models, whose names
depend on the class that was trained and on the release.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from lorafold.adapters.weight_updates import WeightUpdate
from lorafold.architectures.core.components import DENOISER
from lorafold.matching.names import WeightIndex, fit_placements
from lorafold.matching.parts import fusion_of_part
from lorafold.placement import IndexMap
from lorafold.storage.tensors import TensorSpec

_Updates = Mapping[str, WeightUpdate]  # by name


def respelled(updates: Sequence[WeightUpdate], label: str) -> list[WeightUpdate]:
    """Returns the updates, with each one moved into any weight that other adapters have for it."""
    groups: dict[frozenset[int], list[WeightUpdate]] = defaultdict(list)
    result = []
    for update in updates:
        if update.module_path.component == DENOISER:
            groups[frozenset(term.origin for term in update.terms)].append(update)
        else:
            result.append(update)
    # The first pass takes the earlier adapters' names, and the second any adapter's fused weights.
    earlier: dict[frozenset[int], list[WeightUpdate]] = {}
    for owners in sorted(groups, key=min):
        others = _of_others(earlier, owners)
        index = _index(others, label)
        earlier[owners] = []
        for update in groups[owners]:
            twin = others.get(index.name(update.name) or "")
            moved = twin and replace(update, module_path=twin.module_path, parameter=twin.parameter)
            earlier[owners].append(moved or update)
    for owners, own in earlier.items():
        others = _of_others(earlier, owners)
        index = _index(others, label)
        result += [_in_fused_weight(update, others, index) for update in own]
    return result


def _of_others(
    groups: Mapping[frozenset[int], Sequence[WeightUpdate]], owners: frozenset[int]
) -> _Updates:
    """Returns the updates that none of those adapters has a part in."""
    return {u.name: u for others, own in groups.items() if others.isdisjoint(owners) for u in own}


def _index(updates: _Updates, label: str) -> WeightIndex:
    return WeightIndex({name: TensorSpec(u.dtype, u.matrix) for name, u in updates.items()}, label)


def _in_fused_weight(update: WeightUpdate, others: _Updates, index: WeightIndex) -> WeightUpdate:
    """Returns an update at its rows in another adapter's fused weight, or else as it is."""
    if not others or update.name in others or not (found := _fused_rows(update, index)):
        return update
    whole, rows = others[found[0]], found[1]
    return replace(whole, terms=tuple(term.moved(rows) for term in update.terms))


def _fused_rows(update: WeightUpdate, index: WeightIndex) -> tuple[str, Sequence[IndexMap]] | None:
    outs, ins = update.matrix
    if (ref := index.ref(update.name)) and ref.part and ref.expert is None:
        placements = fit_placements(ref, update.matrix, False, index)
        return (placements[0].target, placements[0].rows) if len(placements) == 1 else None
    if not (found := fusion_of_part(update.name)) or not (name := index.name(found[2])):
        return None
    (fusion, part, _), (total, width) = found, index.specs[name].shape
    heights = fusion.heights(part, outs, total) if width == ins else None
    return (name, [IndexMap.of(outs, 0, sum(heights[:part]))]) if heights else None
