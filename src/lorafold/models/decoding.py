"""Presents a quantised or GGUF model as the plain weights that it stands for."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from lorafold.models.gguf_views import as_in_transformers, scales_of_their_own
from lorafold.models.model import Model, updated
from lorafold.quantisation.codecs import find_weights, stored_keys, with_tensors_replaced
from lorafold.quantisation.schemes import CONFIG_KEYS, stated_settings


def decoded(model: Model) -> Model:
    """Returns the model with each weight that a codec finds in place of its codes and scales.

    Values are decoded only when they are read, and the result's `stored` is the model as it was.
    Tensors and settings that no codec claims stay as they are, for `refuse_quantised` to name.
    """
    settings = stated_settings(model)
    searched = model.checkpoint
    if own_scales := scales_of_their_own(searched):
        searched = with_tensors_replaced(searched, {}, own_scales)
    found = find_weights(searched, settings if isinstance(settings, dict) else {})
    if not found.weights and not model.checkpoint.is_gguf:
        return model
    by_codes_key = {stored_keys(weight)[0]: (weight.name, weight) for weight in found.weights}
    claimed = {key for weight in found.weights for key in stored_keys(weight)}
    checkpoint = with_tensors_replaced(
        model.checkpoint, by_codes_key, {*claimed, *found.companions}
    )
    if checkpoint.is_gguf:
        return as_in_transformers(checkpoint, model.checkpoint)
    is_claimed = found.claims_config and isinstance(settings, dict)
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
