"""Regular expressions from configs and users, matched under a time limit."""

from __future__ import annotations

import math
import re
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from lorafold import limits
from lorafold.deferred import regex
from lorafold.errors import InputError, LorafoldError

_Value = TypeVar("_Value")
_LITERAL = re.compile(r"\^?((?:\w|\\\.)+)\$?")
_COUNT = re.compile(r"(\)\s*)?\{\s*0*([1-9]\d{0,9})")
_SECONDS_PER_SEARCH = 0.001


@dataclass
class _Allowance:
    seconds: float = limits.PATTERN_SECONDS


def _repeats(text: str) -> float:
    """At most, since any group may hold the others. `regex` writes each repeat out."""
    counts = [(bool(group), float(count)) for group, count in _COUNT.findall(text)]
    single = sum(count for is_group, count in counts if not is_group)
    return max(single, 1) * math.prod(count for is_group, count in counts if is_group)


class Pattern:
    """In the language of `re`, as trainers read it, but run by `regex`, which can time out."""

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
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                re.compile(text)
            if _repeats(text) > limits.PATTERN_REPEATS:
                raise OverflowError("its counts of repeats are too high")
            self._compiled = regex.compile(text)
        except Exception as cause:  # the two compilers raise many types
            raise error(f"{origin} is not a usable regular expression: {cause}") from cause

    def found_in(self, name: str) -> bool:
        allowance, start = self._allowance, time.thread_time()
        try:
            found = self._compiled.search(name, timeout=max(allowance.seconds, 0.0))
        except TimeoutError:
            raise self._error(f"{self._origin} takes too long to match; simplify it") from None
        left = allowance.seconds + _SECONDS_PER_SEARCH - (time.thread_time() - start)
        allowance.seconds = min(left, limits.PATTERN_SECONDS)
        return found is not None


class Overrides(Generic[_Value]):
    """PEFT's maps from patterns to values: the first key that covers a dotted tail wins."""

    def __init__(self, entries: Mapping[str, _Value], origin: str) -> None:
        self._values = list(entries.values())
        # Literal keys are looked up, since there may be one for every module.
        self._literals: dict[str, int] = {}
        self._patterns: list[tuple[int, Pattern]] = []
        allowance = _Allowance()
        for index, key in enumerate(entries):
            if literal := _LITERAL.fullmatch(key):
                anchor = "^" if key.startswith("^") else ""
                self._literals.setdefault(anchor + literal[1].replace("\\", ""), index)
            else:
                pattern = Pattern(
                    rf"^(.*\.)?({key})$", f"{origin}: the key {key!r:.200}", InputError, allowance
                )
                self._patterns.append((index, pattern))

    def get(self, name: str, default: _Value) -> _Value:
        if not self._values:
            return default
        segments = name.split(".")
        tails = [f"^{name}", *(".".join(segments[start:]) for start in range(len(segments)))]
        first = min(self._literals.get(tail, len(self._values)) for tail in tails)
        first = next((i for i, p in self._patterns if i < first and p.found_in(name)), first)
        return self._values[first] if first < len(self._values) else default
