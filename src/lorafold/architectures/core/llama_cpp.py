"""Looks up how llama.cpp names a language model's weights, and which of them it reorders.

Its converter changes more than names for many architectures, so only those for which a family
states a `GgufMapping` are mapped.
"""

from __future__ import annotations

import re

from lorafold.architectures import registry
from lorafold.architectures.core.gguf_mappings import GgufMapping
from lorafold.deferred import gguf

_ROTATED = re.compile(r"\.self_attn\.([qk])_proj\.(weight|bias)$")


def gguf_mapping_named(architecture: object) -> GgufMapping | None:
    """Returns the mapping for a GGUF file's `general.architecture`, if a family has one."""
    return next((m for m in _mappings() if m.name == architecture), None)


def mapped_architectures() -> list[str]:
    """Lists llama.cpp's names for the architectures that have a mapping."""
    return [mapping.name for mapping in _mappings()]


def gguf_mapping_for(model_type: str) -> GgufMapping | None:
    """Returns the mapping for a transformers config's `model_type`, if a family has one."""
    return next((m for m in _mappings() if model_type in m.model_types), None)


def can_load_a_head(architecture: object) -> bool:
    """Says whether llama.cpp loads a separate head, `output.weight`, for an architecture."""
    number = next((n for n, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture), None)
    return number is not None and gguf.MODEL_TENSOR.OUTPUT in gguf.MODEL_TENSORS[number]


def heads_key(name: str) -> str | None:
    """Returns the config's key that counts the heads of a Q or K tensor, and None for others."""
    found = _ROTATED.search(name)
    return {"q": "num_attention_heads", "k": "num_key_value_heads"}[found[1]] if found else None


def _mappings() -> list[GgufMapping]:
    return [mapping for architecture in registry.ARCHITECTURES for mapping in architecture.gguf]
