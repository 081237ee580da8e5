"""Gemma 1 to 3. llama.cpp stores their norms plus one, so the norms are not mapped to GGUF."""

from lorafold.architectures.core.architecture import Architecture, ModelType, model_types
from lorafold.architectures.core.gguf_mappings import LINEAR_LAYERS, GgufMapping

ARCHITECTURE = Architecture(
    model_types=model_types("gemma gemma2 gemma3_text", ModelType(body_prefix="model")),
    gguf=(
        GgufMapping("gemma", ("gemma",), block=LINEAR_LAYERS),
        GgufMapping("gemma2", ("gemma2",), block=LINEAR_LAYERS),
        GgufMapping("gemma3", ("gemma3_text", "gemma3"), block=LINEAR_LAYERS),
    ),
)
