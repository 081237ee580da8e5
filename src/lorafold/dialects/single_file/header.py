"""What a file's header says about the math: diffusers' PEFT configs, and kohya's algorithm."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lorafold.dialects.peft.config import PeftConfig
from lorafold.methods.kinds import WIDE_KINDS
from lorafold.storage.files import parse_json_object

KEY = "lora_adapter_metadata"
ALPHA = "alpha"  # an entry in which some trainers put one alpha for all modules
ALPHA_SOURCE = "the header's alpha"


def read_configs(metadata: Mapping[str, str], label: str) -> dict[str, PeftConfig]:
    """By the prefix of their component's keys, such as `unet.`; empty for a model's own adapter."""
    label = f"the header of {label}"
    groups: dict[str, dict[str, Any]] = {}
    for key, value in parse_json_object(metadata.get(KEY) or "{}", label).items():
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
    flat = {prefix + k: v for prefix, fields in configs.items() for k, v in fields.items()}
    return {KEY: json.dumps(flat)} if flat else {}


def as_plain(metadata: Mapping[str, str]) -> dict[str, str]:
    """The trainer's notes, by which some loaders pick the algorithm."""
    notes = dict(metadata)
    with suppress(KeyError, ValueError, TypeError, RecursionError):
        arguments = json.loads(notes["ss_network_args"])
        if arguments["algo"] in WIDE_KINDS:
            notes["ss_network_args"] = json.dumps(arguments | {"algo": "locon"})
    return notes
