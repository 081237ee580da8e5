"""Takes parts out of an adapter, or exchanges its tensors, and leaves it in its own dialect."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from lorafold.adapters.adapter import Adapter, Module, Replacement
from lorafold.storage.tensors import LazyTensor


def without_parts(
    adapter: Adapter,
    modules: Collection[Module] = (),
    replacements: Collection[Replacement] = (),
    bundled: Collection[str] = (),
) -> Adapter:
    """Returns the adapter without those modules, whole tensors and bundled embeddings."""
    kept = tuple(module for module in adapter.modules if module not in modules)
    gone = {tensor.name for module in modules for tensor in module.tensors.values()}
    gone -= {tensor.name for module in kept for tensor in module.tensors.values()}
    gone |= {replacement.tensor.name for replacement in replacements} | set(bundled)
    return replace(
        with_tensors(adapter, dict.fromkeys(gone)),
        modules=kept,
        replacements=tuple(own for own in adapter.replacements if own not in replacements),
        bundled=tuple(key for key in adapter.bundled if key not in gone),
    )


def with_tensors(adapter: Adapter, changes: Mapping[str, LazyTensor | None]) -> Adapter:
    """Returns the adapter with other tensors in its files. None removes a key."""
    checkpoint = adapter.checkpoint
    added = {key: tensor for key, tensor in changes.items() if key not in checkpoint.tensors}
    shards = []
    for shard in checkpoint.shards:
        tensors = {key: changes.get(key, old) for key, old in shard.tensors.items()} | added
        shards.append(replace(shard, tensors={k: t for k, t in tensors.items() if t is not None}))
        added = {}
    return replace(adapter, checkpoint=replace(checkpoint, shards=tuple(shards)))


def is_in_own_file(replacement: Replacement, adapter: Adapter) -> bool:
    """Says whether a whole tensor lies in the adapter's weights, and not in a file beside them."""
    return not any(
        replacement.tensor.origin == tensor.origin
        for beside in adapter.base_weights
        for tensor in beside.tensors.values()
    )
