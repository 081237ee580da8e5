"""Tells which modules have the same name in mlx-lm as in transformers."""

import re

from lorafold.architectures import registry


def has_name_in_mlx(module: str) -> bool:
    """Says whether mlx-lm's model surely has this name. It silently ignores names that it lacks."""
    patterns = (architecture.mlx_modules for architecture in registry.ARCHITECTURES)
    return any(re.fullmatch(pattern, module) for pattern in patterns if pattern)
