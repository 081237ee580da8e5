"""Regular expressions from configs and users, matched under a time limit."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Generic, TypeVar

from lorafold.deferred import regex
from lorafold.errors import InputError, LorafoldError

MATCH_SECONDS = 1.0

_Value = TypeVar("_Value")
_LITERAL = re.compile(r"\^?((?:\w|\\\.)+)\$?")


class Pattern:
    def __init__(self, text: str, origin: str, error: type[LorafoldError] = InputError) -> None:
        self._text, self._origin, self._error = text, origin, error
        try:
            self._compiled = regex.compile(text)
        except (regex.error, RecursionError, OverflowError) as cause:
            raise error(f"{origin} is not a regular expression: {cause}") from cause

    def found_in(self, name: str) -> bool:
        try:
            return self._compiled.search(name, timeout=MATCH_SECONDS) is not None
        except TimeoutError:
            raise self._error(f"{self._origin} takes too long to match; simplify it") from None


class Overrides(Generic[_Value]):
    """PEFT's maps from patterns to values: the first key that covers a dotted tail wins."""

    def __init__(self, entries: Mapping[str, _Value], origin: str) -> None:
        self._values = list(entries.values())
        # Literal keys are looked up, since there may be one for every module.
        self._literals: dict[str, int] = {}
        self._patterns: list[tuple[int, Pattern]] = []
        for index, key in enumerate(entries):
            if literal := _LITERAL.fullmatch(key):
                anchor = "^" if key.startswith("^") else ""
                self._literals.setdefault(anchor + literal[1].replace("\\", ""), index)
            else:
                pattern = Pattern(rf"^(.*\.)?({key})$", f"{origin}: the key {key!r}")
                self._patterns.append((index, pattern))

    def get(self, name: str, default: _Value) -> _Value:
        if not self._values:
            return default
        segments = name.split(".")
        tails = [f"^{name}", *(".".join(segments[start:]) for start in range(len(segments)))]
        first = min(self._literals.get(tail, len(self._values)) for tail in tails)
        first = next((i for i, p in self._patterns if i < first and p.found_in(name)), first)
        return self._values[first] if first < len(self._values) else default
