"""Reads lit-llama's adapters, which change Q and V within one fused projection."""

from __future__ import annotations

import re
from dataclasses import replace

from lorafold.adapters.adapter import Adapter, Orientation
from lorafold.adapters.files import AdapterFiles
from lorafold.dialects.loralib.pairs import LoralibTrainer, in_blocks

_TRAINER = LoralibTrainer("lit-llama", "16", Orientation.BY_LAYER)
_KEY = re.compile(r"transformer\.h\.\d+\.attn\.c_attn\.lora_[AB]")
_Q_AND_V = (True, False, True)


def recognises(files: AdapterFiles) -> bool:
    """Says whether the keys and shapes are lit-llama's.

    loralib's GPT-2 example has the same names, but wraps them in a dict.
    """
    envelope = files.checkpoint.shards[0].envelope
    if (envelope and envelope.path) or not all(map(_KEY.fullmatch, files.tensors)):
        return False
    up, down = (files.tensors.get(next(iter(files.tensors))[:-1] + end) for end in "BA")
    return bool(up and down and up.shape[::-1] != down.shape and up.count == down.count)


def read(files: AdapterFiles) -> Adapter:
    """Reads the adapter as changing Q and V, unless `--fused-parts` says otherwise."""
    adapter, mask = _TRAINER.read(files), files.given_fused_parts() or _Q_AND_V
    return replace(adapter, modules=tuple(in_blocks(module, mask) for module in adapter.modules))
