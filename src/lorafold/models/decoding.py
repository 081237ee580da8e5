"""Presents a quantised or GGUF model as the plain weights that it stands for."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from lorafold.models.gguf_views import as_in_transformers, scales_of_their_own
from lorafold.models.model import Model, updated
from lorafold.quantisation.base import QuantisedWeight
from lorafold.quantisation.codecs import find_weights, stored_keys, with_tensors_replaced
from lorafold.quantisation.schemes import CONFIG_KEYS, stated_rotation, stated_settings
from lorafold.quantisation.unexplained import UnexplainedWeight
from lorafold.storage.tensors import LazyTensor

_MODELOPT_CONFIG = "hf_quant_config.json"


def decoded(model: Model) -> Model:
    """Returns the model with each weight that a codec finds in place of its codes and scales.

    Values are decoded only when they are read, and the result's `stored` is the model as it was.
    Tensors and settings that no codec claims stay as they are, for `schemes` to name. Under such
    settings no weight is decoded, since they may give its codes another meaning.
    """
    settings = stated_settings(model)
    searched = model.checkpoint
    if own_scales := scales_of_their_own(searched):
        searched = with_tensors_replaced(searched, {}, own_scales)
    found = find_weights(searched, _settings_for_codecs(model))
    is_claimed = (
        found.claims_config and isinstance(settings, dict) and not _is_more_than_rounding(settings)
    )
    if settings and not is_claimed:
        found = replace(found, weights=[_unexplained(weight) for weight in found.weights])
    if not found.weights and not model.checkpoint.is_gguf:
        return model
    by_codes_key = {stored_keys(weight)[0]: (weight.name, weight) for weight in found.weights}
    claimed = {key for weight in found.weights for key in stored_keys(weight)}
    checkpoint = with_tensors_replaced(
        model.checkpoint, by_codes_key, {*claimed, *found.companions}
    )
    if checkpoint.is_gguf:
        return as_in_transformers(checkpoint, model.checkpoint)
    config = updated(model.config, unquantised_settings(model)) if is_claimed else model.config
    return replace(model, checkpoint=checkpoint, config=config, stored=model)


def unquantised_settings(model: Model) -> dict[str, Any]:
    """Returns the config changes that remove the model's quantisation settings, at every level."""
    changes: dict[str, Any] = {}
    settings = stated_settings(model)
    for key in CONFIG_KEYS:
        if settings and model.setting(key) == settings:  # MLX writes the same under both keys
            changes = updated(changes, model.with_setting(key, None), keeps_removals=True)
    return changes


def _settings_for_codecs(model: Model) -> dict[str, Any]:
    """Returns the quantisation settings, with one name for modelopt wherever it wrote them."""
    settings = stated_settings(model)
    if not settings and model.config and (file := model.checkpoint.beside(_MODELOPT_CONFIG)):
        settings = file.read_json()
    if not isinstance(settings, dict):
        return {}
    inner, method = settings.get("quantization"), str(settings.get("quant_method") or "")
    own = inner if isinstance(inner, dict) else settings
    if method.startswith("modelopt") or (not method and "quant_algo" in own):
        return own | {"quant_method": "modelopt"}
    return settings


def _is_more_than_rounding(settings: dict[str, Any]) -> bool:
    """Returns whether settings state a rotation, or a sparsity that a merge would break."""
    match settings.get("sparsity_config"):
        case {"sparsity_structure": "2:4"}:
            return True
    return bool(stated_rotation(settings))


def _unexplained(weight: LazyTensor) -> LazyTensor:
    if isinstance(weight, QuantisedWeight) and not isinstance(weight, UnexplainedWeight):
        return UnexplainedWeight.like(
            weight, "under a quantization_config that lorafold does not know"
        )
    return weight
