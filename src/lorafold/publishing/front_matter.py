"""Reads and edits the YAML at the top of a model card, which people write by hand."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lorafold import limits
from lorafold.deferred import yaml
from lorafold.errors import InputError
from lorafold.storage.files import File, LocalFile, MemoryFile

FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(?P<yaml>(?:.*\n)*?)---[ \t]*(?:\r?\n|$)")
# One top-level field, with the indented lines and list items that belong to it.
_FIELD = re.compile(r"^(?P<key>[\w-]+)[ \t]*:.*\n(?:[ \t-].*\n)*", re.MULTILINE)


def card_text(card: File | None) -> str:
    """Returns the start of a card in any encoding, with what cannot be decoded replaced.

    A local card that cannot be read counts as empty, since no loader needs it.
    """
    if card is None:
        return ""
    try:
        with card.open() as stream:
            data = stream.read(limits.CONFIG_BYTES)
    except InputError:
        if not isinstance(card, LocalFile):
            raise  # a fault of the network must not change the result
        return ""
    return data.decode(json.detect_encoding(data), errors="replace")


def fields_of(text: str) -> dict[str, Any]:
    """Returns a card's front matter. Where its YAML is broken, the sound fields are still read."""
    found = FRONT_MATTER.match(text)
    if not found:
        return {}
    if whole := _parsed(found["yaml"]):
        return whole
    each = (_parsed(field[0]) for field in _FIELD.finditer(found["yaml"]))
    return {key: value for fields in each for key, value in fields.items()}


def _parsed(text: str) -> dict[str, Any]:
    with suppress(InputError):
        return MemoryFile("a model card", text.encode()).read_yaml()
    return {}


def as_yaml(fields: Mapping[str, object]) -> str:
    """Returns fields as lines of YAML, in their order and without those that are empty."""
    filled = {key: value for key, value in fields.items() if value}
    return str(yaml.safe_dump(filled, sort_keys=False, width=1000)) if filled else ""


def with_fields(text: str, changes: Mapping[str, object]) -> str:
    """Returns a card in which some fields have new values, or are gone if those are empty.

    All other lines keep their spelling, order and comments.
    """
    found = FRONT_MATTER.match(text)
    if not found:
        return text

    def edited(field: re.Match[str]) -> str:
        key = field["key"]
        if key not in changes:
            return field[0]
        return as_yaml({key: changes[key]}).replace("\n", "\r\n" if "\r" in field[0] else "\n")

    start, end = found.span("yaml")
    return text[:start] + _FIELD.sub(edited, found["yaml"]) + text[end:]
