"""One table of axis roles for each architecture."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lorafold.architectures.bert import Bert
from lorafold.architectures.core.widths import WidthTable
from lorafold.architectures.gpt2 import Gpt2
from lorafold.architectures.llama import Llama
from lorafold.architectures.pixart import PixArt
from lorafold.architectures.vit import Vit
from lorafold.errors import UnsupportedError

WIDTH_TABLES = (Llama, Gpt2, Bert, Vit, PixArt)


def width_table_of(config: Mapping[str, Any], label: str, purpose: str) -> WidthTable:
    for architecture in WIDTH_TABLES:
        if architecture.recognises(config):
            return architecture(config, label)
    found = config.get("model_type") or config.get("_class_name")
    known = [name for a in WIDTH_TABLES for name in a.MODEL_TYPES or [a.__name__]]
    cause = f"describes a {found}" if found else "has neither a model_type nor a _class_name"
    raise UnsupportedError(f"{label} {cause}; {purpose} knows {', '.join(known)}")
