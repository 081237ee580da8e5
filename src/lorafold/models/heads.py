"""Task heads, and the entries of `config.json` that a loader needs in order to build them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from lorafold.models.model import Model
from lorafold.storage.tensors import TensorSpec

# The last layer of a task head has one row for each label.
LABEL_LAYER = re.compile(
    r"(score|classifier(\.out_proj|\.\d+)?|classification_head\.out_proj|qa_outputs|logits_proj"
    r"|(cls|distillation|class_labels)_classifier)\.(weight|bias)"
)
_CLASS_ENDING = re.compile(r"(For[A-Z]\w*|(WithLMHead|LMHead|Encoder|MT)?Model)$")
_ENDING_BY_TASK = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_TASK_BY_LAYER = {"score": "SEQ_CLS", "qa_outputs": "QUESTION_ANS", "pre_classifier": "SEQ_CLS"}


def task_class(model: Model, task: str | None, layers: list[str]) -> str | None:
    """Returns the name of the base's class for one of PEFT's tasks, or None if it is not known.

    With no task given, the names of some heads among `layers` tell it.
    """
    tasks = [task] if task else [_TASK_BY_LAYER.get(name.partition(".")[0]) for name in layers]
    ending = next((_ENDING_BY_TASK[task] for task in tasks if task in _ENDING_BY_TASK), None)
    if not ending or not model.architecture:
        return None
    return _CLASS_ENDING.sub("", model.architecture) + ending


def label_count(layers: Mapping[str, TensorSpec]) -> int | None:
    """Returns the number of labels that a task head among these tensors has, if there is one."""
    last = max((name for name in layers if LABEL_LAYER.fullmatch(name)), default=None)
    if last is None or not layers[last].shape:
        return None
    return layers[last].shape[0] - last.startswith("class_labels")  # DETR adds "no object"


def label_settings(model: Model, count: int, trained: Mapping[str, Any]) -> dict[str, object]:
    """Returns the changes that give a model's config `count` labels.

    Their names come from the config that was saved in training, else from the base's, and else they
    are placeholders.
    """
    for config in (trained, model.config):
        names = config.get("id2label")
        if isinstance(names, dict) and len(names) == count:
            break
    else:
        names = {str(index): f"LABEL_{index}" for index in range(count)}
    if names == model.config.get("id2label"):
        return {}
    numbers = {str(name): int(index) for index, name in names.items() if index.isdecimal()}
    counts: dict[str, int] = {
        key: count for key in ("num_labels", "_num_labels") if key in model.config
    }
    return {"id2label": names, "label2id": numbers, **counts}
