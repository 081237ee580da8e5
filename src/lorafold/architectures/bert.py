"""BERT, RoBERTa and their relatives, most of which have their own name for the word head."""

from __future__ import annotations

from typing import ClassVar

from lorafold.architectures.core.architecture import Architecture, LayerKind, ModelType, model_types
from lorafold.architectures.core.widths import CalibrationModules, WidthTable

HEAD = "cls.predictions.decoder"
_ROBERTA_HEAD = "lm_head.decoder"
_NORMS = (
    "{embeddings,encoder.layer.#.attention.output,encoder.layer.#.output,cls.predictions.transform}"
)


class BertWidths(WidthTable):
    """BERT's width table.

    The pooler and the word head keep the stream's channels, so that any classifier fits them.
    """

    MODEL_TYPES = ("bert",)
    PREFIX = r"bert\."
    TENSORS: ClassVar = {
        "embeddings.{word,position,token_type}_embeddings": "- R",
        f"{_NORMS}.LayerNorm.weight": "R*c",
        f"{_NORMS}.LayerNorm.bias": "R",
        "encoder.layer.#.attention.self.query": "Q*q R",
        "encoder.layer.#.attention.self.key": "Q R",
        "encoder.layer.#.attention.self.value": "H R",
        "encoder.layer.#.attention.output.dense": "R H",
        "encoder.layer.#.intermediate.dense": "M R",
        "encoder.layer.#.output.dense": "R M",
        "{pooler,cls.predictions.transform}.dense": "R R",
        "{cls.predictions.decoder,cls.seq_relationship,classifier,qa_outputs}": "- R",
        "cls.predictions.bias": "-",
    }
    REQUIRED = ("embeddings.position_embeddings.weight", "embeddings.LayerNorm.weight")
    OBSOLETE = ("embeddings.position_ids",)
    CALIBRATION = CalibrationModules("embeddings.word_embeddings", "encoder.layer")


ARCHITECTURE = Architecture(
    model_types={
        "bert": ModelType(body_prefix="bert", head=HEAD),
        **model_types(
            "big_bird ernie megatron-bert deberta deberta-v2 fnet roformer layoutlm",
            ModelType(head=HEAD),
        ),
        **model_types(
            "roberta xlm-roberta camembert", ModelType(body_prefix="roberta", head=_ROBERTA_HEAD)
        ),
        **model_types("xlm-roberta-xl longformer esm", ModelType(head=_ROBERTA_HEAD)),
        "mpnet": ModelType(body_prefix="mpnet", head=_ROBERTA_HEAD),
        "albert": ModelType(head="predictions.decoder"),
        "distilbert": ModelType(body_prefix="distilbert", head="vocab_projector"),
        "electra": ModelType(body_prefix="electra", head="generator_lm_head"),
        "convbert": ModelType(head="generator_lm_head"),
        "modernbert": ModelType(body_prefix="model", head="decoder"),
        "modernbert-decoder": ModelType(head="decoder"),
    },
    layer_kinds={LayerKind.ROW_PER_TOKEN: r"predictions|vocab_proj|^decoder(\.|$)"},
    widths=BertWidths,
)
