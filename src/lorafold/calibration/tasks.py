"""Tells what a model does with text, and names the class of transformers that does it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from enum import Enum
from importlib import import_module
from typing import Any

from lorafold.call_log import text_options
from lorafold.errors import UnsupportedError
from lorafold.models.heads import label_count
from lorafold.models.model import CONFIG, Model


class TextTask(Enum):
    """What a model makes of a text. The values are the names in reports."""

    CAUSAL = "causal-lm"
    MASKED = "masked-lm"
    SEQ2SEQ = "seq2seq"
    CLASSIFICATION = "classification"
    SCORING = "scoring"  # a classifier whose outputs are numbers, such as a reranker
    TOKEN_CLASSIFICATION = "token-classification"
    QUESTION_ANSWERING = "question-answering"
    EMBEDDING = "embedding"

    @property
    def predicts_tokens(self) -> bool:
        """Whether the model has a language head, so that the text itself gives it a loss."""
        return self in (TextTask.CAUSAL, TextTask.MASKED, TextTask.SEQ2SEQ)


# The tables of transformers that give each task's class by model type, best first. A class that is
# in the tables of two tasks, as BART's is, belongs to the first.
_TABLES = {
    TextTask.CLASSIFICATION: ("FOR_SEQUENCE_CLASSIFICATION_",),
    TextTask.SCORING: ("FOR_SEQUENCE_CLASSIFICATION_",),
    TextTask.TOKEN_CLASSIFICATION: ("FOR_TOKEN_CLASSIFICATION_",),
    TextTask.QUESTION_ANSWERING: ("FOR_QUESTION_ANSWERING_",),
    TextTask.SEQ2SEQ: ("FOR_SEQ_TO_SEQ_CAUSAL_LM_",),
    TextTask.MASKED: ("FOR_MASKED_LM_",),
    TextTask.CAUSAL: ("FOR_CAUSAL_LM_", "FOR_IMAGE_TEXT_TO_TEXT_"),
    TextTask.EMBEDDING: ("FOR_TEXT_ENCODING_", ""),
}
# Classes that are in no table, but whose weights the language model of the same type can use.
_LANGUAGE_MODEL = re.compile(r"^$|WithLMHead|ForPreTraining")


def task_of(model: Model, is_for_embeddings: bool = False) -> TextTask:
    """Returns the task of a model's class, and refuses a model that text alone cannot run.

    With `is_for_embeddings`, a language model counts as its body, without the head.
    """
    name, model_type = model.architecture, model.model_type
    is_seq2seq = bool(model.config.get("is_encoder_decoder"))
    tasks = [task for task in _TABLES if task is not TextTask.SEQ2SEQ or is_seq2seq]
    if is_seq2seq:  # of a speech model such as Whisper, the decoder alone would pass for causal
        tasks.remove(TextTask.CAUSAL)
    possible = [task for task in tasks if _classes(task, model_type)]
    if _LANGUAGE_MODEL.search(name):
        task = next((task for task in possible if task.predicts_tokens), None)
    else:
        task = next((task for task in tasks if _has_class(task, name)), None)
    # Old configs spell some classes otherwise, as LLaMAForCausalLM. Loaders go by the model type.
    if not task and name.endswith("ForCausalLM") and "auto_map" not in model.config:
        task = TextTask.CAUSAL if TextTask.CAUSAL in possible else None
    reads_text = any(own.predicts_tokens for own in possible) or bool(
        _table("FOR_TEXT_ENCODING_").get(model_type)
    )
    if task is None or (task is TextTask.EMBEDDING and not reads_text):
        if not model_type:
            raise UnsupportedError(
                f"{model.label} has no {CONFIG} of transformers, so text cannot be run through it; "
                "a diffusion model cannot be evaluated, and for a text model pass a folder with "
                "its config and tokenizer as --tokenizer"
            )
        raise UnsupportedError(
            f"{model.label} is {name or model_type}, which the installed transformers cannot run "
            f"on text alone; leave out {text_options()}, which is for text models"
        )
    is_regression = model.config.get("problem_type") == "regression"
    if task is TextTask.CLASSIFICATION and (is_regression or label_count(model.weights) == 1):
        return TextTask.SCORING
    return TextTask.EMBEDDING if is_for_embeddings and task.predicts_tokens else task


def is_headless(class_name: str | None) -> bool:
    """Tells whether a class of transformers ends in the last states, as `BertModel` does."""
    tasks = [task for task in _TABLES if class_name and _has_class(task, class_name)]
    return tasks == [TextTask.EMBEDDING]


def class_for(task: TextTask, config: Mapping[str, Any], label: str) -> str:
    """Returns the class that does a task with a model's weights. That is its own, if it can."""
    match config.get("architectures"):
        case [str(name), *_] if _has_class(task, name):
            return name
    if not (classes := _classes(task, str(config.get("model_type")))):
        raise UnsupportedError(
            f"{label} is {config.get('model_type')}, which transformers cannot run as "
            f"{task.value}; leave out --evaluate"
        )
    return classes[0]


def _has_class(task: TextTask, name: str) -> bool:
    return any(name in _table(kind).values() for kind in _TABLES[task])


def _classes(task: TextTask, model_type: str) -> list[str]:
    names = (_table(kind).get(model_type) for kind in _TABLES[task])
    return [name for name in names if isinstance(name, str)]


def _table(kind: str) -> Mapping[str, object]:
    auto = import_module("transformers.models.auto.modeling_auto")
    table: Mapping[str, object] = getattr(auto, f"MODEL_{kind}MAPPING_NAMES")
    return table
