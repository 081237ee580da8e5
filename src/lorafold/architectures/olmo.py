"""OLMo 1 to 3, and OLMoE. From OLMo 2 on, each norm follows its sublayer."""

from __future__ import annotations

from lorafold.architectures.core.architecture import Architecture, ModelType, model_types
from lorafold.architectures.core.gguf_mappings import GgufMapping
from lorafold.architectures.core.gguf_sources import (
    DENSE,
    PAIRED_ATTENTION,
    SPARSE,
    renamed,
)

_NORM_AFTER = DENSE | renamed({"post_ffw_norm": "post_feedforward_layernorm"})

ARCHITECTURE = Architecture(
    model_types=model_types("olmo olmo2 olmo3", ModelType(body_prefix="model")),
    gguf=(
        GgufMapping("olmo", ("olmo",), DENSE | PAIRED_ATTENTION),
        GgufMapping("olmo2", ("olmo2", "olmo3"), _NORM_AFTER),
        GgufMapping("olmoe", ("olmoe",), SPARSE),
    ),
)
