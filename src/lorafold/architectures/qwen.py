"""Qwen2 and Qwen3, which have Llama's layers, and their mixtures of experts."""

from typing import ClassVar

from lorafold.architectures.core.architecture import Architecture, ModelType, model_types
from lorafold.architectures.core.gguf_mappings import GgufMapping
from lorafold.architectures.core.gguf_sources import (
    SPARSE,
    GgufSource,
    flattened,
    mlp,
)
from lorafold.architectures.llama import LlamaWidths


class QwenWidths(LlamaWidths):
    """The width table of Qwen2 and Qwen3, which is Llama's with other defaults."""

    MODEL_TYPES = ("qwen2", "qwen3")
    DEFAULT_KV_HEADS: ClassVar = {"qwen2": 32, "qwen3": 32}
    DEFAULT_HEAD_DIM: ClassVar = {"qwen3": 128}


QWEN_EXPERTS = (
    SPARSE
    | mlp("mlp.shared_expert", "_shexp")
    | {
        # llama-quantize drops this weight's axis of length 1.
        "ffn_gate_inp_shexp": GgufSource(
            "mlp.shared_expert_gate", reshape=lambda s: (1, *flattened(s))
        )
    }
)

ARCHITECTURE = Architecture(
    model_types=model_types("qwen2 qwen3", ModelType(body_prefix="model")),
    gguf=(
        GgufMapping("qwen2", ("qwen2",)),
        GgufMapping("qwen2vl", ("qwen2_vl", "qwen2_5_vl")),
        GgufMapping("qwen2moe", ("qwen2_moe",), QWEN_EXPERTS),
        GgufMapping("qwen3", ("qwen3",)),
        GgufMapping("qwen3vl", ("qwen3_vl",)),
        GgufMapping("qwen3moe", ("qwen3_moe",), SPARSE),
        GgufMapping("qwen3vlmoe", ("qwen3_vl_moe",), SPARSE),
    ),
    widths=QwenWidths,
)
