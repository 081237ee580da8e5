"""Qwen2 and Qwen3, which have Llama's layers, and their mixtures of experts."""

from typing import ClassVar

from lorafold.architectures.core.architecture import Architecture, ModelType, model_types
from lorafold.architectures.core.gguf_mappings import GgufMapping
from lorafold.architectures.llama import LlamaWidths


class QwenWidths(LlamaWidths):
    """The width table of Qwen2 and Qwen3, which is Llama's with other defaults."""

    MODEL_TYPES = ("qwen2", "qwen3")
    DEFAULT_KV_HEADS: ClassVar = {"qwen2": 32, "qwen3": 32}
    DEFAULT_HEAD_DIM: ClassVar = {"qwen3": 128}


ARCHITECTURE = Architecture(
    model_types=model_types("qwen2 qwen3", ModelType(body_prefix="model")),
    gguf=(
        GgufMapping("qwen2", ("qwen2",)),
        GgufMapping("qwen2moe", ("qwen2_moe",)),
        GgufMapping("qwen3", ("qwen3",)),
        GgufMapping("qwen3moe", ("qwen3_moe",)),
    ),
    widths=QwenWidths,
)
