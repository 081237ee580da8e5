"""As much of a base as an adapter's own names and shapes show, for when none is given."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lorafold.adapters.adapter import Adapter, Module, Orientation
from lorafold.adapters.families import survey_of
from lorafold.adapters.packings import Fused
from lorafold.architectures.core.detection import Survey
from lorafold.architectures.core.qkv_order import unmarked
from lorafold.errors import UnsupportedError
from lorafold.matching.mismatches import kernel_of
from lorafold.matching.packed import may_be_convolution
from lorafold.methods.dense import Dense
from lorafold.models.model import Model
from lorafold.models.ties import TABLE
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.dtypes import FLOAT32
from lorafold.storage.shards import Shard
from lorafold.storage.tensors import Blank, Stored


def stand_in(adapters: Sequence[Adapter], reduces: bool) -> Model:
    tensors: dict[str, Stored] = {}
    for adapter in adapters:
        survey = survey_of(adapter)
        shapes = {r.parameter: (r.tensor.dtype, r.tensor.shape) for r in adapter.replacements}
        for module in adapter.modules:
            shapes[module.parameter] = FLOAT32, _shape(module, adapter, survey, reduces)
        for parameter, (dtype, shape) in shapes.items():
            name = unmarked(parameter)[0]  # so that interleaved rows are restacked on the way
            tensors.setdefault(name, Blank(dtype, shape, name, adapter.label))
    return Model(Checkpoint(adapters[0].label, (Shard("", tensors),)), {})


def base_required(label: str, cause: str) -> UnsupportedError:
    return UnsupportedError(f"{label}: {cause}; pass the model that it is for as --base")


def _shape(module: Module, adapter: Adapter, survey: Survey, reduces: bool) -> tuple[int, ...]:
    update, (outs, ins), label = module.update, module.update.shape, adapter.label
    if isinstance(update, Dense):
        return update.values.stored.shape
    if isinstance(module.packing, Fused):
        if not module.packing.height:
            raise base_required(label, f"the files do not say which rows {module.name} changes")
        return module.packing.height, ins
    is_doubtful = module.orientation is Orientation.DOUBTFUL
    if module.orientation is Orientation.TRANSPOSED or (
        is_doubtful and TABLE.search(module.parameter)
    ):
        return ins, outs
    if may_be_convolution(module) or (is_doubtful and "emb" in module.name.rpartition(".")[2]):
        raise base_required(label, f"the files do not say what type of layer {module.name} is")
    kernel = kernel_of(module, survey) if reduces else update.kernel
    return outs, ins // math.prod(kernel), *kernel
