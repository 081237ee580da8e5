"""Nomic BERT, whose layers transformers renames on loading, and whose fused attention it splits."""

from lorafold.architectures import bert
from lorafold.architectures.core.architecture import Architecture, ModelType
from lorafold.architectures.core.name_tables import mappings
from lorafold.architectures.core.rules import renames

_BLOCK = {
    "self_attn.o_proj": "attn.out_proj",
    "mlp.up_proj": "mlp.fc11",
    "mlp.gate_proj": "mlp.fc12",
    "mlp.down_proj": "mlp.fc2",
    "post_attention_layernorm": "norm1",
    "post_mlp_layernorm": "norm2",
}

ARCHITECTURE = Architecture(
    model_types={"nomic_bert": ModelType(head=bert.HEAD)},
    renames=renames("layers.{}.", "encoder.layers.{}.", _BLOCK),
    fusions=mappings(
        "encoder.layers.{}.attn.", "layers.{}.self_attn.", {"Wqkv": "q_proj k_proj v_proj"}
    ),
)
