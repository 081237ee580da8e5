"""Names the diffusion models that a set of modules may belong to, and the layout of its names."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from lorafold.architectures.core import diffusers_classes
from lorafold.architectures.core.detection import DetectedLayout
from lorafold.architectures.core.diffusers_classes import DiffusersClass
from lorafold.architectures.core.name_tables import DIFFUSERS, flat, pattern_of

MIXED, SHARED = "mixed", "shared"  # names from both layouts, and names that both layouts have

_LAST_WORD = re.compile(r"[^.]+(\.#)?$")


class Identity(NamedTuple):
    """The families that fit, the layout, and other models that have the same layers."""

    families: tuple[str, ...] = ()
    layout: str | None = None
    lookalikes: tuple[str, ...] = ()


def identify(detected: DetectedLayout) -> Identity:
    """Names every family that fits equally well, unless a config or a header settles it."""
    best, name = next(iter(detected.verdict.likely), None), detected.declared.class_name
    titles = _distinct(title for table in detected.candidates for title in _models(table.title))
    classes = detected.classes
    named = diffusers_classes.by_name().get(name or "")
    # A class of its own explains the layers that a family's table lacks.
    is_relative = bool(best and best.unknown_layers and classes)
    if best and detected.is_known and not is_relative:
        is_settled = best.is_declared or detected.is_whole
        others = () if is_settled else _titles(_lookalikes(detected))
        return Identity(titles, _layout(detected), others)
    if name and (detected.is_whole or named in classes):
        is_of_family = named and named.family and not is_relative and best
        return Identity(titles if is_of_family else (diffusers_classes.title_of(name),), DIFFUSERS)
    sized = [own for own in classes if _has_sizes(own, detected)]
    complete = [own for own in classes if _is_covered(own, detected)]
    if not (best or sized or complete or detected.has_prefix):
        return Identity()  # language and vision models have some of these names too
    classes = [own for own in sized if own in complete] or sized or complete or classes
    found = _titles(classes) if is_relative else _distinct([*titles, *_titles(classes, True)])
    chosen = detected.declared.mentioned(found)
    layout = DIFFUSERS if classes else _layout(detected)
    return Identity((chosen,) if chosen else found, layout)


def closer_lookalikes(detected: DetectedLayout) -> tuple[str, ...]:
    """Names the models without a table that explain an adapter's choice of layers better.

    Trainers choose layers by their last names. So an adapter with `attn1.to_q` and no `attn2.to_q`
    is likelier to be for a model that has no `attn2`.
    """
    titles = {table.title for table in detected.candidates}
    is_unet = detected.candidates[0].component == "unet"  # its title depends on its sizes
    own = (c for c in detected.classes if c.family in titles or (is_unet and c.family))
    if any(_is_fully_targeted(found, detected) for found in own):
        return ()
    return _titles(c for c in _lookalikes(detected) if _is_fully_targeted(c, detected))


def _lookalikes(detected: DetectedLayout) -> list[DiffusersClass]:
    """Returns the classes with no table that fit. Sizes count only at a published model's."""
    strangers = [own for own in detected.classes if not own.family]
    is_real = detected.is_published or any(_has_sizes(own, detected) for own in detected.classes)
    return [own for own in strangers if not is_real or _has_sizes(own, detected)]


def _has_sizes(own: DiffusersClass, detected: DetectedLayout) -> bool:
    return all(own.lengths.issuperset(detected.shapes[layer]) for layer in detected.layers)


def _is_covered(
    own: DiffusersClass, detected: DetectedLayout, counts: Callable[[str], bool] = bool
) -> bool:
    """Says whether the modules include each of the class's usual layers that `counts`."""
    patterns = set(map(pattern_of, detected.shapes))
    return all(flat(layer) in patterns for layer in own.layers if counts(layer))


def _is_fully_targeted(own: DiffusersClass, detected: DetectedLayout) -> bool:
    """Says whether the modules include every layer that has the last name of one of them."""
    patterns = set(map(pattern_of, detected.layers))
    targets = {_last_word(layer) for layer in own.layers if flat(layer) in patterns}
    return _is_covered(own, detected, lambda layer: _last_word(layer) in targets)


def _last_word(layer: str) -> str:
    found = _LAST_WORD.search(layer)
    return found[0] if found else layer


def _layout(detected: DetectedLayout) -> str | None:
    """Returns the layout of the names, if the families that fit agree on it."""
    found = set()
    for evidence in detected.verdict.likely:
        layouts = set(map(evidence.name_table.layout_of, evidence.known)) - {None}
        found.add(MIXED if len(layouts) > 1 else layouts.pop() if layouts else SHARED)
    found = found - {SHARED} or found
    return found.pop() if len(found) == 1 else None


def _models(title: str) -> list[str]:
    return title.split(" or ")


def _titles(classes: Iterable[DiffusersClass], by_family: bool = False) -> tuple[str, ...]:
    return _distinct((by_family and own.family) or own.title for own in classes)


def _distinct(titles: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(titles))
