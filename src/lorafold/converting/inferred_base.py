"""Infers as much of a base as an adapter's own names and shapes show, for when none is given."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lorafold.adapters.adapter import Adapter, Module, Orientation
from lorafold.adapters.families import detect_layout
from lorafold.adapters.packings import FusedPacking
from lorafold.architectures.core.detection import DetectedLayout
from lorafold.architectures.core.layer_kinds import (
    is_token_embedding,
    may_be_embedding,
)
from lorafold.architectures.core.qkv_order import unmarked
from lorafold.errors import UnsupportedError
from lorafold.matching.mismatches import kernel_of
from lorafold.matching.packed import may_be_convolution
from lorafold.methods.dense import DenseUpdate
from lorafold.models.model import Model
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.dtypes import FLOAT32
from lorafold.storage.shards import Shard
from lorafold.storage.tensors import LazyTensor, MetaTensor


def infer_base_shapes(adapters: Sequence[Adapter], reduces: bool) -> Model:
    """Returns a model that has the names and shapes of the adapted weights, but no values.

    `reduces` says whether ranks will be lowered, for which a flattened kernel has to be known.
    """
    tensors: dict[str, LazyTensor] = {}
    for adapter in adapters:
        detected = detect_layout(adapter)
        shapes = {r.parameter: (r.tensor.dtype, r.tensor.shape) for r in adapter.replacements}
        for module in adapter.modules:
            shapes[module.parameter] = FLOAT32, _shape(module, adapter, detected, reduces)
        for parameter, (dtype, shape) in shapes.items():
            name = unmarked(parameter)[0]  # so that interleaved rows are restacked on the way
            tensors.setdefault(name, MetaTensor(dtype, shape, name, adapter.label))
    return Model(Checkpoint(adapters[0].label, (Shard("", tensors),)), {})


class BaseRequiredError(UnsupportedError):
    """The job could go on with a base."""


def base_required(label: str, cause: str) -> BaseRequiredError:
    """Returns the error for something that only `--base` could settle."""
    return BaseRequiredError(f"{label}: {cause}; pass the model that it is for as --base")


def _shape(
    module: Module, adapter: Adapter, detected: DetectedLayout, reduces: bool
) -> tuple[int, ...]:
    update, (outs, ins), label = module.update, module.update.shape, adapter.label
    if isinstance(update, DenseUpdate):
        return update.values.stored.shape
    if isinstance(module.packing, FusedPacking):
        if not module.packing.height:
            raise base_required(label, f"the files do not say which rows {module.name} changes")
        return module.packing.height, ins
    is_doubtful = module.orientation is Orientation.DOUBTFUL
    if module.orientation is Orientation.TRANSPOSED or (
        is_doubtful and is_token_embedding(module.parameter)
    ):
        return ins, outs
    if may_be_convolution(module) or (is_doubtful and may_be_embedding(module.name)):
        raise base_required(label, f"the files do not say what type of layer {module.name} is")
    kernel = kernel_of(module, detected) if reduces else update.kernel
    return outs, ins // math.prod(kernel), *kernel
