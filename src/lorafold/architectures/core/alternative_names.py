"""Looks up a tensor under the other names that the families' renames give it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache

from lorafold.architectures import generic, registry
from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.rules import Rename, keyword_of
from lorafold.errors import MismatchError
from lorafold.wording import some

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


class NameIndex:
    """The tensor names of one model, searchable by the name that an adapter uses for each.

    `tops` holds the first segments of the names that it was built with.
    """

    def __init__(self, names: Iterable[str], label: str) -> None:
        self._label = label
        self._names: set[str] = set()
        self._by_tail: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self.add(name)
        self.tops = {name.partition(".")[0] for name in self._names}

    def add(self, name: str) -> None:
        """Adds a name, such as that of a new head."""
        if name not in self._names:
            self._names.add(name)
            self._by_tail[name.partition(".")[2]].append(name)

    def find(self, wanted: str) -> str | None:
        """Returns the model's name for `wanted`, if it has one. Two candidates are an error."""
        if wanted in self._names:
            return wanted
        names = alternative_names(wanted)
        return self._only(wanted, names) or self._only(wanted, self._reprefixed(names))

    def _only(self, wanted: str, names: Iterable[str]) -> str | None:
        found = sorted(self._names.intersection(names))
        if len(found) > 1:
            raise MismatchError(
                f"{wanted} could mean {some(found)} in {self._label}; "
                "merge into the model that the adapter was trained on"
            )
        return found[0] if found else None

    def _reprefixed(self, names: Iterable[str]) -> Iterator[str]:
        """Yields the names with a first segment added or dropped, but never exchanged.

        A class with a head puts the model's body under such a prefix.
        """
        for name in names:
            top, _, tail = name.partition(".")
            if top not in self.tops:
                yield from self._by_tail.get(name, ())
                if not any(word in top for word in generic.TOWER_WORDS):
                    yield tail


def alternative_names(name: str) -> list[str]:
    """Returns the name itself, and then every other name that the renames give it."""
    if not (numbers := _NUMBER.findall(name)):
        return list(_all_names(registry.ARCHITECTURES, name))
    places = iter(range(len(numbers)))
    # No rule depends on a number's value, so all blocks share one search of the tables.
    pattern = _NUMBER.sub(lambda _: str(next(places)), name)
    others = _all_names(registry.ARCHITECTURES, pattern)
    return [_NUMBER.sub(lambda n: numbers[int(n[0])], other) for other in others]


@lru_cache(maxsize=4096)
def _all_names(architectures: tuple[Architecture, ...], name: str) -> tuple[str, ...]:
    names = [name]
    for words, rules in _stages(architectures):
        touched = [known for known in names if not words.isdisjoint(known.split("."))]
        names += [other for known in touched for rule in rules for other in rule.other_names(known)]
    return tuple(dict.fromkeys(names))


@cache
def _stages(architectures: tuple[Architecture, ...]) -> list[tuple[set[str], tuple[Rename, ...]]]:
    """Returns the renames in stages, of each of which at most one applies to a name.

    Each stage comes with its rules' keywords, by which most names are passed over at once.
    """
    in_blocks = tuple(rule for architecture in architectures for rule in architecture.renames)
    stages = (generic.TOWER_RENAMES, generic.LEVEL_RENAMES, in_blocks, generic.PARAMETER_RENAMES)
    return [
        ({keyword_of(side) for rule in rules for side in (rule.first, rule.second)}, rules)
        for rules in stages
    ]
