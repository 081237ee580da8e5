"""Defines a template, and helps to make one up from tensors that hold only zeros."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lorafold.deferred import torch
from lorafold.merging.planning import MergePlan
from lorafold.merging.recipes import Recipe
from lorafold.models.decoding import decoded
from lorafold.models.model import QUANTISATION, Model, updated
from lorafold.quantisation.base import QuantisedWeight
from lorafold.quantisation.schemes import refuse_quantised
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.dtypes import DTYPES, DType
from lorafold.storage.tensors import CHUNK_ELEMENTS, LazyTensor

Parts = dict[str, LazyTensor]  # the stored tensors that take the place of one weight, by key


@dataclass(frozen=True)
class Template:
    """A made-up model with the keys, types and settings of an output, and none of its values."""

    model: Model
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class ZeroTensor(LazyTensor):
    """A tensor of zeros, which takes no memory until it is read."""

    @property
    def identity(self) -> Hashable:
        return self.name, self.dtype, self.shape

    def chunks(self, elements: range, step: int = CHUNK_ELEMENTS) -> Iterator[torch.Tensor]:
        zeros = torch.zeros(min(step, len(elements)), dtype=self.dtype.native)
        for start in elements[::step]:
            yield zeros[: elements.stop - start]


def zeros(origin: str, specs: Mapping[str, tuple[str, tuple[int, ...]]]) -> Parts:
    """Returns tensors of zeros, given the name of the type and the shape for each key."""
    return {k: ZeroTensor(DTYPES[dtype], shape, k, origin) for k, (dtype, shape) in specs.items()}


def plain_dtype(name: str, plan: MergePlan) -> DType:
    """Returns the type in which a tensor of a plan is written if it is not quantised."""
    recipe = plan.recipes[name]
    weight = plan.model.weights.get(name, recipe.source)
    return weight.plain_dtype if isinstance(weight, QuantisedWeight) else recipe.spec.dtype


def usual_dtype(plan: MergePlan) -> DType:
    """Returns the float type that most of a plan's values have if they are not quantised."""
    sizes = Counter[DType]()
    for name, recipe in plan.recipes.items():
        if (dtype := plain_dtype(name, plan)).holds_weights:
            sizes[dtype] += recipe.spec.count
    return max(sizes, key=sizes.__getitem__)


def with_parts(checkpoint: Checkpoint, parts: Mapping[str, Parts]) -> Checkpoint:
    """Returns a checkpoint in which each tensor gives its shard and place to its parts.

    A tensor that `parts` does not name is left out, and the parts of a new name come last.
    """
    names = [list(shard.tensors) for shard in checkpoint.shards]
    names[-1] += [name for name in parts if name not in checkpoint.tensors]
    shards = tuple(
        replace(shard, tensors={k: t for name in own for k, t in parts.get(name, {}).items()})
        for shard, own in zip(checkpoint.shards, names, strict=True)
    )
    return replace(checkpoint, shards=shards)


def made_up(
    plan: MergePlan, packed: Mapping[str, Parts], settings: Mapping[str, Any] | None = None
) -> Model:
    """Returns a model like a plan's result, in which some weights are stored as `packed` says.

    `settings` become its `quantization_config`. The codecs find its weights as in any other model.
    """
    base = plan.model

    def plain(name: str, recipe: Recipe) -> Parts:
        return {name: ZeroTensor(plain_dtype(name, plan), recipe.spec.shape, name, base.label)}

    parts = {name: plain(name, recipe) for name, recipe in plan.recipes.items()} | dict(packed)
    checkpoint = with_parts(base.checkpoint, parts)
    shards = tuple(
        replace(s, metadata={k: v for k, v in s.metadata.items() if "quant" not in k.lower()})
        for s in checkpoint.shards
    )
    config = updated(base.config, plan.config_changes)
    config |= {QUANTISATION: settings} if settings else {}
    model = decoded(Model(replace(checkpoint, shards=shards), config))
    refuse_quantised(model)
    return model
