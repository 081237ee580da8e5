"""Finds the width table of the family that a config describes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lorafold.architectures import registry
from lorafold.architectures.core.widths import WidthTable
from lorafold.errors import UnsupportedError


def width_table_of(config: Mapping[str, Any], label: str, purpose: str) -> WidthTable:
    """Returns the width table for a config, and refuses a family that has none.

    `label` names the config in messages, and `purpose` the command or option that needs the table.
    """
    stated = (architecture.widths for architecture in registry.ARCHITECTURES)
    tables = [t for own in stated for t in (own if isinstance(own, tuple) else (own,))]
    for table in tables:
        if table.recognises(config):
            return table(config, label)
    found = config.get("model_type") or config.get("_class_name")
    known = [name for t in tables for name in t.MODEL_TYPES or [t.__name__.removesuffix("Widths")]]
    cause = f"describes a {found}" if found else "has neither a model_type nor a _class_name"
    raise UnsupportedError(f"{label} {cause}; {purpose} knows {', '.join(known)}")
