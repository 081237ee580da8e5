"""The notes in an adapter's header that tell what a prompt must say for it to take effect."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

_TRIGGER = re.compile(
    r"trigger|trained_?words|activation[ _]?text|instance_prompt|^ss_tag_frequency$", re.IGNORECASE
)
_FREE_TEXT = ("ss_training_comment", "modelspec.usage_hint")  # where people also write them
_OF_THE_BASE = ("ss_base_model_version", "ss_v2", "ss_clip_skip", "modelspec.architecture")


def trigger_keys(metadata: Mapping[str, str]) -> list[str]:
    """Returns the keys of the entries that hold trigger words or the tags of the training set."""
    return [key for key, value in metadata.items() if _TRIGGER.search(key) and value]


def combined_notes(headers: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Returns the header of a combination: everyone's trigger words, and the base they agree on."""
    keys = [key for header in headers for key in trigger_keys(header)]
    notes = {}
    for key in dict.fromkeys([*keys, *_FREE_TEXT, *_OF_THE_BASE]):
        stated = (header.get(key, "") for header in headers)
        values = list(dict.fromkeys(value for value in stated if value not in ("", "None")))
        if len(values) == 1 or (values and key not in _OF_THE_BASE):
            notes[key] = _joined(values)
    return notes


def _joined(values: Sequence[str]) -> str:
    """Joins JSON lists and objects into one of their kind, and any other texts with commas."""
    with suppress(ValueError, RecursionError):
        first, *others = map(json.loads, values)
        if isinstance(first, dict | list) and all(type(other) is type(first) for other in others):
            for other in others:
                first = _added(first, other)
            return json.dumps(first)
    return ", ".join(values)


def _added(first: Any, second: Any) -> Any:
    match first, second:
        case dict(), dict():
            return first | {k: _added(first[k], v) if k in first else v for k, v in second.items()}
        case list(), list():
            return first + [item for item in second if item not in first]
        case int(), int():  # how often a tag occurs
            return first + second
    return first
