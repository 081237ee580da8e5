"""Gives one set of names to adapters that were trained through different classes of one model.

A class with a head keeps the model under an attribute, so `bert.encoder.layer.0` in one adapter is
`encoder.layer.0` in another. A loader would apply only one of the two spellings.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from lorafold.adapters.weight_updates import WeightUpdate
from lorafold.matching.adapters import MatchedAdapter


class _Wrapping(NamedTuple):
    """What stands before a layer's name in an adapter, and in the base."""

    own: str
    base: str


def wrapped_alike(
    changes: Sequence[WeightUpdate], adapters: Sequence[MatchedAdapter]
) -> list[WeightUpdate]:
    """Returns the updates under the names of the adapter that owns any head, or else the first."""
    wrappings = [_wrapping(matched) for matched in adapters]
    owner = next((i for i, matched in enumerate(adapters) if matched.adapter.replacements), 0)
    return [_moved(c, wrappings[c.terms[0].origin], wrappings[owner]) for c in changes]


def _wrapping(matched: MatchedAdapter) -> _Wrapping | None:
    """Finds how an adapter's names differ from the base's, or None if they are of another kind."""
    if matched.adapter.has_component_prefixes:
        return None
    found = None
    for match in matched.matches:
        own, target = match.module.parameter, match.targets[0]
        if own.endswith(f".{target}"):
            return _Wrapping(own.removesuffix(target), "")
        if target.endswith(f".{own}"):
            return _Wrapping("", target.removesuffix(own))
        if own == target:
            found = _Wrapping("", "")
    return found


def _moved(change: WeightUpdate, old: _Wrapping | None, new: _Wrapping | None) -> WeightUpdate:
    name = change.module_path.module
    if old is None or new is None or old == new or not name.startswith(old.own):
        return change
    in_base = old.base + name.removeprefix(old.own)
    if not in_base.startswith(new.base):  # a head, which lies outside the wrapped model
        return change
    name = new.own + in_base.removeprefix(new.base)
    module_path = change.module_path._replace(module=name)
    return replace(change, module_path=module_path, parameter=change.parameter and name)
