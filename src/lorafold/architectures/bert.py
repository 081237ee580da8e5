"""BERT. The pooler and the word head keep the stream's channels, so any classifier fits them."""

from __future__ import annotations

from typing import ClassVar

from lorafold.architectures.core.widths import CalibrationModules, WidthTable

_NORMS = (
    "{embeddings,encoder.layer.#.attention.output,encoder.layer.#.output,cls.predictions.transform}"
)


class Bert(WidthTable):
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
    LANGUAGE = CalibrationModules("embeddings.word_embeddings", "encoder.layer")
