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
WeightLoader = Callable[[], "torch.Tensor"]  # returns a new copy of a base's weight, as (out, in)
# Returns some rows of W′, given the same rows of W, which it must not change, and their indices.
RowFunction = Callable[["torch.Tensor", slice], "torch.Tensor"]

_RUN_ELEMENTS = 2**19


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
    # Whether it changes a bias in a way that depends on the layer's weight. It is then given both
    # as one matrix, whose first column is the bias.
    reads_layer_weight: ClassVar[bool] = False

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

    def fitted_to(self, shape: tuple[int, ...]) -> Transform:
        """Returns the transform for a weight of shape (out, in, *kernel), or refuses that shape."""
        return self

    def cautions(self, scale: float | None) -> Iterator[str]:
        """Yields a warning for each way in which the trainer may have meant something else."""
        yield from ()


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
    those. If it has a `rank`, its change W′ − W is multiplied by alpha / rank.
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
    def rank(self) -> int | None:
        """The rank by which alpha is divided, or None if the function takes no alpha."""
        return None

    @property
    def kinds(self) -> tuple[str, ...]:
        return (self.kind,)

    def load(self, precision: Precision) -> RowFunction:
        """Does the work that all rows share, and returns the function for some of them."""
        return lambda weight, rows: self.apply(
            weight, range(rows.start, rows.stop, rows.step), precision
        )

    def row_groups(self, height: int, width: int) -> Iterator[range]:
        """Yields the runs of a weight's rows that can be computed apart from one another."""
        return row_runs(range(height), width, 1 if self.is_row_by_row else max(1, height))

    def needs_whole_weight(self, operands: Operands) -> bool:
        return not (self.is_row_by_row and operands.has_whole_slices(axis=0))

    def prepare(self, operands: Operands, precision: Precision) -> WindowLoader:
        if self.needs_whole_weight(operands):
            change = self.change(operands.base.current(precision), precision)
            change.mul_(operands.scale)
            return lambda window: dense_adder(change[as_slice(window.outs), as_slice(window.ins)])
        function = self.load(precision)

        def load(window: Window) -> PatchStep:
            def step(patch: Patch, strength: float) -> None:
                new = function(patch.values, as_slice(window.outs[patch.outs]))
                patch.values.lerp_(new, strength * operands.scale)

            return step

        return load

    def as_update(self, update: Update, scale: float, weight: WeightLoader) -> tuple[Update, float]:
        return EffectOnWeight(self.kind, update.shape, weight, self.change), scale

    def change(self, weight: torch.Tensor, precision: Precision) -> torch.Tensor:
        """Returns W′ − W for a whole weight, in the place of that weight."""
        function = self.load(precision)
        changed = weight[:, :1] if self.reads_layer_weight else weight
        for rows in map(as_slice, self.row_groups(*weight.shape)):
            changed[rows] = function(weight[rows], rows) - changed[rows]
        return changed


class LoadedWeightFunction(WeightFunction):
    """A weight function that reads or computes something once, for all rows of the weight.

    A subclass gives `load` in the place of `apply`.
    """

    @abstractmethod
    def load(self, precision: Precision) -> RowFunction:
        """Does the work that all rows share, and returns the function for some of them."""

    def apply(self, weight: torch.Tensor, rows: range, precision: Precision) -> torch.Tensor:
        return self.load(precision)(weight, as_slice(rows))


def row_runs(rows: range, width: int, block: int) -> Iterator[range]:
    """Cuts rows of that width into runs of about a tile's size, each of whole blocks of rows."""
    step = block * max(1, _RUN_ELEMENTS // max(1, block * width))
    return (rows[start : start + step] for start in range(0, len(rows), step))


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
