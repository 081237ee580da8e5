"""PiSSA and OLoRA, which begin by moving a low-rank part of the base's weight into the factors.

On the original base, such an adapter adds its trained product less that initial one.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.linalg.factored import Factors
from lorafold.linalg.precision import Precision
from lorafold.methods.transforms import (
    ADDITION,
    Operands,
    PatchStep,
    Transform,
    WeightLoader,
    WindowLoader,
)
from lorafold.methods.updates import LowRankUpdate, Update, product_adder
from lorafold.placement import Patch, Window, as_slice


@dataclass(frozen=True)
class Pissa(LowRankUpdate):
    """The trained product less the initial one, as one pair of factors with both ranks."""

    kind = "pissa"
    trained: LowRankUpdate
    initial: LowRankUpdate

    @property
    def shape(self) -> tuple[int, int]:
        return self.trained.shape

    @property
    def rank(self) -> int:
        return self.trained.rank + self.initial.rank

    def factors(
        self, outs: range, ins: range, precision: Precision
    ) -> tuple[torch.Tensor, torch.Tensor]:
        up, down = self.trained.factors(outs, ins, precision)
        first_up, first_down = self.initial.factors(outs, ins, precision)
        return torch.cat([up, -first_up], 1), torch.cat([down, first_down])


@dataclass(frozen=True)
class BaseInit(Transform):
    """The transform of an adapter whose initial factors came out of W, and are not stored.

    They are computed from W again: W′ = W + scale · update − the part that was taken out.
    """

    kind: str
    initial_factors: Callable[[torch.Tensor, int], Factors]  # from W and the rank
    is_scaled: bool  # whether their product was taken out times the module's scale

    @property
    def kinds(self) -> tuple[str, ...]:
        return (self.kind,)

    def removed_scale(self, scale: float) -> float:
        """Returns how many times the product of the initial factors was taken out of W."""
        return scale if self.is_scaled else 1.0

    def needs_whole_weight(self, operands: Operands) -> bool:
        return True

    def prepare(self, operands: Operands, precision: Precision) -> WindowLoader:
        initial = self.initial_factors(operands.base.original(precision), operands.update.rank or 0)
        load_trained = ADDITION.prepare(operands, precision)

        def load(window: Window) -> PatchStep:
            up, down = initial.up[as_slice(window.outs)], initial.down[:, as_slice(window.ins)]
            add_trained, add_initial = load_trained(window), product_adder(up, down)

            def step(patch: Patch, strength: float) -> None:
                add_trained(patch, strength)
                add_initial(patch, -strength * self.removed_scale(operands.scale))

            return step

        return load

    def as_update(self, update: Update, scale: float, weight: WeightLoader) -> tuple[Update, float]:
        if not isinstance(update, LowRankUpdate):
            return update, scale
        return Pissa(update, _RemovedPart(self, update, scale, weight)), scale


@dataclass(frozen=True, eq=False)
class _RemovedPart(LowRankUpdate):
    """The part that was taken out of W, divided by the scale that will multiply it."""

    init: BaseInit
    trained: LowRankUpdate
    scale: float
    weight: WeightLoader

    @property
    def shape(self) -> tuple[int, int]:
        return self.trained.shape

    @property
    def rank(self) -> int:
        return min(self.trained.rank, *self.shape)

    def factors(
        self, outs: range, ins: range, precision: Precision
    ) -> tuple[torch.Tensor, torch.Tensor]:
        part, scale = self.init.initial_factors(self.weight(), self.trained.rank), self.scale or 1
        part = Factors(precision.take(part.up), precision.take(part.down))
        part = part.times(self.init.removed_scale(scale) / scale)
        return part.up[as_slice(outs)], part.down[:, as_slice(ins)]


def _principal_factors(weight: torch.Tensor, rank: int) -> Factors:
    """Returns the factors of the best approximation of that rank."""
    left, values, right = torch.linalg.svd(weight, full_matrices=False)
    return Factors(left[:, :rank] * values[:rank], right[:rank].clone())


def _leading_qr_factors(weight: torch.Tensor, rank: int) -> Factors:
    """Returns Q[:, :rank] and R[:rank], of which Q depends only on the first columns of W."""
    basis = torch.linalg.qr(weight[:, :rank]).Q
    return Factors(basis, basis.T @ weight)


# By the value of `init_lora_weights` in a PEFT config.
BASE_INITS = {
    "pissa": BaseInit("pissa", _principal_factors, is_scaled=False),
    "olora": BaseInit("olora", _leading_qr_factors, is_scaled=True),
}
