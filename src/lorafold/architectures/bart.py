"""BART and its relatives, whose encoder and decoder share one token embedding."""

from lorafold.architectures.core.architecture import Architecture, ModelType, model_types

_PLAIN = "bart mbart marian m2m_100"
_OTHERS = "pegasus pegasus_x bigbird_pegasus nllb-moe blenderbot blenderbot-small led mvp plbart"

ARCHITECTURE = Architecture(
    model_types=model_types(
        _PLAIN, ModelType(body_prefix="model", encoder_and_decoder_share_embedding=True)
    )
    | model_types(_OTHERS, ModelType(encoder_and_decoder_share_embedding=True)),
)
