"""Tells, without importing transformers, whether it loads a checkpoint just as that is stored."""

from __future__ import annotations

import re

from lorafold.architectures.registry import model_type_named
from lorafold.models.model import Model

_HEADLESS = re.compile(r"(?<!Head)(?<!Heads)(?<!MT)Model$")


def loads_as_stored(model: Model) -> bool:
    """Tells whether a checkpoint is known to have exactly the names of the model in memory."""
    prefix = model_type_named(model.model_type).body_prefix
    if prefix is None or any(name.endswith("LayerNorm.gamma") for name in model.weights):
        return False
    has_prefix = any(name.startswith(f"{prefix}.") for name in model.weights)
    is_headless = bool(_HEADLESS.search(model.architecture))
    return not prefix or not model.architecture or has_prefix != is_headless
