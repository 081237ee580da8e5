"""Lists the codecs, and asks each of them for its weights."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from lorafold.quantisation import (
    awq,
    bitsandbytes,
    comfy,
    compressed_tensors,
    fp8,
    ggml,
    gptq,
    mlx,
    mxfp4,
    nvfp4,
)
from lorafold.quantisation.base import Codec, Found, QuantisedWeight
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.tensors import LazyTensor

# They are asked in order. ggml takes every tensor of a quantised GGUF type that is left, and fp8
# every 8-bit float, so a codec that knows more about such tensors goes before them.
CODECS: tuple[Codec, ...] = (
    bitsandbytes,
    gptq,
    awq,
    mlx,
    comfy,
    mxfp4,
    nvfp4,
    compressed_tensors,
    fp8,
    ggml,
)


def find_weights(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Found:
    """Returns what all the codecs together claim of a checkpoint and its `quantization_config`."""
    weights: list[LazyTensor] = []
    companions: set[str] = set()
    claims_config = False
    for codec in CODECS:
        found = codec.find(checkpoint, settings)
        if found.weights:
            weights += found.weights
            companions.update(found.companions)
            claims_config |= found.claims_config
            claimed = {key for weight in found.weights for key in stored_keys(weight)}
            checkpoint = with_tensors_replaced(checkpoint, {}, claimed | companions)
    return Found(weights, companions, claims_config)


def stored_keys(weight: LazyTensor) -> list[str]:
    """Returns the keys of the stored tensors that a found weight is made of, the codes' first."""
    return list(weight.parts) if isinstance(weight, QuantisedWeight) else [weight.name]


def with_tensors_replaced(
    checkpoint: Checkpoint, new: Mapping[str, tuple[str, LazyTensor]], dropped: Collection[str] = ()
) -> Checkpoint:
    """Returns a checkpoint in which each key of `new` gives its place to another name and tensor.

    Any other key that is in `dropped` is left out.
    """
    shards = tuple(
        replace(
            shard,
            tensors=dict(
                new.get(key, (key, tensor))
                for key, tensor in shard.tensors.items()
                if key in new or key not in dropped
            ),
        )
        for shard in checkpoint.shards
    )
    return replace(checkpoint, shards=shards)
