"""Reads and writes the scales in a safetensors header: diffusers' PEFT configs, or one alpha."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lorafold.adapters.metadata import DIFFUSERS_CONFIGS
from lorafold.dialects.peft.config import PeftConfig
from lorafold.storage.files import parse_json_object

ALPHA = "alpha"  # an entry in which some trainers put one alpha for all modules
ALPHA_SOURCE = "the header's alpha"


def read_configs(metadata: Mapping[str, str], label: str) -> dict[str, PeftConfig]:
    """Returns diffusers' PEFT configs by the prefix of their keys, such as `unet.`.

    The prefix is empty for an adapter that was saved from one model, and not from a pipeline.
    """
    label = f"the header of {label}"
    groups: dict[str, dict[str, Any]] = {}
    for key, value in parse_json_object(metadata.get(DIFFUSERS_CONFIGS) or "{}", label).items():
        component, dot, field = key.rpartition(".")
        groups.setdefault(component + dot, {})[field] = value
    return {prefix: PeftConfig(fields, label, "the header") for prefix, fields in groups.items()}


def read_alpha(metadata: Mapping[str, str]) -> float | None:
    """Gives the header's one alpha for all modules, if it has a usable one."""
    with suppress(KeyError, ValueError):
        if math.isfinite(alpha := float(metadata[ALPHA])) and alpha:
            return alpha
    return None


def entry(configs: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """Returns the header entry that holds those configs, which are given by prefix."""
    flat = {prefix + k: v for prefix, fields in configs.items() for k, v in fields.items()}
    return {DIFFUSERS_CONFIGS: json.dumps(flat)} if flat else {}
