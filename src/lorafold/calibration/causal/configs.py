"""Finds the config and the class with which transformers runs a checkpoint as a language model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any

from lorafold.call_log import text_options
from lorafold.deferred import transformers
from lorafold.errors import UnsupportedError
from lorafold.models.model import CONFIG, Model
from lorafold.storage.tensors import TensorSpec

GGUF_REMEDY = f"pass the original model, with its {CONFIG}, as --tokenizer"


def causal_class(config: Mapping[str, Any], label: str) -> str:
    """Returns the name of the class that predicts the next token, and refuses any other model."""
    auto, model_type = (
        import_module("transformers.models.auto.modeling_auto"),
        config.get("model_type"),
    )
    tables = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    match config.get("architectures"):
        case [str(name), *_]:
            is_causal = any(name in table.values() for table in tables)
        case _:
            name = next((t[model_type] for t in tables if str(model_type) in t), "")
            is_causal = bool(name)
    if not is_causal or config.get("is_encoder_decoder"):
        kind = f"is {name or model_type}" if model_type else f"has no {CONFIG} of transformers"
        raise UnsupportedError(
            f"{label} {kind}, but for {text_options()} you need a causal language model that the "
            "installed transformers knows; leave the option out, or upgrade transformers if the "
            "model is new"
        )
    return name


def gguf_config(
    model: Model, weights: Mapping[str, TensorSpec], originals: Iterable[Mapping[str, Any]]
) -> dict[str, Any]:
    """Returns transformers' config for a GGUF language model with those tensors.

    The header lacks some settings, so the first of the `originals` that has the file's model type
    and width is preferred. Otherwise transformers reads the header.
    """
    if not model.gguf_layout:
        raise UnsupportedError(
            f"{model.label} is not a language model whose GGUF names lorafold knows, so text "
            f"cannot be run through it; leave out {text_options()}"
        )
    model_types, (tokens, width) = model.gguf_layout.mapping.model_types, (0, 0)
    if table := weights.get("token_embd.weight"):
        tokens, width = table.shape[0], table.shape[-1]
    candidates = (Model(model.checkpoint, dict(c)).language_configs[-1] for c in originals)
    fitting = (
        config
        for config in candidates
        if config.get("model_type") in model_types and config.get("hidden_size", width) == width
    )
    config = next(fitting, None) or _from_header(model)
    config = {key: value for key, value in config.items() if key != "architectures"}
    if (config.get("pad_token_id") or 0) >= tokens:
        config["pad_token_id"] = None
    return config | {"vocab_size": tokens, "tie_word_embeddings": "output.weight" not in weights}


def _from_header(model: Model) -> dict[str, Any]:
    path = (model.stored or model).checkpoint.paths[0]
    try:
        config = transformers.AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
    except Exception as error:  # its readers and validators share no base class
        cause = " ".join(str(error).split())[:200]
        raise UnsupportedError(
            f"transformers cannot make a config of {model.label} ({cause}); {GGUF_REMEDY}"
        ) from error
    return dict(config.get_text_config().to_dict())
