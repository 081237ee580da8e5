"""The two things that a naming table can say. In both, `{}` stands for a number."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache


def respell(name: str, old: str, new: str) -> str | None:
    """Replaces whole segments of a dotted name; a leading `^` ties them to its start."""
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
    """Two names for one thing."""

    first: str
    second: str

    def spellings(self, name: str) -> Iterator[str]:
        for old, new in ((self.first, self.second), (self.second, self.first)):
            if other := respell(name, old, new):
                yield other


@dataclass(frozen=True)
class Fusion:
    """One weight whose rows are those of several, in order."""

    whole: str
    parts: tuple[str, ...]


def renames(first: str, second: str, pairs: dict[str, str]) -> tuple[Rename, ...]:
    """Renames that share a pair of prefixes."""
    return tuple(Rename(first + ours, second + theirs) for ours, theirs in pairs.items())
