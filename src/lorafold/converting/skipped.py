"""Measures how much of an adapter's update `--only` and `--skip` leave out."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence

from lorafold.adapters.adapter import Adapter, Module, Replacement
from lorafold.architectures.core.blocks import BlockOrder
from lorafold.deferred import torch
from lorafold.errors import InputError
from lorafold.linalg.factored import Factors
from lorafold.linalg.precision import Precision
from lorafold.matching.adapters import bind_to_base
from lorafold.matching.names import WeightIndex
from lorafold.matching.schedules import Schedule
from lorafold.merging.base_weights import squared_effects
from lorafold.methods.updates import LowRankUpdate
from lorafold.models.model import Model


def skipped_squared_norm(
    weighted: Sequence[tuple[Adapter, float]],
    skipped: Collection[str],
    schedule: Schedule,
    base: Model | None,
) -> float:
    """Returns the squared norm of the updates and whole tensors that have the `skipped` names.

    A whole tensor counts with its difference from the base's, or in full where that is unknown.
    """
    if not skipped:
        return 0.0
    adapters = [adapter for adapter, _ in weighted]
    base, adapters = bind_to_base(base, adapters) if base else (None, adapters)
    squares: list[float] = []
    for adapter, (_, strength) in zip(adapters, weighted, strict=True):
        own = _module_squares(adapter, set(skipped), schedule.of(adapter), base)
        squares += (strength**2 * s for s in own)
        wholes = (r for r in adapter.replacements if r.parameter in skipped and not r.frozen)
        squares += (_squared_change(replacement, base) for replacement in wholes)
    return math.fsum(squares)


def squared_norm(module: Module) -> float:
    """Returns the squared norm of a module's unscaled update, or 0 if it is not finite."""
    update, precision = module.update, Precision()
    try:
        if isinstance(update, LowRankUpdate):
            pairs = module.packing.split(Factors(*update.all_factors(precision)))
            return sum(pair.squared_norm for pair in pairs)
        return float(update.to_dense(precision).norm()) ** 2
    except InputError:  # which may be the very reason to skip it
        return 0.0


def _module_squares(
    adapter: Adapter, names: set[str], schedule: Schedule, base: Model | None
) -> Iterator[float]:
    effects = squared_effects(base, adapter, names) if base else {}
    blocks = BlockOrder(module.parameter for module in adapter.modules)
    for module in (module for module in adapter.modules if module.name in names):
        depth, scale = blocks.depth(module.parameter), module.scale
        value = 1 / (scale.divisor or 1) if scale.value is None else scale.value
        if schedule.alpha and scale.divisor:
            value = schedule.alpha.at(depth) / scale.divisor
        square = effects.get(module.name) or squared_norm(module)
        yield (value * schedule.strength_at(depth)) ** 2 * square


def _squared_change(replacement: Replacement, base: Model | None) -> float:
    tensor = replacement.tensor
    if not tensor.dtype.is_float:
        return 0.0
    name = WeightIndex(base.weights, base.label).name(replacement.parameter) if base else None
    old = base.weights[name] if base and name and replacement.rows is None else None
    shared = min(old.count, tensor.count) if old and old.shape[1:] == tensor.shape[1:] else 0
    norms = [float(chunk.double().norm()) for chunk in tensor.chunks(range(shared, tensor.count))]
    if old and shared:
        pairs = zip(tensor.chunks(range(shared)), old.chunks(range(shared)), strict=True)
        norms += [float(torch.dist(ours.double(), theirs.double())) for ours, theirs in pairs]
    return math.fsum(norm**2 for norm in norms if math.isfinite(norm))
