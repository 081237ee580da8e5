"""Presents a GGUF language model with the names, orders and values that transformers gives it.

Adapters are matched on this view as on any other model. A merge then moves its edits to the stored
tensors, so that nothing is reordered and then ordered back.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace

from lorafold.architectures.core import llama_cpp
from lorafold.architectures.core.gguf_layouts import GgufLayout, chained
from lorafold.architectures.core.gguf_mappings import GgufMapping, GgufPart
from lorafold.architectures.core.gguf_sources import ValueChange
from lorafold.deferred import torch
from lorafold.models.model import Model
from lorafold.placement import IndexMap, Placement, as_slice
from lorafold.quantisation.base import QuantisedWeight
from lorafold.quantisation.unexplained import UnexplainedWeight
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.dtypes import FLOAT32
from lorafold.storage.tensors import CHUNK_ELEMENTS, FileTensor, LazyTensor

_BATCH_ELEMENTS = 2**22  # even a few rows may lie all over a tensor, so many are gathered at once


@dataclass(frozen=True, eq=False, kw_only=True)
class AssembledTensor(LazyTensor):
    """A parameter of transformers that is put together from the tensors of a GGUF file."""

    matrix: tuple[int, int]  # its shape as a matrix, or that of one expert if it is a stack
    placements: tuple[Placement, ...]  # from that matrix to the stored tensors
    stored: Mapping[str, LazyTensor]  # those tensors, decoded, by their keys
    values: ValueChange | None  # that the converter made

    @property
    def anchor(self) -> FileTensor | None:
        return self.stored[self.placements[0].target].anchor

    @property
    def identity(self) -> Hashable:
        return self.placements, *(tensor.identity for tensor in self.stored.values())

    def chunks(self, elements: range, step: int = CHUNK_ELEMENTS) -> Iterator[torch.Tensor]:
        (height, width), batch = self.matrix, step * max(1, _BATCH_ELEMENTS // step)
        for start in elements[::batch]:
            stop = min(start + batch, elements.stop)
            first, last = start // width, -(-stop // width)
            rows = torch.empty(last - first, width, dtype=self.dtype.native)
            for expert in range(first // height, -(-last // height)):
                low, high = max(first, expert * height), min(last, (expert + 1) * height)
                wanted = IndexMap.of(high - low, low - first, low - expert * height)
                for placement in self.placements:
                    self._gather(rows, wanted, placement, placement.expert or expert)
            rows = self.values.undone(rows) if self.values else rows
            yield from rows.view(-1)[start - first * width : stop - first * width].split(step)

    def _gather(self, out: torch.Tensor, wanted: IndexMap, own: Placement, expert: int) -> None:
        """Copies what one placement holds of some rows. `wanted` leads from `out` to those rows."""
        if not (rows := chained((wanted,), own.rows)):
            return
        height, width = own.shape
        runs = [run.target for run in (own.columns if own.transposed else rows)]
        low, high = min(run[0] for run in runs), max(run[-1] for run in runs) + 1
        span = range((expert * height + low) * width, (expert * height + high) * width)
        (flat,) = self.stored[own.target].chunks(span, len(span))
        for across in rows:
            for along in own.columns:
                first, second = (along, across) if own.transposed else (across, along)
                taken = slice(first.target.start - low, first.target.stop - low, first.target.step)
                block = flat.view(-1, width)[taken, as_slice(second.target)]
                out[as_slice(across.source), as_slice(along.source)] = (
                    block.T if own.transposed else block
                )


def mapping_of(stored: Checkpoint) -> GgufMapping | None:
    """Returns the mapping by which a file's weights are transformers', if there is one."""
    if llama_cpp.is_rotated(stored):
        return None
    return llama_cpp.gguf_mapping_named(stored.gguf_field("general.architecture"), stored.tensors)


def scales_of_their_own(stored: Checkpoint) -> set[str]:
    """Returns the `.scale` keys that are parameters, and no part of the weight beside them.

    In a file with NVFP4 weights the converter may have folded them into that type's scales.
    """
    mapping = mapping_of(stored)
    if not mapping or any(tensor.dtype.name == "NVFP4" for tensor in stored.tensors.values()):
        return set()
    return {key for key in stored.tensors if key.endswith(".scale") and mapping.sources(key)}


def as_in_transformers(decoded: Checkpoint, stored: Checkpoint) -> Model:
    """Returns a GGUF file as transformers' model, or as it is if its architecture is not mapped.

    `decoded` has the stored tensors as plain weights. Those that are not mapped keep their keys.
    """
    weights, config, layout = decoded.tensors, {}, None
    gguf_tensors = weights
    if mapping := mapping_of(stored):
        config, own_scales = llama_cpp.config_of(stored, mapping), scales_of_their_own(stored)
        gguf_tensors = weights = {
            key: _unless_folded(weight, mapping) for key, weight in weights.items()
        }
        shapes = {
            key: weight.shape
            for key, weight in weights.items()
            if key in own_scales or not key.endswith(".scale")
        }
        layout = GgufLayout.of(mapping, shapes, config)
        view: dict[str, LazyTensor] = {}
        for key, weight in weights.items():
            names = [part.source.name for part in layout.by_key.get(key, ())]
            view |= {n: _parameter(layout.by_parameter[n], weights) for n in names if n not in view}
            view |= {} if names else {key: weight}
        weights = view
    checkpoint = replace(decoded, shards=(replace(decoded.shards[0], tensors=weights),))
    return Model(
        checkpoint,
        config,
        stored=Model(stored, {}),
        gguf_layout=layout,
        gguf_tensors=gguf_tensors,
    )


def _unless_folded(weight: LazyTensor, mapping: GgufMapping) -> LazyTensor:
    """Guards an NVFP4 weight whose `.scale` the converter has multiplied by another parameter.

    The file no longer tells the two apart, so the size of an update to the weight is not known.
    """
    if isinstance(weight, QuantisedWeight):
        for key in list(weight.parts)[1:]:
            if mapping.sources(key):
                return UnexplainedWeight.of(weight.parts, weight.shape, f"beside {key}")
    return weight


def _parameter(parts: list[GgufPart], weights: Mapping[str, LazyTensor]) -> LazyTensor:
    first, stored = parts[0], {part.key: weights[part.key] for part in parts}
    name, weight, values = first.source.name, stored[first.key], first.source.values
    if first.is_whole and len(parts) == 1 and first.shape == weight.shape:
        return replace(weight, name=name)
    is_alike = not values and all(tensor.dtype == weight.dtype for tensor in stored.values())
    return AssembledTensor(
        weight.dtype if is_alike else FLOAT32,
        first.shape,
        name,
        weight.origin,
        matrix=first.matrix,
        placements=tuple(placement for part in parts for placement in part.placements),
        stored=stored,
        values=values,
    )
