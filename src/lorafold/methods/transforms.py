"""How an adapter module maps a weight W to a new weight W′.

Most methods add an update, which is `Addition`. A method whose effect depends on W is another
`Transform`, and `WeightFunction` is the short way to write one.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Protocol

from lorafold.deferred import torch
from lorafold.linalg.precision import Precision
from lorafold.methods.updates import FullRankUpdate, Update, dense_adder
from lorafold.placement import Patch, Placement, Window, as_slice

# Changes a patch of W in place to W + strength · (W′ − W), given the patch and the strength.
PatchStep = Callable[[Patch, float], None]
# Loads what one window of the weight needs, and returns the step for the patches in that window.
WindowLoader = Callable[[Window], PatchStep]
WeightLoader = Callable[[], "torch.Tensor"]  # returns the whole of a base's weight, as (out, in)


class BaseWeight(Protocol):
    """The weight that a module changes in a merge, which may lie in several stored tensors."""

    def original(self, precision: Precision) -> torch.Tensor:
        """Returns the whole weight as (out, in), before the update of any adapter."""

    def current(self, precision: Precision) -> torch.Tensor:
        """Returns the whole weight as (out, in), as the adapters before this one have left it."""

    def patches(self, precision: Precision) -> Iterator[tuple[Window, Patch]]:
        """Yields the current weight tile by tile. Each patch is valid until the next is taken."""


@dataclass(frozen=True)
class Operands:
    """What a transform works on in a merge: the module's update and scale, and its weight."""

    update: Update
    scale: float
    base: BaseWeight
    placement: Placement  # of the part of the weight that is being changed

    def has_whole_slices(self, axis: int) -> bool:
        """Says whether every tile holds whole rows (axis 0) or whole columns (axis 1) of W."""
        placement = self.placement
        across = placement.rows if placement.transposed else placement.columns
        is_uncut = [len(indices.source) for indices in across] == [self.update.shape[1 - axis]]
        return is_uncut and (axis == 0) != placement.transposed


class Transform(ABC):
    """The formula by which a module turns its weight W into W′, given its update and scale."""

    needs_base: ClassVar[bool] = True  # whether W′ − W depends on W

    @property
    @abstractmethod
    def kinds(self) -> tuple[str, ...]:
        """The names by which reports call this transform, and any that it wraps."""

    @abstractmethod
    def needs_whole_weight(self, operands: Operands) -> bool:
        """Says whether `prepare` reads all of W, so that one task should do the whole tensor."""

    @abstractmethod
    def prepare(self, operands: Operands, precision: Precision) -> WindowLoader:
        """Does the work that all windows of the weight share, and returns their loader."""

    @abstractmethod
    def as_update(self, update: Update, scale: float, weight: WeightLoader) -> tuple[Update, float]:
        """Returns W′ − W as an update and its scale, for the commands that write an adapter.

        `weight` is not called until the update's values are needed.
        """

    def for_bias(self) -> Transform | None:
        """Returns what the method does to the layer's bias, taken as (out, 1), if anything."""
        return None


@dataclass(frozen=True)
class Addition(Transform):
    """The transform of LoRA and its like: W′ = W + scale · update."""

    needs_base = False

    @property
    def kinds(self) -> tuple[str, ...]:
        return ()

    def needs_whole_weight(self, operands: Operands) -> bool:
        return False

    def prepare(self, operands: Operands, precision: Precision) -> WindowLoader:
        def load(window: Window) -> PatchStep:
            add = operands.update.load(window.outs, window.ins, precision)
            return lambda patch, strength: add(patch, strength * operands.scale)

        return load

    def as_update(self, update: Update, scale: float, weight: WeightLoader) -> tuple[Update, float]:
        return update, scale


ADDITION = Addition()


class WeightFunction(Transform):
    """A method that adds no update, but computes W′ from W, as IA³ and OFT do.

    A subclass gives `kind`, `shape` and `apply`. Merging, verifying and converting follow from
    those.
    """

    kind: ClassVar[str]
    # Whether each row of W′ depends on that row of W alone. A merge then works tile by tile, and
    # otherwise holds one whole weight for each thread.
    is_row_by_row: ClassVar[bool] = False

    @property
    @abstractmethod
    def shape(self) -> tuple[int | None, int | None]:
        """The (out, in) of the weight, with None for a size that only the base shows."""

    @abstractmethod
    def apply(self, weight: torch.Tensor, rows: range, precision: Precision) -> torch.Tensor:
        """Returns those `rows` of W′, given the same rows of W, which it must not change."""

    @property
    def kinds(self) -> tuple[str, ...]:
        return (self.kind,)

    def needs_whole_weight(self, operands: Operands) -> bool:
        return not (self.is_row_by_row and operands.has_whole_slices(axis=0))

    def prepare(self, operands: Operands, precision: Precision) -> WindowLoader:
        if self.needs_whole_weight(operands):
            change = self.change(operands.base.current(precision), precision)
            return lambda window: dense_adder(change[as_slice(window.outs), as_slice(window.ins)])

        def load(window: Window) -> PatchStep:
            def step(patch: Patch, strength: float) -> None:
                new = self.apply(patch.values, window.outs[patch.outs], precision)
                patch.values.lerp_(new, strength)

            return step

        return load

    def as_update(self, update: Update, scale: float, weight: WeightLoader) -> tuple[Update, float]:
        return EffectOnWeight(self.kind, update.shape, weight, self.change), 1.0

    def change(self, weight: torch.Tensor, precision: Precision) -> torch.Tensor:
        """Returns W′ − W for a whole weight."""
        return self.apply(weight, range(len(weight)), precision) - weight


@dataclass(frozen=True, eq=False)
class EffectOnWeight(FullRankUpdate):
    """The difference W′ − W that a transform makes to one weight, computed when it is needed."""

    method: str
    size: tuple[int, int]
    weight: WeightLoader
    change: Callable[[torch.Tensor, Precision], torch.Tensor]  # from W to W′ − W

    @property
    def kind(self) -> str:  # type: ignore[override]
        """The method's name, which differs from one such update to the next."""
        return self.method

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    def to_dense(self, precision: Precision) -> torch.Tensor:
        return self.change(precision.take(self.weight()), precision)
