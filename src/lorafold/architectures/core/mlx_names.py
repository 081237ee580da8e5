"""Tells which modules have the same name in mlx-lm as in transformers."""

import re

_SAME_IN_MLX = re.compile(r"lm_head|model\.layers\.\d+\.(self_attn|mlp)\.\w+_proj")


def has_name_in_mlx(module: str) -> bool:
    """Says whether mlx-lm's model surely has that name. It ignores any others without a word."""
    return bool(_SAME_IN_MLX.fullmatch(module))
