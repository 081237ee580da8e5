"""Rules that rename a part of a dotted name. In them, `{}` is a segment that is a number."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache


def renamed(name: str, old: str, new: str) -> str | None:
    """Returns a name with the whole segments `old` replaced by `new`, or None if it lacks them.

    A leading `^` ties the segments to the start of the name.
    """
    found = _pattern(old).search(name)
    if not found:
        return None
    return name[: found.start()] + new.lstrip("^").format(*found.groups()) + name[found.end() :]


def keyword_of(segments: str) -> str:
    """Returns a segment that every name has to which a rule about `segments` applies."""
    return next(word for word in segments.lstrip("^").split(".") if "{}" not in word)


@cache
def _pattern(template: str) -> re.Pattern[str]:
    start = "^" if template.startswith("^") else r"(?<![^.])"
    body = re.escape(template.lstrip("^")).replace(r"\{\}", r"(\d+)")
    return re.compile(rf"{start}{body}(?![^.])")


@dataclass(frozen=True)
class Rename:
    """Two names for one module or parameter, each of which may be replaced by the other."""

    first: str
    second: str

    def other_names(self, name: str) -> Iterator[str]:
        """Yields what the rule makes of a name, in each direction in which it applies."""
        for old, new in ((self.first, self.second), (self.second, self.first)):
            if other := renamed(name, old, new):
                yield other


def renames(first: str, second: str, pairs: dict[str, str]) -> tuple[Rename, ...]:
    """Builds a rename for each pair of names, under the prefixes `first` and `second`."""
    return tuple(Rename(first + ours, second + theirs) for ours, theirs in pairs.items())
