"""Writes counts, lists, shapes and sizes for messages, and parses the numbers that users give."""

import re
from collections.abc import Collection, Iterable
from itertools import islice
from numbers import Integral

from lorafold.errors import UsageError

_PREFIXES = "kMGT"


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, such as `1 tensor` or `1,200 tensors`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Collection[str], limit: int = 3) -> str:
    """Returns the first few names and how many more there are, such as `a, b, c and 4 more`."""
    shown = ", ".join(islice(names, limit))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def listed(names: Iterable[str]) -> str:
    """Returns all of some names in alphabetical order, as in "a, b and c"."""
    *others, last = sorted(names)
    return f"{', '.join(others)} and {last}" if others else last


def shape_text(shape: Iterable[int]) -> str:
    """Returns a shape as messages write it, such as `768x64` or `a scalar`."""
    return "x".join(map(str, shape)) or "a scalar"


def size_text(size_bytes: float) -> str:
    """Returns a size in decimal units, such as `512 B` or `1.5 GB`."""
    for power, prefix in reversed(list(enumerate(_PREFIXES, 1))):
        if size_bytes >= 1000**power:
            return f"{size_bytes / 1000**power:.1f} {prefix}B"
    return f"{size_bytes:.0f} B"


def parse_count(count: object, option: str, least: int = 1) -> int:
    """Returns an option's value as an `int`, and refuses all but whole numbers from `least` up.

    NumPy's integers are converted, since they would not reach JSON as numbers.
    """
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < least:
        raise UsageError(f"{option} is a whole number from {least} up, not {count!r}")
    return int(count)


def parse_size(size: int | str) -> int:
    """Returns the bytes in `20MB` (powers of 1000), `2GiB` (powers of 1024) or a plain number."""
    found = re.fullmatch(r"(\d{1,18}(?:\.\d*)?|\.\d+) *(?:([kmgt])(i?))?b?", str(size).lower())
    if found:
        power = _PREFIXES.lower().index(found[2]) + 1 if found[2] else 0
        if size_bytes := round(float(found[1]) * (1024 if found[3] else 1000) ** power):
            return int(size_bytes)
    raise UsageError(f"{size!r} is not a size; write it like 20MB, 5GB or 2GiB")
