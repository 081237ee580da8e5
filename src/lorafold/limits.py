"""The limits on how much an input may ask for, so that no file can exhaust memory or time.

Each limit is far above what real files need. Reading stops with an error when one is passed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

from lorafold.errors import InputError

HEADER_BYTES = 100_000_000  # of a weights file's header, a shard index or any other JSON file
CONFIG_BYTES = 2_000_000  # of a config in YAML or Python, which are far slower to parse
TENSORS = 1_000_000  # in one file or index
NAME_CHARACTERS = 1000  # in a tensor's name
AXES = 16  # of a tensor
UNSTORED_ELEMENTS = 2**26  # that the shape of an empty or broadcast tensor may span
CHANNELS = 2**20  # in a width or a count of heads that a config gives
# No alpha, scale, strength or other number that an input gives may reach this size. It is far
# enough below float32's largest value, 3.4e38, to stay finite there.
LARGEST_NUMBER = 1e30
NESTING = 100  # levels of lists and dicts inside each other
JSON_VALUES = 10_000_000  # in one JSON text, counted by its commas
REPEATED_VALUES = 2_000_000  # that a pickle, YAML or Python config makes by referring to its parts

# The limits on a regular expression that a config or an option gives.
PATTERN_CHARACTERS = 500_000
PATTERN_SETS = 1000  # such as `[a-z]`; `re` takes milliseconds to compile a wide one
PATTERN_SECONDS = 1.0  # for all of a pattern's searches, beyond a millisecond for each
PATTERN_REPEATS = 100_000  # the repetitions that its counts ask for, as in `(a{3}){2}`

_CONTAINERS = (dict, list, tuple, set, frozenset)
_CHARACTERS_PER_VALUE = 16  # this many characters of a string count as one value


def exceeded(limit: int, label: str, what: str) -> InputError:
    """Returns the error for an input, called `label`, that has more than `limit` of `what`."""
    return InputError(
        f"{label} has more than {limit:,} {what}, which is lorafold's limit; it may be damaged, so "
        "download or save it again"
    )


def require_within(limit: int, count: float, label: str, what: str) -> None:
    """Refuses an input, called `label`, whose `count` of `what` is above the limit."""
    if count > limit:
        raise exceeded(limit, label, what)


def require_tensor(name: str, shape: Sequence[int], stored_elements: int, label: str) -> None:
    """Refuses a tensor whose name or number of axes is beyond the limits.

    It also refuses a huge shape with few stored elements, as an empty or broadcast tensor can have.
    """
    require_within(NAME_CHARACTERS, len(name), label, "characters in a tensor's name")
    require_within(AXES, len(shape), label, f"axes in {name}")
    span = 1
    for length in shape:
        span *= length or 1
    if span > stored_elements:
        require_within(UNSTORED_ELEMENTS, span, label, f"elements that are not stored in {name}")


class Budget:
    """A count of the values that a file expands to, which refuses it above `REPEATED_VALUES`.

    In a pickle, YAML or a Python config, a few bytes can refer to a large value, and others to
    those again, so that a small file would fill the memory.
    """

    def __init__(self, label: str) -> None:
        self._label, self._spent = label, 0

    def earn(self, size_bytes: int) -> None:
        """Allows one more value for each byte that was read.

        A value that is written out takes a byte at least, so only repeated ones use up the budget.
        """
        self._spent -= size_bytes

    def spend(self, count: int) -> None:
        """Counts that many values, and refuses the file if they are too many."""
        self._spent += count
        require_within(REPEATED_VALUES, self._spent, self._label, "repeated values")

    def spend_on(self, value: Any, content: Callable[[Any], Any] | None = None) -> None:
        """Counts everything that a nested value holds, and refuses nesting that is too deep.

        Each level is counted before it is expanded. `content` takes each item out of its wrapper,
        such as a YAML node.
        """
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
