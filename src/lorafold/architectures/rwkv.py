"""RWKV, whose own checkpoints call the token embedding `emb`, and never tie the head to it."""

from lorafold.architectures.core.architecture import Architecture, LayerKind, ModelType

ARCHITECTURE = Architecture(
    model_types={"rwkv": ModelType(head="head")},
    layer_kinds={LayerKind.EMBEDDING: r"(^|[._])emb$", LayerKind.ROW_PER_TOKEN: r"\bemb\b"},
)
