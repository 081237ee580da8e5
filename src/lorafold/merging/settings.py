"""Works out what `config.json` must say for a stock loader to build the merged model."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lorafold.adapters.adapter import Adapter
from lorafold.architectures.core.layer_kinds import is_token_embedding
from lorafold.deferred import torch
from lorafold.errors import MismatchError
from lorafold.merging.recipes import Recipe
from lorafold.models.heads import LABEL_LAYER, label_count, label_settings, task_class
from lorafold.models.model import CONFIG, Model
from lorafold.models.ties import head_name
from lorafold.storage.sources import in_memory

_HEAD_CLASS = re.compile(r"For[A-Z]|LMHead")


def head_settings(
    model: Model, adapters: Sequence[Adapter], recipes: Mapping[str, Recipe]
) -> dict[str, object]:
    """Returns the config's new class and labels, if an adapter brings a task head."""
    layers = {n: r.spec for n, r in recipes.items() if r.is_replaced and LABEL_LAYER.fullmatch(n)}
    added = [name for name, r in recipes.items() if r.is_replaced and name not in model.weights]
    if not layers and not added:
        return {}
    changes: dict[str, object] = {}
    trained: Mapping[str, Any] = {}
    for adapter in adapters:
        name = _trained_class(adapter, model, added)
        if name and name != model.architecture and adapter.replacements:
            changes["architectures"] = [name]
        if file := adapter.checkpoint.beside(CONFIG):
            trained = file.read_json()
    count = label_count(layers)
    as_before = count == label_count(model.weights) and not changes and "id2label" not in trained
    if count is not None and not as_before:
        changes |= label_settings(model, count, trained)
    return changes


def _trained_class(adapter: Adapter, model: Model, added: list[str]) -> str | None:
    name = adapter.training.model_class
    if name and _HEAD_CLASS.search(name):
        return name
    return task_class(model, adapter.training.task, added)


def head_warnings(
    model: Model, adapters: Sequence[Adapter], changes: Mapping[str, object], added: list[str]
) -> Iterator[str]:
    """Yields warnings where the config may not name the class that the adapter trained."""
    if "architectures" in changes or not model.architecture:
        return
    if any(LABEL_LAYER.fullmatch(name) for name in added):
        yield (
            f"the adapter adds {added[0]} but does not name its class; load the result with the "
            f"class that was trained, since {CONFIG} still says {model.architecture}"
        )
    for adapter in adapters:
        name = _trained_class(adapter, model, [])
        if name and name != model.architecture and not added:
            yield (
                f"{adapter.label} was trained as {name} but brings no head, and the base is "
                f"{model.architecture}; loaded as {name}, the result may get an untrained head"
            )


def vocabulary_settings(model: Model, recipes: dict[str, Recipe]) -> dict[str, object]:
    """Returns the config's new `vocab_size`, if an adapter resizes the token embedding.

    It refuses tables that would then disagree. It also pads BART's fixed logit bias in `recipes`,
    which PEFT does not save.
    """
    resized = {
        name: (old.shape[0], recipe.spec.shape[0])
        for name, recipe in recipes.items()
        if (old := model.weights.get(name))
        and old.shape != recipe.spec.shape
        and not LABEL_LAYER.fullmatch(name)
    }
    if not resized:
        return {}
    leader, (before, after) = next(iter(resized.items()))
    if model.config and not model.checkpoint.is_gguf and model.setting("vocab_size") != before:
        raise MismatchError(
            f"the adapter gives {leader} {after} rows instead of {before}, which is not the "
            f"vocab_size of {model.label}; was it trained on another model?"
        )
    head = head_name(model).removesuffix(".weight").removesuffix(".decoder")
    for name, recipe in recipes.items():
        shape = recipe.spec.shape
        if name.endswith("final_logits_bias") and shape == (1, before):
            padded = in_memory(
                name, torch.nn.functional.pad(recipe.source.load(), (0, after - before))
            )
            recipes[name] = Recipe(padded, padded)
        per_token = is_token_embedding(name) or re.fullmatch(
            rf"{head}(\.decoder)?\.(weight|bias)", name
        )
        if (name in resized or (per_token and shape[0] == before)) and shape[0] != after:
            raise MismatchError(
                f"the adapter gives {leader} {after} rows, but {name} has {shape[0]}; save the "
                "adapter with save_embedding_layers=True, or merge into the resized base"
            )
    return model.with_setting("vocab_size", after)
