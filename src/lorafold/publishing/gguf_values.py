"""Turns the typed entries of a GGUF header into plain values, and a user's text into entries."""

from __future__ import annotations

import json
import struct
from typing import Any

from lorafold.deferred import gguf
from lorafold.errors import UsageError
from lorafold.storage.gguf import strings
from lorafold.storage.shards import GgufEntry

_LISTED_ITEMS = 64  # a longer array, such as a vocabulary, is only counted
_LETTERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_UINT32, _FLOAT32, _BOOL, _STRING, _ARRAY = 4, 6, 7, 8, 9
_Kind = tuple[int, ...]  # a value's type, and for an array also that of its items


def value_of(entry: GgufEntry) -> object:
    """Returns a text, a number or a tuple. A long array gives a text that counts its items."""
    kind, count = _kind_and_count(entry)
    if count > _LISTED_ITEMS:
        return f"<{count:,} items>"
    if kind == (_ARRAY, _STRING):
        return tuple(strings(entry))
    if kind == (_FLOAT32,):  # in the fewest digits that give the same float32
        spellings = (float(f"{entry.value:.{digits}g}") for digits in range(1, 10))
        stored = entry.data[-4:]
        return next((x for x in spellings if _as_float32(x) == stored), entry.value)
    return entry.value


def entry_from(key: str, text: str, old: GgufEntry | None, is_setting: bool) -> GgufEntry:
    """Returns an entry with the type of the `old` one, and refuses a text that does not fit it.

    A new entry is a text, or a list of texts if it is spelled as one in JSON. Only a setting of the
    model (`is_setting`) becomes a number or a switch, since `general.version=2` is a text.
    """
    try:
        value = json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except (ValueError, RecursionError):
        value = text
    kind = _kind_and_count(old)[0] if old else _new_kind(key, value, is_setting)
    try:
        data = _packed(text if kind == (_STRING,) else value, kind)
    except (struct.error, TypeError, OverflowError):
        name = gguf.GGUFValueType(kind[-1]).name.lower()
        wanted = f"a JSON list of {name}" if kind[1:] else name
        raise UsageError(f"{key} has the type {wanted}, which {text[:80]!r} does not fit") from None
    head = _packed(key, (_STRING,)) + struct.pack("<I", kind[0])
    if kind[1:]:
        return GgufEntry(tuple(value), head + data)
    plain = text if kind == (_STRING,) else struct.unpack(f"<{_LETTERS[kind[0]]}", data)[0]
    return GgufEntry(plain, head + data)


def _kind_and_count(entry: GgufEntry) -> tuple[_Kind, int]:
    start = 8 + int.from_bytes(entry.data[:8], "little")
    (kind,) = struct.unpack_from("<I", entry.data, start)
    if kind != _ARRAY:
        return (kind,), 1
    inner, count = struct.unpack_from("<IQ", entry.data, start + 4)
    return (kind, inner), count


def _new_kind(key: str, value: object, is_setting: bool) -> _Kind:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return _ARRAY, _STRING
    if not is_setting or not isinstance(value, int | float):
        return (_STRING,)
    if isinstance(value, bool):
        return (_BOOL,)
    is_real = key.endswith(("alpha", "factor", "scale", "freq_base", "softcapping"))
    return (_FLOAT32 if is_real or isinstance(value, float) else _UINT32,)


def _packed(value: Any, kind: _Kind) -> bytes:
    """Returns a value's bytes, and raises `TypeError` or `struct.error` for one of another type."""
    if kind[1:] and isinstance(value, list):
        items = (_packed(item, kind[1:]) for item in value)
        return struct.pack("<IQ", kind[1], len(value)) + b"".join(items)
    if kind == (_STRING,) and isinstance(value, str):
        data = value.encode(errors="surrogateescape")
        return struct.pack("<Q", len(data)) + data
    if kind[0] not in _LETTERS or isinstance(value, bool) != (kind == (_BOOL,)):
        raise TypeError
    return struct.pack(f"<{_LETTERS[kind[0]]}", value)


def _as_float32(value: float) -> bytes | None:
    try:
        return struct.pack("<f", value)
    except OverflowError:  # the largest float32, rounded up
        return None
