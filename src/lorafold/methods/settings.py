"""Reads the values of a trainer's settings that an adapter method depends on."""

from __future__ import annotations

import re

from lorafold.errors import InputError
from lorafold.limits import LARGEST_NUMBER
from lorafold.methods.method import MethodSettings
from lorafold.storage.tensors import LazyTensor


def peft_version(settings: MethodSettings) -> tuple[int, ...]:
    """Returns the release of PEFT that saved a config, which is empty before 0.18.

    A pre-release counts as its release.
    """
    found = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", str(settings.get("peft_version")))
    return tuple(map(int, found.groups())) if found else ()


def number_in(settings: MethodSettings, key: str, default: float, owner: LazyTensor) -> float:
    """Returns a setting that is a number from 0 up. An error names the file of `owner`."""
    value = settings.get(key, default)
    if type(value) not in (int, float) or not 0 <= value < LARGEST_NUMBER:
        raise InputError(
            f"the config of {owner.origin}: {key} should be a number from 0 up, not {value!r}"
        )
    return float(value)


def is_on(settings: MethodSettings, key: str) -> bool:
    """Says whether a setting is true, be it a boolean or the text that kohya's scripts record."""
    return str(settings.get(key)).lower() in ("true", "1")
