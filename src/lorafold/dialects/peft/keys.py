"""Brings the keys of a PEFT model's raw state dict into the form that `save_pretrained` gives.

PEFT loads only that form, and passes over other keys with at most a warning.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from lorafold.adapters.files import PEFT_PREFIX
from lorafold.adapters.wrappers import unwrapped
from lorafold.errors import InputError
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.tensors import LazyTensor

# A raw state dict has the adapter's own name, usually "default", after each of these.
_NAMED = re.compile(
    r"\.(lora_(?:embedding_)?[ABE]|lora_magnitude_vector|trainable_tokens_delta)"
    r"\.(?!weight$|bias$)([^.]+)"
)
_UNTRAINED = re.compile(r"\.original_module\.|\.ranknum\b|\.trainable_tokens_original\b")
_COPY = ".modules_to_save"


def has_prefix(key: str) -> bool:
    """Says whether a key starts as PEFT's do, under any wrappers."""
    return unwrapped(key).startswith(PEFT_PREFIX)


def as_saved(checkpoint: Checkpoint) -> Checkpoint:
    """Returns the weights without wrappers, the adapter's name, or untrained copies."""
    names = {found[2] for found in map(_NAMED.search, checkpoint.tensors) if found} or {"default"}
    copies = re.compile(rf"{re.escape(_COPY)}(?:\.(?:{'|'.join(map(re.escape, names))}))?(?=\.)")
    sources: dict[str, str] = {}
    for key in sorted(checkpoint.tensors, key=lambda key: _COPY in key):
        if not _UNTRAINED.search(key):
            first = sources.setdefault(_saved_key(copies.sub("", key)), key)
            if first != key and (_COPY in first) == (_COPY in key):
                raise InputError(
                    f"{checkpoint.label} holds both {first} and {key}; save each adapter in a "
                    "file of its own"
                )
    keys = {old: new for new, old in sources.items()}
    shards = (replace(shard, tensors=_renamed(shard.tensors, keys)) for shard in checkpoint.shards)
    return replace(checkpoint, shards=tuple(shards))


def trained_copies(keys: Collection[str]) -> set[str]:
    """Returns the modules, by their keys as saved, of which a raw state dict has a trained copy."""
    return {_saved_key(key.partition(_COPY)[0]) for key in keys if f"{_COPY}." in key}


def _saved_key(key: str) -> str:
    key = _NAMED.sub(r".\1", unwrapped(key))
    return (
        PEFT_PREFIX + unwrapped(key.removeprefix(PEFT_PREFIX))
        if key.startswith(PEFT_PREFIX)
        else key
    )


def _renamed(tensors: Mapping[str, LazyTensor], keys: Mapping[str, str]) -> dict[str, LazyTensor]:
    return {
        keys[key]: tensor if keys[key] == key else replace(tensor, name=keys[key])
        for key, tensor in tensors.items()
        if key in keys
    }
