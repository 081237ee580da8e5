"""How llama.cpp names a language model's weights, and which of them it reorders.

Its converter changes more than names for many architectures, so only those listed are mapped.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lorafold.deferred import gguf
from lorafold.storage.checkpoints import Checkpoint

_TOP = {"token_embd": "model.embed_tokens", "output": "lm_head"}
_LAYERS = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_NORMS = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
}
_FUSED = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_ROTATED = re.compile(r"\.self_attn\.([qk])_proj\.(weight|bias)$")


@dataclass(frozen=True)
class GgufMapping:
    name: str
    model_types: tuple[str, ...]
    is_interleaved: bool = False  # RoPE's pairs are neighbours in the rows of Q and K
    block: Mapping[str, str] = field(default_factory=lambda: _LAYERS | _NORMS)

    @property
    def _top(self) -> dict[str, str]:
        return _TOP | ({"output_norm": "model.norm"} if "attn_norm" in self.block else {})

    def in_transformers(self, name: str) -> str | None:
        found = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)(\.weight|\.bias)", name)
        if not found or not (module := (self.block if found[1] else self._top).get(found[2])):
            return None
        return (f"model.layers.{found[1]}." if found[1] else "") + module + found[3]

    def in_gguf(self, name: str) -> str | None:
        found = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.+)(\.weight|\.bias)", name)
        table = self.block if found and found[1] else self._top
        if not found or not (own := [key for key, value in table.items() if value == found[2]]):
            return None
        return (f"blk.{found[1]}." if found[1] else "") + own[0] + found[3]

    def config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        heads = checkpoint.gguf_field(f"{self.name}.attention.head_count")
        return {
            "model_type": self.model_types[0],
            "num_attention_heads": heads,
            "num_key_value_heads": checkpoint.gguf_field(f"{self.name}.attention.head_count_kv")
            or heads,
            "tie_word_embeddings": "output.weight" not in checkpoint.tensors,
        }


_ARCHITECTURES = (
    GgufMapping("llama", ("llama", "mistral", "mixtral"), is_interleaved=True),
    GgufMapping("granite", ("granite",), is_interleaved=True),
    GgufMapping("smollm3", ("smollm3",), is_interleaved=True),
    GgufMapping("qwen2", ("qwen2",)),
    GgufMapping("qwen2moe", ("qwen2_moe",)),
    GgufMapping("qwen3", ("qwen3",)),
    GgufMapping("qwen3moe", ("qwen3_moe",)),
    GgufMapping("phi3", ("phi3",), block=_LAYERS | _NORMS | _FUSED),
    # Gemma's norms are stored plus one, and OLMo's lie elsewhere, so theirs are not mapped.
    GgufMapping("gemma", ("gemma",), block=_LAYERS),
    GgufMapping("gemma2", ("gemma2",), block=_LAYERS),
    GgufMapping("gemma3", ("gemma3_text", "gemma3"), block=_LAYERS),
    GgufMapping("olmo2", ("olmo2",), block=_LAYERS),
)


def gguf_mapping_named(architecture: object) -> GgufMapping | None:
    return next((a for a in _ARCHITECTURES if a.name == architecture), None)


def mapped_architectures() -> list[str]:
    return [mapping.name for mapping in _ARCHITECTURES]


def gguf_mapping_for(model_type: str) -> GgufMapping | None:
    return next((a for a in _ARCHITECTURES if model_type in a.model_types), None)


def can_load_a_head(architecture: object) -> bool:
    """Whether llama.cpp takes a head of its own, `output.weight`, for that architecture."""
    number = next((n for n, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture), None)
    return number is not None and gguf.MODEL_TENSOR.OUTPUT in gguf.MODEL_TENSORS[number]


def heads_key(name: str) -> str | None:
    """For a tensor whose rows RoPE pairs, the config's key that counts its heads."""
    found = _ROTATED.search(name)
    return {"q": "num_attention_heads", "k": "num_key_value_heads"}[found[1]] if found else None
