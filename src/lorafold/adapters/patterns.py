"""Regular expressions from configs and users, matched under a time limit."""

from __future__ import annotations

import math
import re
import threading
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from lorafold import limits
from lorafold.deferred import regex
from lorafold.errors import InputError, LorafoldError

_Value = TypeVar("_Value")
# A module's name, in which a dot may be escaped or not, and a part may be optional or any parent.
_PLAIN_NAME = re.compile(r"\^?(?:\.\*|\([\w\\.]+\)\?)?((?:[\w.-]|\\[.-])+)\$?")
_COUNT = re.compile(r"(\)\s*)?\{\s*0*([1-9]\d{0,9})")
_SECONDS_PER_SEARCH = 0.001
_WARNINGS_LOCK = threading.Lock()  # overlapping calls would leave the caller's warnings ignored


@dataclass
class _Allowance:
    """The time that is left for matching, which the patterns of one config share."""

    seconds: float = limits.PATTERN_SECONDS


def _repeats(text: str) -> float:
    """Returns an upper bound on the repeats in a pattern, each of which `regex` writes out."""
    counts = [(bool(group), float(count)) for group, count in _COUNT.findall(text)]
    single = sum(count for is_group, count in counts if not is_group)
    return max(single, 1) * math.prod(count for is_group, count in counts if is_group)


class Pattern:
    """A regular expression from a config or a user, which cannot take unbounded time.

    It is in the language of `re`, as trainers read it, but is run by `regex`, which can time out.
    """

    def __init__(
        self,
        text: str,
        origin: str,
        error: type[LorafoldError] = InputError,
        allowance: _Allowance | None = None,
    ) -> None:
        self._origin, self._error, self._allowance = origin, error, allowance or _Allowance()
        if len(text) > limits.PATTERN_CHARACTERS or text.count("[") > limits.PATTERN_SETS:
            raise error(f"{origin} is too long for a regular expression; simplify it")
        try:
            with _WARNINGS_LOCK, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                re.compile(text)
            if _repeats(text) > limits.PATTERN_REPEATS:
                raise OverflowError("its counts of repeats are too high")
            self._compiled = regex.compile(text)
        except Exception as cause:  # the two compilers raise many types
            raise error(f"{origin} is not a usable regular expression: {cause}") from cause

    def found_in(self, name: str) -> bool:
        """Says whether the pattern matches anywhere in a name."""
        allowance, start = self._allowance, time.thread_time()
        try:
            found = self._compiled.search(name, timeout=max(allowance.seconds, 0.0))
        except TimeoutError:
            raise self._error(f"{self._origin} takes too long to match; simplify it") from None
        left = allowance.seconds + _SECONDS_PER_SEARCH - (time.thread_time() - start)
        allowance.seconds = min(left, limits.PATTERN_SECONDS)
        return found is not None


class PatternOverrides(Generic[_Value]):
    """PEFT's `rank_pattern` or `alpha_pattern`, which gives some modules a value of their own.

    The first key that matches a dotted tail of a module's name wins. There may be a key for every
    module, so keys that spell a name out are looked up by it. Only the keys that are found there,
    or that are true patterns, are tried on a module.
    """

    def __init__(self, entries: Mapping[str, _Value], origin: str) -> None:
        self._keys, self._values, self._origin = list(entries), list(entries.values()), origin
        self._allowance, self._compiled = _Allowance(), dict[int, Pattern]()
        # By the length of a name and the places of its bare dots, which match any character.
        self._spelled: dict[tuple[int, tuple[int, ...]], dict[str, list[int]]] = {}
        self._others: list[int] = []
        for index, key in enumerate(self._keys):
            if found := _PLAIN_NAME.fullmatch(key):
                characters = re.findall(r"\\?.", found[1])
                dots = tuple(place for place, text in enumerate(characters) if text == ".")
                name = "".join(text[-1] for text in characters)
                self._spelled.setdefault((len(name), dots), {}).setdefault(name, []).append(index)
            else:
                self._pattern(index)  # refuses a malformed one at once
                self._others.append(index)

    def get(self, name: str, default: _Value) -> _Value:
        """Returns the value for a module, or the default if no key matches its name."""
        candidates = list(self._others)
        for (length, dots), keys in self._spelled.items():
            if len(ending := list(name[-length:])) == length:
                for place in dots:
                    ending[place] = "."
                candidates += keys.get("".join(ending), ())
        first = next((index for index in sorted(candidates) if self._covers(index, name)), None)
        return default if first is None else self._values[first]

    def _covers(self, index: int, name: str) -> bool:
        key = self._keys[index]
        if (found := _PLAIN_NAME.fullmatch(key)) and not key[: found.start(1)].strip("^"):
            before = name[: -len(found[1].replace("\\", ""))]  # `get` has compared the rest
            return not before or (before.endswith(".") and not key.startswith("^"))
        return self._pattern(index).found_in(name)

    def _pattern(self, index: int) -> Pattern:
        if index not in self._compiled:
            key = self._keys[index]
            origin = f"{self._origin}: the key {key!r:.200}"
            text = rf"^(.*\.)?({key})$"
            self._compiled[index] = Pattern(text, origin, InputError, self._allowance)
        return self._compiled[index]
