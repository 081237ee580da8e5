"""How llama.cpp names a language model's weights, and which of them it reorders.

Its converter changes more than names for many architectures, so only those listed are mapped.
"""

from __future__ import annotations

import re

from lorafold.architectures import registry
from lorafold.architectures.core.gguf_mappings import GgufMapping
from lorafold.deferred import gguf

_ROTATED = re.compile(r"\.self_attn\.([qk])_proj\.(weight|bias)$")


def gguf_mapping_named(architecture: object) -> GgufMapping | None:
    return next((m for m in _mappings() if m.name == architecture), None)


def mapped_architectures() -> list[str]:
    return [mapping.name for mapping in _mappings()]


def gguf_mapping_for(model_type: str) -> GgufMapping | None:
    return next((m for m in _mappings() if model_type in m.model_types), None)


def can_load_a_head(architecture: object) -> bool:
    """Whether llama.cpp takes a head of its own, `output.weight`, for that architecture."""
    number = next((n for n, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture), None)
    return number is not None and gguf.MODEL_TENSOR.OUTPUT in gguf.MODEL_TENSORS[number]


def heads_key(name: str) -> str | None:
    """For a tensor whose rows RoPE pairs, the config's key that counts its heads."""
    found = _ROTATED.search(name)
    return {"q": "num_attention_heads", "k": "num_key_value_heads"}[found[1]] if found else None


def _mappings() -> list[GgufMapping]:
    return [mapping for architecture in registry.ARCHITECTURES for mapping in architecture.gguf]
