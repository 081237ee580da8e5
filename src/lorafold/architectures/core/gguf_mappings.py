"""The record that pairs llama.cpp's names for a language model's weights with transformers'."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lorafold.storage.checkpoints import Checkpoint

_TOP = {"token_embd": "model.embed_tokens", "output": "lm_head"}
# The modules of a block, by llama.cpp's name for each.
LINEAR_LAYERS = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
NORMS = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
}


@dataclass(frozen=True)
class GgufMapping:
    """The names and the row order of one of llama.cpp's architectures. The defaults are Llama's."""

    name: str  # as in the field `general.architecture`
    model_types: tuple[str, ...]  # transformers' names for it, the usual one first
    is_interleaved: bool = False  # RoPE's pairs are neighbours in the rows of Q and K
    block: Mapping[str, str] = field(default_factory=lambda: LINEAR_LAYERS | NORMS)

    @property
    def _top(self) -> dict[str, str]:
        return _TOP | ({"output_norm": "model.norm"} if "attn_norm" in self.block else {})

    def in_transformers(self, name: str) -> str | None:
        """Returns transformers' name for a tensor of a GGUF file, or None if it is not mapped."""
        found = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)(\.weight|\.bias)", name)
        if not found or not (module := (self.block if found[1] else self._top).get(found[2])):
            return None
        return (f"model.layers.{found[1]}." if found[1] else "") + module + found[3]

    def in_gguf(self, name: str) -> str | None:
        """Returns llama.cpp's name for a parameter of transformers, or None if it is not mapped."""
        found = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.+)(\.weight|\.bias)", name)
        table = self.block if found and found[1] else self._top
        if not found or not (own := [key for key, value in table.items() if value == found[2]]):
            return None
        return (f"blk.{found[1]}." if found[1] else "") + own[0] + found[3]

    def config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Returns those entries of a transformers config that merging needs, from a GGUF file."""
        heads = checkpoint.gguf_field(f"{self.name}.attention.head_count")
        return {
            "model_type": self.model_types[0],
            "num_attention_heads": heads,
            "num_key_value_heads": checkpoint.gguf_field(f"{self.name}.attention.head_count_kv")
            or heads,
            "tie_word_embeddings": "output.weight" not in checkpoint.tensors,
        }
