"""Brings the keys of a PEFT model's raw state dict into the form that `save_pretrained` gives.

PEFT loads only that form, and passes over other keys with at most a warning.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import lru_cache

from lorafold.adapters.files import PEFT_PREFIX
from lorafold.adapters.wrappers import unwrapped
from lorafold.errors import InputError
from lorafold.methods.method import AdapterMethod
from lorafold.methods.registry import method_with_peft_ending
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.tensors import LazyTensor
from lorafold.wording import some

# A raw state dict has the adapter's own name, usually "default", after each of these.
_NAMED = re.compile(
    r"\.(lora_(?:embedding_)?[ABE]|lora_magnitude_vector|trainable_tokens_delta)"
    r"\.(?!weight$|bias$)([^.]+)"
)
_UNTRAINED = re.compile(r"\.original_module\.|\.ranknum\b|\.trainable_tokens_original\b")
_COPY, _ORIGINAL = ".modules_to_save", ".original_module"
_FROZEN = ".base_layer.weight"
_SAVED_FACTORS = (".lora_A.weight", ".lora_B.weight")
# Without any of these, the key of a factor has no wrapper, copy or adapter's name in it.
_MAY_BE_RAW = re.compile("module|_orig_mod|ranknum|trainable_tokens").search


def has_prefix(key: str) -> bool:
    """Says whether a key starts as PEFT's do, under any wrappers."""
    return unwrapped(key).startswith(PEFT_PREFIX)


def refuse_several_adapters(checkpoint: Checkpoint) -> None:
    """Refuses a raw state dict with the factors of several adapters, which it does not tell apart.

    Each has an alpha of its own, and the file does not say which of them were active.
    """
    names = dict.fromkeys(named[1] for key in checkpoint.tensors if (named := _named_factor(key)))
    if len(names) > 1:
        raise InputError(
            f"{checkpoint.label} holds several adapters ({some(names)}); save each adapter in a "
            "file of its own, as PEFT's save_pretrained does"
        )


def method_shown_by(key: str) -> AdapterMethod | None:
    """Returns the method that a tensor belongs to by its key, with or without an adapter's name."""
    words = key.split(".")
    endings = ("." + ".".join(words[-count:]) for count in (1, 2, 3))
    return next(filter(None, map(_method_with_ending, endings)), None)


def _named_factor(key: str) -> tuple[str, str] | None:
    """Returns the layer and the adapter's name, if the key is a factor's in a raw state dict.

    The name follows the factor's role, and may have one more word after it, such as `weight`.
    """
    if key.endswith(_SAVED_FACTORS):
        return None
    for count in (2, 3):
        match key.rsplit(".", count):
            case layer, role, name, *rest if name not in ("weight", "bias"):
                if _method_with_ending(".".join(["", role, *rest])):
                    return layer, name
    return None


_method_with_ending = lru_cache(maxsize=4096)(method_with_peft_ending)


def is_whole_model(keys: Collection[str]) -> bool:
    """Says whether the keys are a raw state dict's, with a frozen weight beside its factors."""
    layers = {key.removesuffix(_FROZEN) for key in keys if key.endswith(_FROZEN)}
    return bool(layers) and any(named[0] in layers for key in keys if (named := _named_factor(key)))


def with_shared_tensors(checkpoint: Checkpoint) -> Checkpoint:
    """Restores the keys of a whole model that safetensors' `save_model` moved to the header.

    It stores a tied tensor under only one of its keys, and notes each other key with that one.
    """
    if not is_whole_model(checkpoint.tensors):
        return checkpoint
    shards = []
    for shard in checkpoint.shards:
        shared = {key: kept for key, kept in shard.metadata.items() if kept in shard.tensors}
        tensors = {key: replace(shard.tensors[kept], name=key) for key, kept in shared.items()}
        metadata = {key: value for key, value in shard.metadata.items() if key not in shared}
        shards.append(replace(shard, tensors=tensors | shard.tensors, metadata=metadata))
    return replace(checkpoint, shards=tuple(shards))


def as_saved(checkpoint: Checkpoint) -> Checkpoint:
    """Returns the weights without wrappers, the adapter's name, or untrained copies."""
    if all(map(_is_saved_factor, checkpoint.tensors)):
        return checkpoint
    names = {named[1] for named in map(_named_factor, checkpoint.tensors) if named} or {"default"}
    copies = re.compile(rf"{re.escape(_COPY)}(?:\.(?:{'|'.join(map(re.escape, names))}))?(?=\.)")
    sources: dict[str, str] = {}
    saved_key = _key_saver(checkpoint.tensors)
    for key in sorted(checkpoint.tensors, key=lambda key: _COPY in key):
        if not _UNTRAINED.search(key):
            first = sources.setdefault(saved_key(copies.sub("", key)), key)
            if first != key and (_COPY in first) == (_COPY in key):
                raise InputError(
                    f"{checkpoint.label} holds both {first} and {key}; save each adapter in a "
                    "file of its own"
                )
    keys = {old: new for new, old in sources.items()}
    shards = (replace(shard, tensors=_renamed(shard.tensors, keys)) for shard in checkpoint.shards)
    return replace(checkpoint, shards=tuple(shards))


def _is_saved_factor(key: str) -> bool:
    """Says quickly whether a key is surely that of a LoRA factor, as `save_pretrained` gives it."""
    return key.endswith(_SAVED_FACTORS) and key.count("lora_") == 1 and not _MAY_BE_RAW(key)


def trained_copies(keys: Collection[str]) -> set[str]:
    """Returns the modules, by their keys as saved, of which a raw state dict has a trained copy."""
    saved_key = _key_saver(keys)
    return {saved_key(key.partition(_COPY)[0]) for key in keys if f"{_COPY}." in key}


def originals(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Returns the untrained tensors of the modules that have a trained copy, by their names."""
    saved_key = _key_saver(tensors)
    return {
        saved_key(key.replace(_ORIGINAL, "")).removeprefix(PEFT_PREFIX): tensor
        for key, tensor in tensors.items()
        if f"{_ORIGINAL}." in key
    }


def _key_saver(keys: Collection[str]) -> Callable[[str], str]:
    """Returns the function that gives each of these keys the form of `save_pretrained`.

    A whole model may lie under an attribute of a trainer's own module, as in Lightning. It lacks
    PEFT's prefix if the adapter was injected, as transformers' `add_adapter` does.
    """
    if not is_whole_model(keys):
        return _saved_key
    first = unwrapped(next(key for key in keys if key.endswith(_FROZEN)))
    outer, prefix, _ = first.partition(PEFT_PREFIX)
    if not prefix:
        return lambda key: _saved_key(PEFT_PREFIX + key)
    return lambda key: _saved_key(
        unwrapped(key).removeprefix(outer) if unwrapped(key).startswith(outer + prefix) else key
    )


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
