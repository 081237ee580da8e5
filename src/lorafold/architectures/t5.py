"""T5 and its relatives, whose encoder and decoder share one token embedding."""

from dataclasses import replace

from lorafold.architectures.core.architecture import Architecture, LayerKind, ModelType, model_types

_T5 = ModelType(encoder_and_decoder_share_embedding=True, tie_flag_means_scaling=True)

ARCHITECTURE = Architecture(
    model_types=model_types("t5 mt5 umt5", replace(_T5, body_prefix=""))
    | model_types("longt5 switch_transformers pop2piano", _T5),
    layer_kinds={
        LayerKind.TOKEN_EMBEDDING: r"(^|\.)shared$",
        LayerKind.EMBEDDING: r"(^|[._])(shared|relative_attention_bias)$",
    },
)
