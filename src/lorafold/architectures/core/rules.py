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

    @property
    def words(self) -> set[str]:
        """A segment of each side. The rule can only apply to a name that has one of them."""
        sides = (side.lstrip("^").split(".") for side in (self.first, self.second))
        return {next(word for word in side if "{}" not in word) for side in sides}

    def other_names(self, name: str) -> Iterator[str]:
        """Yields what the rule makes of a name, in each direction in which it applies."""
        for old, new in ((self.first, self.second), (self.second, self.first)):
            if other := renamed(name, old, new):
                yield other


def renames(first: str, second: str, pairs: dict[str, str]) -> tuple[Rename, ...]:
    """Builds a rename for each pair of names, under the prefixes `first` and `second`."""
    return tuple(Rename(first + ours, second + theirs) for ours, theirs in pairs.items())
