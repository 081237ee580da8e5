"""Phi and Phi-3. The second stores Q, K and V as one weight, and its MLP's inputs as another."""

from lorafold.architectures.core.architecture import Architecture, ModelType, model_types
from lorafold.architectures.core.gguf_mappings import LINEAR_LAYERS, NORMS, GgufMapping

_FUSED = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}

ARCHITECTURE = Architecture(
    model_types=model_types("phi phi3", ModelType(body_prefix="model")),
    gguf=(GgufMapping("phi3", ("phi3",), block=LINEAR_LAYERS | NORMS | _FUSED),),
)
