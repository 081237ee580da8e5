"""Looks up what llama.cpp does with a language model, and reads its config from a GGUF header.

Its converter changes more than names for many architectures, so only those for which a family
states a `GgufMapping` are mapped.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Container, Sequence
from typing import Any

from lorafold.architectures import registry
from lorafold.architectures.core.gguf_mappings import GgufMapping
from lorafold.architectures.core.gguf_orders import Settings
from lorafold.deferred import gguf
from lorafold.storage.checkpoints import Checkpoint

# The counts on which an order may depend: transformers' name, and the header's.
_COUNTS = {
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rotary_dim": "rope.dimension_count",
    "v_head_dim": "attention.value_length_mla",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}


def gguf_mapping_named(architecture: object, keys: Container[str] = ()) -> GgufMapping | None:
    """Returns the mapping for a GGUF file's `general.architecture` and keys, if there is one."""
    named = (mapping for mapping in _mappings() if mapping.name == architecture)
    return next((m for m in named if not m.shown_by or m.shown_by in keys), None)


def mapped_architectures() -> list[str]:
    """Lists llama.cpp's names for the architectures that have a mapping."""
    return sorted({mapping.name for mapping in _mappings()})


def gguf_mapping_for(configs: Sequence[dict[str, Any]]) -> GgufMapping | None:
    """Returns the mapping for a model's config and its sub-configs, if a family has one."""
    settings = settings_of(configs)
    found = (m for c in configs for m in _mappings() if c.get("model_type") in m.model_types)
    return next((mapping for mapping in found if mapping.is_for(settings)), None)


def settings_of(configs: Sequence[dict[str, Any]]) -> Settings:
    """Joins a config and its sub-configs, in which the language model's own settings come first."""
    return ChainMap(*reversed(configs))


def can_load_a_head(architecture: object) -> bool:
    """Says whether llama.cpp loads a separate head, `output.weight`, for an architecture."""
    number = next((n for n, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture), None)
    return number is not None and gguf.MODEL_TENSOR.OUTPUT in gguf.MODEL_TENSORS[number]


def is_rotated(checkpoint: Checkpoint) -> bool:
    """Says whether a GGUF file stores its weights in a rotated basis, where no update fits."""
    return checkpoint.gguf_field("prism.hadamard.version") is not None


def config_of(checkpoint: Checkpoint, mapping: GgufMapping) -> dict[str, Any]:
    """Returns those entries of a transformers config that merging needs, from a GGUF file."""

    def count(field: str) -> int:
        value = checkpoint.gguf_field(f"{mapping.name}.{field}")
        values = set(value) - {0} if isinstance(value, tuple) else {value}  # one for each layer
        return only if len(values) == 1 and type(only := values.pop()) is int else 0

    config: dict[str, Any] = {key: count(field) for key, field in _COUNTS.items()}
    if checkpoint.gguf_field(f"{mapping.name}.attention.head_count_kv") is None:
        config["num_key_value_heads"] = config["num_attention_heads"]
    config["qk_nope_head_dim"] = count("attention.key_length_mla") - config["rotary_dim"]
    config["linear_value_head_dim"] = count("ssm.inner_size") // (count("ssm.time_step_rank") or 1)
    if sections := checkpoint.gguf_field(f"{mapping.name}.rope.dimension_sections"):
        config["rope_parameters"] = {"mrope_section": sections}
    return config | {
        "model_type": mapping.model_types[0],
        "tie_word_embeddings": "output.weight" not in checkpoint.tensors,
    }


def _mappings() -> list[GgufMapping]:
    return [mapping for architecture in registry.ARCHITECTURES for mapping in architecture.gguf]
