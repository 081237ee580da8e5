"""Phi, Phi-3 and Phi-MoE. Phi-3 fuses Q, K and V, and also its MLP's inputs."""

from __future__ import annotations

from lorafold.architectures.core.architecture import Architecture, ModelType, model_types
from lorafold.architectures.core.gguf_mappings import GgufMapping
from lorafold.architectures.core.gguf_sources import (
    DENSE,
    TOP,
    renamed,
)
from lorafold.architectures.llama import MIXTRAL_EXPERTS

_PHI2 = DENSE | renamed(
    {"attn_output": "self_attn.dense", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
)
_PHI3 = DENSE | renamed({"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"})

ARCHITECTURE = Architecture(
    model_types=model_types("phi phi3", ModelType(body_prefix="model")),
    gguf=(
        GgufMapping(
            "phi2", ("phi",), _PHI2, top=TOP | renamed({"output_norm": "model.final_layernorm"})
        ),
        GgufMapping("phi3", ("phi3",), _PHI3),
        GgufMapping("phimoe", ("phimoe",), DENSE | MIXTRAL_EXPERTS),
    ),
)
