"""Gives LoHa and LoKr modules the keys of the plain pairs that they will become."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from lorafold.adapters.adapter import Adapter, Module
from lorafold.adapters.families import detect_layout
from lorafold.adapters.weight_updates import common_dtype
from lorafold.deferred import torch
from lorafold.dialects.single_file.header import as_plain
from lorafold.matching.mismatches import kernel_of
from lorafold.methods.kinds import BESIDE_ANY_KIND, WIDE_KINDS
from lorafold.storage.sources import in_memory
from lorafold.storage.tensors import LazyTensor, MetaTensor


def with_pairs(adapter: Adapter, kernels: Mapping[Module, tuple[int, ...]]) -> Adapter:
    """`kernels` are those that a base shows. The modules stay in their order."""
    wide = [module for module in adapter.modules if module.update.kind in WIDE_KINDS]
    if not wide:
        return adapter
    detected, tensors, modules = detect_layout(adapter), dict(adapter.checkpoint.tensors), {}
    for module in wide:
        kernel = kernels[module] if module in kernels else kernel_of(module, detected)
        halves = [
            tensors.pop(t.name) for r, t in module.tensors.items() if r not in BESIDE_ANY_KIND
        ]
        dtype, (outs, ins) = common_dtype(half.dtype for half in halves), module.update.shape
        shapes = {
            "down": (1, ins // math.prod(kernel), *kernel),
            "up": (outs, 1, *[1] * len(kernel)),
        }
        own: dict[str, LazyTensor] = {
            role: MetaTensor(dtype, shape, f"{module.name}.lora_{role}.weight", module.origin)
            for role, shape in shapes.items()
        }
        own["alpha"] = in_memory(f"{module.name}.alpha", torch.tensor(1.0, dtype=torch.float32))
        own |= {role: t for role, t in module.tensors.items() if role in BESIDE_ANY_KIND}
        tensors |= {tensor.name: tensor for tensor in own.values()}
        modules[module] = replace(module, tensors=own)
    checkpoint = adapter.checkpoint
    shard = replace(checkpoint.shards[0], tensors=tensors, metadata=as_plain(checkpoint.metadata))
    return replace(
        adapter,
        checkpoint=replace(checkpoint, shards=(shard,), index_name=None),
        modules=tuple(modules.get(module, module) for module in adapter.modules),
    )
