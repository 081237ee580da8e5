"""Computes one module's factors at a lower rank, and measures what that loses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.errors import UsageError
from lorafold.linalg import projections
from lorafold.linalg.factored import Factors
from lorafold.methods.dora import Dora, DoraRefit
from lorafold.quantisation.rounding import cast_checked, seeded
from lorafold.resizing.analyses import ModuleAnalysis
from lorafold.resizing.modules import ResizeModule
from lorafold.resizing.plans import ModulePlan
from lorafold.storage.sources import in_memory
from lorafold.storage.tensors import LazyTensor

_DENSITY = 0.1


@dataclass(frozen=True)
class ResizeMethod:
    """The way to lower a rank that `--method` names: the SVD, or a random projection."""

    name: str = "svd"
    density: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.name not in ("svd", "gaussian", "sparse"):
            raise UsageError(f"--method is svd, gaussian or sparse, not {self.name!r}")
        if self.density is not None and (self.name != "sparse" or not 0 < self.density <= 1):
            raise UsageError(
                "--density belongs to --method sparse, and must be above 0 and at most 1"
            )

    @property
    def is_random(self) -> bool:
        """Whether it is a random projection, whose result depends on the seed."""
        return self.name != "svd"

    def lowered(self, resizable: ResizeModule, pair: Factors, index: int, rank: int) -> Factors:
        """Returns pair number `index` of a module at no more than that rank."""
        if rank >= pair.rank:
            return pair
        if not self.is_random:
            return pair.truncated(rank)
        generator = seeded(self.seed, resizable.module.name, index)
        if self.name == "gaussian":
            matrix = projections.gaussian(rank, pair.rank, generator)
        else:
            matrix = projections.sparse(rank, pair.rank, self.density or _DENSITY, generator)
        matrix = matrix.to(pair.up)
        return Factors(pair.up @ matrix.T, matrix @ pair.down)


@dataclass(frozen=True)
class ResizedFactors:
    """The new tensors of one module, with the size of its update and of its error."""

    tensors: dict[str, LazyTensor]  # by key; none if the stored ones stay
    squared_norm: float  # of the old update, scaled
    squared_error: float  # of the tensors as they will be stored

    @staticmethod
    def of(values: Mapping[str, torch.Tensor], norm: float, error: float) -> ResizedFactors:
        """Returns the result for tensors in memory, with its squared norm and squared error."""
        return ResizedFactors(
            {key: in_memory(key, own) for key, own in values.items()}, norm, error
        )


def reduce(
    resizable: ResizeModule,
    module_plan: ModulePlan,
    method: ResizeMethod,
    analysis: ModuleAnalysis | None = None,
) -> ResizedFactors:
    """Computes a module's new factors as its plan says, and measures their error as stored."""
    module, packing = resizable.module, resizable.module.packing
    weight = resizable.base() if resizable.base else None
    needs_all = method.is_random or module.dora
    if analysis and analysis.mixes:
        old, rest = analysis.decomposed(resizable.pairs(weight)), 0.0
    else:
        rank = resizable.max_rank if needs_all else module_plan.kept
        old, rest = resizable.leading(weight, rank, method.seed)
    new, tensors = old, {}
    if module_plan.specs:
        tensors = _lowered(old, resizable, module_plan, method)
        up, down = resizable.as_stored(
            *(resizable.precision.take(t).flatten(1) for t in tensors.values())
        )
        stored = packing.split(packing.from_stored(up, down))
        new = [pair.times(1 / (module_plan.gain or 1)) for pair in stored]
    if module.dora and weight is not None:
        pairs = old[0].times(resizable.scale), new[0].times(resizable.scale)
        return _with_magnitudes(tensors, module.dora, resizable, module_plan, weight, pairs)
    error = rest + sum(a.squared_distance(b) for a, b in zip(old, new, strict=True) if a is not b)
    norm = rest + sum(pair.squared_norm for pair in old)
    return ResizedFactors.of(tensors, resizable.scale**2 * norm, resizable.scale**2 * error)


def _lowered(
    pairs: list[Factors], resizable: ResizeModule, module_plan: ModulePlan, method: ResizeMethod
) -> dict[str, torch.Tensor]:
    packing = resizable.module.packing
    kept, rank = module_plan.kept * packing.width, module_plan.rank * packing.width
    lowered = (method.lowered(resizable, pair, index, kept) for index, pair in enumerate(pairs))
    whole = packing.join([pair.times(module_plan.gain).padded(rank) for pair in lowered])
    return {
        key: cast_checked(factor, spec.dtype, key).view(spec.shape)
        for (key, spec), factor in zip(
            module_plan.specs.items(), resizable.as_stored(*packing.to_stored(whole)), strict=True
        )
    }


def _with_magnitudes(
    tensors: dict[str, torch.Tensor],
    dora: Dora,
    resizable: ResizeModule,
    module_plan: ModulePlan,
    weight: torch.Tensor,
    pairs: tuple[Factors, Factors],
) -> ResizedFactors:
    refit = DoraRefit.of(weight, *pairs, dora.axis, dora.group)
    stored = dora.magnitudes.stored
    old = dora.magnitudes.load(resizable.precision).flatten().double()
    if not tensors:
        return ResizedFactors({}, refit.squared_update(old), 0.0)
    new = cast_checked(refit.refitted(old), module_plan.dtype or stored.dtype, stored.name)
    error = refit.squared_error(old, new.to(old))
    tensors = tensors | {stored.name: new.view(stored.shape)}
    return ResizedFactors.of(tensors, refit.squared_update(old), error)
