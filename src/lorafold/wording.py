"""Counts, lists, shapes and sizes as messages write them, and numbers as users give them."""

import re
from collections.abc import Collection, Iterable
from itertools import islice
from numbers import Integral

from lorafold.errors import UsageError

_PREFIXES = "kMGT"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Collection[str], limit: int = 3) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(islice(names, limit))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def shape_text(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape)) or "a scalar"


def size_text(size_bytes: float) -> str:
    for power, prefix in reversed(list(enumerate(_PREFIXES, 1))):
        if size_bytes >= 1000**power:
            return f"{size_bytes / 1000**power:.1f} {prefix}B"
    return f"{size_bytes:.0f} B"


def parse_count(count: object, option: str, least: int = 1) -> int:
    """As Python's own integer, since NumPy's would not reach JSON as a number."""
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < least:
        raise UsageError(f"{option} is a whole number from {least} up, not {count!r}")
    return int(count)


def parse_size(size: int | str) -> int:
    """Bytes from `20MB` (powers of 1000), `2GiB` (powers of 1024) or a plain number."""
    found = re.fullmatch(r"(\d{1,18}(?:\.\d*)?|\.\d+) *(?:([kmgt])(i?))?b?", str(size).lower())
    if found:
        power = _PREFIXES.lower().index(found[2]) + 1 if found[2] else 0
        if size_bytes := round(float(found[1]) * (1024 if found[3] else 1000) ** power):
            return int(size_bytes)
    raise UsageError(f"{size!r} is not a size; write it like 20MB, 5GB or 2GiB")
