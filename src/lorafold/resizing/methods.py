"""The ways to bring a pair down to a rank, and one module's reduction with what it cost."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.adapters.adapter import Magnitude
from lorafold.deferred import torch
from lorafold.errors import UsageError
from lorafold.linalg import projections
from lorafold.linalg.factored import Pair
from lorafold.methods.dora import Alignment
from lorafold.quantisation.rounding import narrowed, seeded
from lorafold.resizing.modules import Subject
from lorafold.resizing.plans import Slot

_DENSITY = 0.1


@dataclass(frozen=True)
class Method:
    name: str = "svd"
    density: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.name not in ("svd", "gaussian", "sparse"):
            raise UsageError(f"--method is svd, gaussian or sparse, not {self.name!r}")
        if self.density is not None and (self.name != "sparse" or not 0 < self.density <= 1):
            raise UsageError("--density belongs to --method sparse, and is above 0 and at most 1")

    @property
    def is_random(self) -> bool:
        return self.name != "svd"

    def lowered(self, subject: Subject, pair: Pair, index: int, rank: int) -> Pair:
        if rank >= pair.rank:
            return pair
        if not self.is_random:
            return subject.truncated(pair, index, rank)
        generator = seeded(self.seed, subject.module.name, index)
        if self.name == "gaussian":
            matrix = projections.gaussian(rank, pair.rank, generator)
        else:
            matrix = projections.sparse(rank, pair.rank, self.density or _DENSITY, generator)
        matrix = matrix.to(pair.up)
        return Pair(pair.up @ matrix.T, matrix @ pair.down)


@dataclass(frozen=True)
class Reduction:
    tensors: dict[str, torch.Tensor]  # by key; none if the stored ones stay
    squared_norm: float  # of the old update, scaled
    squared_error: float  # of the tensors as they will be stored


def reduce(subject: Subject, slot: Slot, method: Method) -> Reduction:
    module, packing = subject.module, subject.module.packing
    weight = subject.base() if subject.base else None
    needs_all = method.is_random or module.magnitude
    old, rest = subject.leading(weight, subject.side if needs_all else slot.kept, method.seed)
    new, tensors = old, {}
    if slot.specs:
        tensors = _lowered(old, subject, slot, method)
        up, down = subject.as_stored(
            *(subject.arithmetic.take(t).flatten(1) for t in tensors.values())
        )
        new = [pair.times(1 / (slot.gain or 1)) for pair in packing.split(Pair(up, down))]
    if module.magnitude and weight is not None:
        pairs = old[0].times(subject.scale), new[0].times(subject.scale)
        return _with_magnitudes(tensors, module.magnitude, subject, slot, weight, pairs)
    error = rest + sum(a.squared_distance(b) for a, b in zip(old, new, strict=True) if a is not b)
    norm = rest + sum(pair.squared_norm for pair in old)
    return Reduction(tensors, subject.scale**2 * norm, subject.scale**2 * error)


def _lowered(
    pairs: list[Pair], subject: Subject, slot: Slot, method: Method
) -> dict[str, torch.Tensor]:
    packing = subject.module.packing
    kept, rank = slot.kept * packing.width, slot.rank * packing.width
    lowered = (method.lowered(subject, pair, index, kept) for index, pair in enumerate(pairs))
    whole = packing.join([pair.times(slot.gain).padded(rank) for pair in lowered])
    return {
        key: narrowed(factor, spec.dtype, key).view(spec.shape)
        for (key, spec), factor in zip(
            slot.specs.items(), subject.as_stored(whole.up, whole.down), strict=True
        )
    }


def _with_magnitudes(
    tensors: dict[str, torch.Tensor],
    magnitude: Magnitude,
    subject: Subject,
    slot: Slot,
    weight: torch.Tensor,
    pairs: tuple[Pair, Pair],
) -> Reduction:
    alignment = Alignment.of(weight, *pairs, magnitude.axis, magnitude.group)
    stored = magnitude.values.stored
    old = magnitude.values.load(subject.arithmetic).flatten().double()
    if not tensors:
        return Reduction({}, alignment.squared_update(old), 0.0)
    new = narrowed(alignment.refitted(old), slot.dtype or stored.dtype, stored.name)
    error = alignment.squared_error(old, new.to(old))
    tensors = tensors | {stored.name: new.view(stored.shape)}
    return Reduction(tensors, alignment.squared_update(old), error)
