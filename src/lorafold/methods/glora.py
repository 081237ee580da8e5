"""GLoRA as LyCORIS trains it, with one low-rank pair on a layer's inputs and one beside it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.errors import UnsupportedError
from lorafold.linalg.precision import Precision
from lorafold.methods.keys import misfit_error, require_roles, shape_error
from lorafold.methods.lora import Lora
from lorafold.methods.method import AdapterMethod, MethodSettings, ModuleTensors
from lorafold.methods.settings import is_on
from lorafold.methods.transforms import LoadedWeightFunction, RowFunction
from lorafold.storage.tensors import LazyTensor


@dataclass(frozen=True, kw_only=True)
class Glora(LoadedWeightFunction):
    """The function W′ = W + W @ A + B, where A mixes the input channels at each tap of a kernel."""

    kind = "glora"
    is_row_by_row = True
    mixer: Lora  # A, as (channels, channels)
    addend: Lora  # B
    is_old_form: bool  # as LyCORIS saved it before 3.0
    is_rank_stabilised: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.addend.shape

    @property
    def rank(self) -> int:
        return self.addend.rank

    def fitted_to(self, shape: tuple[int, ...]) -> Glora:
        kernel = self.addend.kernel
        if shape[1] != self.mixer.shape[0] or (
            len(kernel) == len(shape[2:]) and kernel != shape[2:]
        ):
            raise misfit_error(self.addend.down.stored, shape)
        return self

    def load(self, precision: Precision) -> RowFunction:
        (left, right), (up, down) = (p.all_factors(precision) for p in (self.mixer, self.addend))

        def apply(weight: torch.Tensor, rows: slice) -> torch.Tensor:
            by_tap = weight.reshape(len(weight), len(left), -1).mT
            mixed = (by_tap @ left @ right).mT.reshape(weight.shape)
            return mixed.add_(weight).addmm_(up[rows], down)

        return apply

    def cautions(self, scale: float | None) -> Iterator[str]:
        if self.is_old_form and scale != 1:
            yield (
                "GLoRA's old form is scaled by alpha / rank, as in ComfyUI and LyCORIS's own "
                "merge; it was trained with the square of that, and to have that, pass "
                "alpha² / rank as --alpha to merge or convert"
            )
        if self.is_rank_stabilised:
            yield (
                "GLoRA is scaled by alpha / rank, as loaders do; the header says that it was "
                "trained with rs_lora, and to have that, pass alpha · √rank as --alpha to merge "
                "or convert"
            )


def _read(tensors: ModuleTensors, settings: MethodSettings) -> Glora:
    a1, a2, b1, b2 = require_roles(tensors, *_ROLES)
    is_new, is_old = _is_in_order(a1, a2, b1, b2), _is_in_order(a2, a1, b2, b1)
    if is_new and is_old and a1.shape[0] != a2.shape[0]:
        # A square layer's factors fit both forms, but one would take the width for the rank.
        is_new, is_old = a1.shape[0] > a2.shape[0], a1.shape[0] < a2.shape[0]
    if is_new and is_old:
        raise UnsupportedError(
            f"{a1.origin}: {a1.name} and its three companions are all square, so they do not show "
            "whether they are GLoRA's old form or its new one; use its trainer's own tools"
        )
    if not is_new and not is_old:
        raise shape_error(a1, a2, b1, b2)
    return Glora(
        mixer=Lora.of(a1, a2) if is_new else Lora.of(a2, a1),
        addend=Lora.of(b1, b2) if is_new else Lora.of(b2, b1),
        is_old_form=is_old,
        is_rank_stabilised=is_new and is_on(settings, "rs_lora"),
    )


def _is_in_order(left: LazyTensor, right: LazyTensor, up: LazyTensor, down: LazyTensor) -> bool:
    """Says whether the shapes are those of A = left @ right and B = up @ down, of one rank."""
    if any(len(factor.shape) < 2 or not factor.count for factor in (left, right, up, down)):
        return False
    rank, channels = down.shape[:2]
    found = [(factor.shape[0], math.prod(factor.shape[1:])) for factor in (left, right, up)]
    return found == [(channels, rank), (rank, channels), (up.shape[0], rank)]


_ROLES = ("a1", "a2", "b1", "b2")
METHOD = AdapterMethod(
    name="GLoRA", read=_read, endings={role: rf"\.{role}\.weight" for role in _ROLES}
)
