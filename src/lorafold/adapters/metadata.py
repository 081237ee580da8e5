"""The entries of a safetensors header that describe an adapter's math, and so may go stale."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress

DIFFUSERS_CONFIGS = "lora_adapter_metadata"  # the entry in which diffusers keeps its PEFT configs
_LYCORIS_PRODUCTS = ("loha", "lokr")


def as_plain_lora(metadata: Mapping[str, str]) -> dict[str, str]:
    """Returns the header for an adapter that has become plain LoRA.

    Some loaders pick the algorithm by the trainer's note, and not by the keys.
    """
    notes = dict(metadata)
    with suppress(KeyError, ValueError, TypeError, RecursionError):
        arguments = json.loads(notes["ss_network_args"])
        if arguments["algo"] in _LYCORIS_PRODUCTS:
            notes["ss_network_args"] = json.dumps(arguments | {"algo": "locon"})
    return notes
