"""The entries of a safetensors header that describe an adapter's math, and so may go stale."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

DIFFUSERS_CONFIGS = "lora_adapter_metadata"  # the entry in which diffusers keeps its PEFT configs
RECIPE = "lorafold.recipe"  # the entry that says how lorafold made a file
_LYCORIS_METHODS = ("loha", "lokr", "diag-oft", "boft", "glora", "ia3")
_KOHYA_OFT = {"networks.oft": "networks.lora", "networks.oft_flux": "networks.lora_flux"}


def network_arguments(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Returns the `network_args` that kohya's scripts record, or none if they are unreadable."""
    with suppress(KeyError, ValueError, TypeError, RecursionError):
        if isinstance(arguments := json.loads(metadata["ss_network_args"]), dict):
            return arguments
    return {}


def as_plain_lora(metadata: Mapping[str, str]) -> dict[str, str]:
    """Returns the header for an adapter that has become plain LoRA.

    Some loaders pick the algorithm by the trainer's note, and not by the keys.
    """
    notes, arguments = dict(metadata), network_arguments(metadata)
    if arguments.get("algo") in _LYCORIS_METHODS:
        notes["ss_network_args"] = json.dumps(arguments | {"algo": "locon"})
    if module := _KOHYA_OFT.get(notes.get("ss_network_module", "")):
        notes["ss_network_module"] = module
    return notes
