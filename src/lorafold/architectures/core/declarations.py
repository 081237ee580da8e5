"""Reads what configs and headers say that a model is, for when its layers fit several."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lorafold.architectures.core import diffusers_classes

# The parts at the end of a path that do not name the model.
_UNNAMED = re.compile(r"|snapshots|[0-9a-f]{40}|transformer(_\w+)?|unet|lora|lycoris")


class Declarations(NamedTuple):
    """A model's class, as a config names it, and freer notes such as a repository's name."""

    class_name: str | None = None
    notes: tuple[str, ...] = ()

    def choice(self, families: Sequence[str], layers: Iterable[str]) -> str | None:
        """Returns the title of the model that is named, if it is one that the layers fit.

        That is one of `families`, or else a class of diffusers that has no name table.
        """
        if not self.class_name and not self.notes:
            return None
        strangers = [own for own in diffusers_classes.having(layers) if not own.family]
        if named := diffusers_classes.by_name().get(self.class_name or ""):
            if named in strangers:
                return named.title
            if named.family in families:
                return named.family
        return self.mentioned([*families, *(own.title for own in strangers)])

    def mentioned(self, titles: Sequence[str]) -> str | None:
        """Returns the one of these titles that the notes name, or None if they disagree.

        In each note the longest counts, since `FLUX.2-dev` also holds `FLUX`.
        """
        found = set()
        for name in map(_model_name, self.notes):
            if held := [title for title in titles if _holds(name, title)]:
                found.add(max(held, key=len))
        return found.pop() if len(found) == 1 else None


UNDECLARED = Declarations()


def _model_name(note: str) -> str:
    """Returns the part of a path or a repository's name that names the model, in lower case."""
    parts = reversed(re.split(r"[/\\]|--", note[-500:].lower()))
    return next((part for part in parts if not _UNNAMED.fullmatch(part)), "")


def _holds(name: str, title: str) -> bool:
    """Says whether a name has the title as words of its own, however they are punctuated."""
    words = re.split("(?=ControlNet)", title)  # as in `FLUX.1-dev-Controlnet-Canny`
    spelt = (r"[\W_]?".join(filter(str.isalnum, word.lower())) for word in words if word)
    after = "[a-z0-9]" if title[-1].isdigit() else "[a-z]"
    return bool(re.search(f"(?<![a-z]){'.*'.join(spelt)}(?!{after})", name))
