"""Maps the rows of Q and K between transformers' order and llama.cpp's.

RoPE rotates a head's channels in pairs. transformers pairs the head's two halves, and llama.cpp
often pairs neighbours.
"""

from __future__ import annotations

from lorafold.architectures.core.llama_cpp import heads_key
from lorafold.errors import MismatchError
from lorafold.models.model import Model
from lorafold.placement import IndexMap


def interleaving(name: str, height: int, model: Model) -> tuple[IndexMap, ...] | None:
    """Returns the maps from transformers' rows to llama.cpp's, or None unless it is Q or K."""
    if not height or not (key := heads_key(name)):
        return None
    heads = model.setting(key) or model.setting("num_attention_heads")
    if type(heads) is not int or heads < 1 or height % (2 * heads):
        raise MismatchError(
            f"the order of the rows of {name} depends on its heads, which {model.label} does not "
            "show; the base (--base) must be a GGUF file, or have its config.json"
        )
    size = height // heads
    return tuple(
        IndexMap(
            range(start + half * size // 2, start + (half + 1) * size // 2),
            range(start + half, start + size, 2),
        )
        for start in range(0, height, size)
        for half in (0, 1)
    )
