"""How much an input may ask for. Each limit is far above real files; past it, reading stops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

from lorafold.errors import InputError

HEADER_BYTES = 100_000_000  # also of an index or any other JSON file
CONFIG_BYTES = 2_000_000  # of YAML and Python, which are far slower to parse
TENSORS = 1_000_000
NAME_CHARACTERS = 1000
AXES = 16
UNSTORED_ELEMENTS = 2**26  # that the shape of an empty or broadcast tensor may span
CHANNELS = 2**20  # in a width or a count of heads that a config gives
# No alpha, scale, strength or other number that an input gives may reach this size. It is far
# enough below float32's largest value, 3.4e38, to stay finite there.
LARGEST_NUMBER = 1e30
NESTING = 100
JSON_VALUES = 10_000_000
REPEATED_VALUES = 2_000_000  # that a pickle, YAML or Python config makes by referring to its parts
PATTERN_CHARACTERS = 500_000
PATTERN_SETS = 1000  # as in `[a-z]`; `re` takes milliseconds to compile a wide one
PATTERN_SECONDS = 1.0  # for all of a pattern's searches, beyond a millisecond for each
PATTERN_REPEATS = 100_000  # that its counts ask for, as in `(a{3}){2}`

_CONTAINERS = (dict, list, tuple, set, frozenset)
_CHARACTERS_PER_VALUE = 16


def exceeded(limit: int, label: str, what: str) -> InputError:
    return InputError(
        f"{label} has more than {limit:,} {what}, which is lorafold's limit; is it damaged?"
    )


def require_within(limit: int, count: float, label: str, what: str) -> None:
    if count > limit:
        raise exceeded(limit, label, what)


def require_tensor(name: str, shape: Sequence[int], stored_elements: int, label: str) -> None:
    require_within(NAME_CHARACTERS, len(name), label, "characters in a tensor's name")
    require_within(AXES, len(shape), label, f"axes in {name}")
    span = 1
    for length in shape:
        span *= length or 1
    if span > stored_elements:
        require_within(UNSTORED_ELEMENTS, span, label, f"elements that are not stored in {name}")


class Budget:
    """Of values, for formats in which a few bytes can refer to much, and to that again."""

    def __init__(self, label: str) -> None:
        self._label, self._spent = label, 0

    def earn(self, size_bytes: int) -> None:
        """A value that is written out is not a repeated one, and takes a byte at least."""
        self._spent -= size_bytes

    def spend(self, count: int) -> None:
        self._spent += count
        require_within(REPEATED_VALUES, self._spent, self._label, "repeated values")

    def spend_on(self, value: Any, content: Callable[[Any], Any] | None = None) -> None:
        """Counts a level before it is expanded. `content` takes a value out of its wrapper."""
        level: Iterable[Any] = (value,)
        for _ in range(NESTING):
            containers, count = [], 0
            for item in map(content, level) if content else level:
                if isinstance(item, _CONTAINERS):
                    containers.append(item)
                    count += len(item)
                elif isinstance(item, str | bytes):
                    count += len(item) // _CHARACTERS_PER_VALUE
            self.spend(count)
            if not containers:
                return
            values = [entries.values() for entries in containers if isinstance(entries, dict)]
            level = chain(*containers, *values)
        raise exceeded(NESTING, self._label, "levels of nesting")
