"""Gives modules such as LoHa's the keys of the LoRA pairs that resizing makes of them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from lorafold.adapters.adapter import Adapter, Module
from lorafold.adapters.families import detect_layout
from lorafold.adapters.metadata import as_plain_lora
from lorafold.adapters.packings import Packing
from lorafold.adapters.weight_updates import common_dtype
from lorafold.deferred import torch
from lorafold.matching.mismatches import kernel_of
from lorafold.methods.method import SHARED_ROLES
from lorafold.methods.updates import NoUpdate
from lorafold.storage.sources import in_memory
from lorafold.storage.tensors import LazyTensor, MetaTensor


def as_lora_pairs(adapter: Adapter, kernels: Mapping[Module, tuple[int, ...]]) -> Adapter:
    """Returns a single-file adapter with placeholder factors for its additive methods.

    `kernels` are those that a base shows. The modules keep their updates and their order.
    """
    wide = [module for module in adapter.modules if becomes_a_pair(module, adapter)]
    if not wide:
        return adapter
    detected, tensors, modules = detect_layout(adapter), dict(adapter.checkpoint.tensors), {}
    for module in wide:
        kernel = kernels[module] if module in kernels else kernel_of(module, detected)
        halves = [tensors.pop(t.name) for r, t in module.tensors.items() if r not in SHARED_ROLES]
        dtype, (outs, ins) = common_dtype(half.dtype for half in halves), module.update.shape
        shapes = Packing().factor_shapes((outs, ins // math.prod(kernel), *kernel), rank=1)
        own: dict[str, LazyTensor] = {
            role: MetaTensor(dtype, shape, f"{module.name}.lora_{role}.weight", module.origin)
            for role, shape in shapes.items()
        }
        own["alpha"] = in_memory(f"{module.name}.alpha", torch.tensor(1.0, dtype=torch.float32))
        own |= {role: t for role, t in module.tensors.items() if role in SHARED_ROLES}
        tensors |= {tensor.name: tensor for tensor in own.values()}
        modules[module] = replace(module, tensors=own)
    checkpoint = adapter.checkpoint
    shard = replace(
        checkpoint.shards[0], tensors=tensors, metadata=as_plain_lora(checkpoint.metadata)
    )
    return replace(
        adapter,
        checkpoint=replace(checkpoint, shards=(shard,), index_name=None),
        modules=tuple(modules.get(module, module) for module in adapter.modules),
    )


def becomes_a_pair(module: Module, adapter: Adapter) -> bool:
    """Says whether `as_lora_pairs` gives that module of an adapter placeholder factors."""
    is_additive = module.is_of_other_method and not isinstance(module.update, NoUpdate)
    return is_additive and bool(adapter.dialect_of_name)
