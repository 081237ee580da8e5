"""OLMo 1 to 3. Their norms lie elsewhere than Llama's, so the norms are not mapped to GGUF."""

from lorafold.architectures.core.architecture import Architecture, ModelType, model_types
from lorafold.architectures.core.gguf_mappings import LINEAR_LAYERS, GgufMapping

ARCHITECTURE = Architecture(
    model_types=model_types("olmo olmo2 olmo3", ModelType(body_prefix="model")),
    gguf=(GgufMapping("olmo2", ("olmo2",), block=LINEAR_LAYERS),),
)
