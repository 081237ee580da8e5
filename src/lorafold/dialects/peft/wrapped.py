"""Splits the checkpoint of a whole PEFT model into the plain base and the adapter that it holds."""

from __future__ import annotations

from dataclasses import replace

from lorafold.adapters.adapter import Adapter, Replacement
from lorafold.models.decoding import decoded
from lorafold.models.model import Model, model_of
from lorafold.models.ties import find_tie
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.tensors import LazyTensor

FSDP_WEIGHTS = "pytorch_model_fsdp.bin"
# The files in which trainers leave a wrapped model, and those that loaders look for instead.
_LOADABLE_NAMES = {
    "adapter_model.safetensors": "model.safetensors",
    "adapter_model.bin": "pytorch_model.bin",
    FSDP_WEIGHTS: "pytorch_model.bin",
}


def holds_its_base(adapter: Adapter) -> bool:
    """Says whether an adapter was saved with the whole model that it was trained in."""
    return any(replacement.is_incidental for replacement in adapter.replacements)


def split_off_base(adapter: Adapter) -> tuple[Model, Adapter]:
    """Returns the base in a whole checkpoint under its plain names, and the rest as an adapter.

    Where a module was trained as a copy, the base has the original and the adapter the copy, so
    that a merge unties a head from its embedding as it does with any other base.
    """
    stored = adapter.checkpoint.tensors
    own = [
        r for r in adapter.replacements if r.rows is None and stored.get(r.tensor.name) is r.tensor
    ]
    weights = {r.parameter: r.original or r.tensor for r in own}
    weights |= _tied_originals(_plain(adapter.checkpoint, own, weights), own)
    in_base = {r for r in own if weights[r.parameter] is r.tensor}
    rest = replace(
        adapter,
        replacements=tuple(r for r in adapter.replacements if r not in in_base),
        training=replace(adapter.training, base=None),
    )
    return decoded(_plain(adapter.checkpoint, own, weights)), rest


def _plain(checkpoint: Checkpoint, own: list[Replacement], weights: dict[str, LazyTensor]) -> Model:
    names = {replacement.tensor.name: replacement.parameter for replacement in own}
    shards = tuple(
        replace(
            shard,
            name=_LOADABLE_NAMES.get(shard.name, shard.name),
            tensors={
                name: replace(weights[name], name=name)
                for name in map(names.get, shard.tensors)
                if name
            },
        )
        for shard in checkpoint.shards
    )
    return model_of(replace(checkpoint, shards=tuple(shard for shard in shards if shard.tensors)))


def _tied_originals(model: Model, own: list[Replacement]) -> dict[str, LazyTensor]:
    """Finds the original of a tied table that was copied, which safetensors stores only once."""
    tie = find_tie(model, model.architecture) if model.setting("tie_word_embeddings") else None
    if not tie:
        return {}
    copies = {r.parameter for r in own if not (r.in_place or r.is_incidental or r.original)}
    originals = [model.weights[n] for n in tie.names if n in model.weights and n not in copies]
    return dict.fromkeys(copies.intersection(tie.names), (*originals, tie.embedding)[0])
