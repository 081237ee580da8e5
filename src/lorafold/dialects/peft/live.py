"""Takes the adapters of a PEFT model in memory, as `save_pretrained` would store them.

PEFT is never imported here. A program that has such a model has imported it already.
"""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from lorafold.adapters.files import PEFT_CONFIG, PEFT_PREFIX, config_bytes
from lorafold.deferred import torch
from lorafold.errors import InputError
from lorafold.models.model import CONFIG
from lorafold.storage.sources import SavedInMemory


class LiveModel(Protocol):
    """A `PeftModel`, or a model of transformers or diffusers that was given an adapter."""

    def named_modules(self) -> Iterator[tuple[str, Any]]:
        """Yields its layers, as every torch module does."""


def is_live_model(value: object) -> bool:
    """Says whether a value is a model that has adapters of PEFT, under any wrappers."""
    return isinstance(getattr(_unwrapped(value), "peft_config", None), Mapping)


def _unwrapped(model: Any) -> Any:
    """Takes off what DDP and `torch.compile` put around a model."""
    children = getattr(model, "_modules", {})
    is_wrapper = len(children) == 1 and next(iter(children)) in ("module", "_orig_mod")
    return _unwrapped(*children.values()) if is_wrapper else model


def active_adapters(live: LiveModel) -> list[SavedInMemory]:
    """Returns the adapters that the model now runs with, without its frozen weights."""
    model = _unwrapped(live)
    tables = "auto" if hasattr(model, "get_input_embeddings") else False
    save = sys.modules["peft"].get_peft_model_state_dict
    return [
        _saved(model, name, save(model, adapter_name=name, save_embedding_layers=tables))
        for name in _active_names(model)
    ]


def with_own_weights(live: LiveModel) -> list[SavedInMemory]:
    """Returns the model's active adapters, of which the first holds its frozen weights too.

    Those may have changed since they were loaded. Quantised or offloaded weights are left out,
    so that the base which the config names takes their place.
    """
    model = _unwrapped(live)
    first, *others = active_adapters(model)
    state = model.state_dict()
    if getattr(model, "is_quantized", False) or any(t.is_meta for t in state.values()):
        return [first, *others]
    if _is_merged(model):
        raise InputError(
            f"{first.label} has the update in its weights already, as after merge_adapter(), so it "
            "would be merged twice; call unmerge_adapter() first"
        )
    own, names = _active_names(model)[0], set(model.peft_config)
    of_others = tuple(
        f"{path}.{name}."
        for path, layer in model.named_modules()
        if hasattr(layer, "keys") and set(layer.keys()) <= names
        for name in names - {own}
    )
    tensors = {key: t for key, t in state.items() if not f"{key}.".startswith(of_others)}
    is_named = model.peft_config[own].base_model_name_or_path
    files = {**first.files, **({} if is_named else _model_configs(model))}
    return [SavedInMemory(first.label, tensors, files), *others]


def _layers(model: Any) -> Iterator[tuple[str, Any]]:
    return (
        (path, m)
        for path, m in model.named_modules()
        if hasattr(m, "adapter_layer_names") and "base_layer" in m._modules
    )


def _active_names(model: Any) -> list[str]:
    if any(layer.disable_adapters for _, layer in _layers(model)):
        raise InputError(
            f"the {type(model).__name__} has its adapters switched off, so it runs as its base; "
            "enable them first, or make this call outside `with model.disable_adapter()`"
        )
    names = dict.fromkeys(n for _, layer in _layers(model) for n in layer.active_adapters)
    if not (active := [name for name in names if name in model.peft_config]):
        raise InputError(
            f"the {type(model).__name__} has no active adapter that changes weights; after "
            "merge_and_unload() there is nothing left to read, and prompts cannot be merged"
        )
    return active


def _is_merged(model: Any) -> bool:
    return any(layer.merged for _, layer in _layers(model))


def _base_model(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _saved(model: Any, name: str, tensors: Mapping[str, torch.Tensor]) -> SavedInMemory:
    label = f"the {type(model).__name__}"
    label += f"'s adapter {name}" if len(model.peft_config) > 1 else ""
    config = model.peft_config[name].to_dict() | {"inference_mode": True}
    if config.get("task_type") is None:
        kind = type(_base_model(model))
        config["auto_mapping"] = {
            "base_model_class": kind.__name__,
            "parent_library": kind.__module__,
        }
    if changed := dict(_changed_alphas(model, name, bool(config.get("use_rslora")))):
        config["alpha_pattern"] = changed | dict(config.get("alpha_pattern") or {})
    prefixed = {PEFT_PREFIX + key.removeprefix(PEFT_PREFIX): t for key, t in tensors.items()}
    return SavedInMemory(label, prefixed, {PEFT_CONFIG: config_bytes(config)})


def _changed_alphas(model: Any, name: str, is_rslora: bool) -> Iterator[tuple[str, float]]:
    """Yields the alphas of the layers whose scale was changed in memory, as by `set_scale`."""
    if model.peft_config[name].peft_type != "LORA":
        return
    for path, layer in _layers(model):
        if name in getattr(layer, "scaling", ()):
            rank = layer.r[name]
            alpha = layer.scaling[name] * (math.sqrt(rank) if is_rslora else rank)
            if not math.isclose(alpha, layer.lora_alpha[name]):
                yield f"^{re.escape(path.removeprefix(PEFT_PREFIX))}", alpha


def _model_configs(model: Any) -> dict[str, bytes]:
    """Returns the files that `save_pretrained` would write for the model's base."""
    base = _base_model(model)
    files = {}
    if hasattr(getattr(base, "config", None), "to_diff_dict"):
        dtype = str(base.dtype).removeprefix("torch.")
        described = {"architectures": [type(base).__name__], "dtype": dtype}
        files[CONFIG] = config_bytes(base.config.to_diff_dict() | described)
        if generation := getattr(base, "generation_config", None):
            files["generation_config.json"] = generation.to_json_string().encode()
    elif hasattr(base, "to_json_string"):  # diffusers
        files[CONFIG] = base.to_json_string().encode()
    return files
