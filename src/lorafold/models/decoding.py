"""A quantised model as the weights that it stands for. Each packing is a module here."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from lorafold.architectures.core import llama_cpp
from lorafold.models.model import QUANTISATION, Model, updated
from lorafold.quantisation import bitsandbytes, fp8, ggml
from lorafold.storage.tensors import LazyTensor

_CODECS = (bitsandbytes, fp8)


def decoded(model: Model) -> Model:
    """What no codec knows stays as it is, for `refuse_quantised` to name."""
    if model.checkpoint.is_gguf:
        return _of_gguf(model)
    weights: dict[str, LazyTensor] = dict(model.weights)
    settings, changes = model.setting(QUANTISATION), dict[str, Any]()
    method = settings.get("quant_method", "bitsandbytes") if isinstance(settings, dict) else None
    for codec in _CODECS:
        found = codec.find(model)
        weights = {n: t for n, t in (weights | found.weights).items() if n not in found.companions}
        if found.weights and method in codec.METHODS and not settings.get("transform_config"):
            changes = model.with_setting(QUANTISATION, None) | {QUANTISATION: None}
    if all(weights.get(name) is tensor for name, tensor in model.weights.items()):
        return model
    return _with(model, weights, changes)


def _with(model: Model, weights: dict[str, LazyTensor], changes: dict[str, Any]) -> Model:
    shards = tuple(
        replace(shard, tensors={name: weights[name] for name in shard.tensors if name in weights})
        for shard in model.checkpoint.shards
    )
    checkpoint = replace(model.checkpoint, shards=shards)
    return replace(
        model, checkpoint=checkpoint, config=updated(model.config, changes), stored=model
    )


def _of_gguf(model: Model) -> Model:
    """A language model gets the names and the config that transformers would give it."""
    checkpoint, weights = model.checkpoint, ggml.logical(model.checkpoint)
    architecture = llama_cpp.gguf_mapping_named(checkpoint.gguf_field("general.architecture"))
    config = architecture.config(checkpoint) if architecture else {}
    if architecture:
        names = {stored: architecture.in_transformers(stored) or stored for stored in weights}
        weights = {names[stored]: replace(t, name=names[stored]) for stored, t in weights.items()}
    shard = replace(checkpoint.shards[0], tensors=weights)
    return Model(
        replace(checkpoint, shards=(shard,)),
        config,
        stored=Model(checkpoint, {}),
        is_interleaved=bool(architecture and architecture.is_interleaved),
    )
