"""LoKr, the method of LyCORIS that takes the Kronecker product of two small matrices."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.linalg.precision import Precision
from lorafold.methods.dense import DenseUpdate
from lorafold.methods.keys import ADAPTER_NAME, shape_error, two_forms_error
from lorafold.methods.lora import read_product
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.method import AdapterMethod, MethodSettings, ModuleTensors
from lorafold.methods.transforms import LoadedWeightFunction, RowFunction
from lorafold.methods.updates import Adder, Update
from lorafold.placement import Patch, as_slice


@dataclass(frozen=True)
class Lokr(Update):
    """LoKr's update, the Kronecker product of two matrices that are each whole or low-rank."""

    kind = "lokr"
    outer: Update
    inner: Update

    @property
    def shape(self) -> tuple[int, int]:
        return self.outer.shape[0] * self.inner.shape[0], self.outer.shape[1] * self.inner.shape[1]

    @property
    def rank(self) -> int | None:
        """The rank of a low-rank half, by which alpha is divided, or None if both are whole."""
        return self.inner.rank or self.outer.rank

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.inner.kernel

    def load(self, outs: range, ins: range, precision: Precision) -> Adder:
        outer, inner = self.outer.to_dense(precision), self.inner.to_dense(precision)
        all_rows = torch.arange(outs.start, outs.stop, outs.step, device=inner.device)

        def add(patch: Patch, scale: float) -> None:
            rows, columns = all_rows[patch.outs], ins[patch.ins]
            left, right = outer[rows // len(inner), :, None], inner[rows % len(inner), None]
            if len(columns) == self.shape[1]:
                patch.values.unflatten(1, (-1, inner.shape[1])).addcmul_(left, right, value=scale)
            else:
                patch.values.add_((left * right).flatten(1)[:, as_slice(columns)], alpha=scale)

        return add


@dataclass(frozen=True)
class ReshapedLokr(LoadedWeightFunction):
    """PEFT's LoKr on a Conv1d whose second factor is whole, which no other trainer's equals.

    PEFT pairs the first factor's two axes with the second's last two, and reshapes the product.
    This is a function, and not an update, so that it is never copied to a file as if it were LoKr.
    """

    kind = "lokr"
    is_row_by_row = True
    halves: Lokr

    @property
    def shape(self) -> tuple[int, int]:
        return self.halves.shape

    def load(self, precision: Precision) -> RowFunction:
        outer, inner = (half.to_dense(precision) for half in (self.halves.outer, self.halves.inner))
        inner = inner.unflatten(1, (-1, *self.halves.kernel))
        update = torch.einsum("ab,oik->oaibk", outer, inner).reshape(self.shape)
        return lambda weight, rows: weight + update[rows]


def _read(tensors: ModuleTensors, settings: MethodSettings) -> Lokr | ReshapedLokr:
    update = Lokr(_read_half(tensors, 1), _read_half(tensors, 2))
    is_pefts = str(settings.get("peft_type")).upper() == "LOKR"
    is_reshaped = is_pefts and "lokr_w2" in tensors and len(update.kernel) == 1
    return ReshapedLokr(update) if is_reshaped else update


def _read_half(tensors: ModuleTensors, n: int) -> Update:
    if not (whole := tensors.get(f"lokr_w{n}")):
        return read_product(tensors, f"lokr_w{n}_a", f"lokr_w{n}_b", f"lokr_t{n}")
    if extra := tensors.get(f"lokr_w{n}_a") or tensors.get(f"lokr_w{n}_b"):
        raise two_forms_error(whole, extra)
    if not whole.count:
        raise shape_error(whole)
    return DenseUpdate(LazyMatrix.of(whole))


def _predates_scaling(settings: MethodSettings) -> bool:
    """Says whether PEFT saved the config before 0.14, which began to scale and added a field."""
    is_saved_by_peft = {"inference_mode", "rank_dropout"} <= settings.keys()
    return is_saved_by_peft and settings.keys().isdisjoint({"rank_dropout_scale", "peft_version"})


_ROLES = "lokr_w1 lokr_w1_a lokr_w1_b lokr_w2 lokr_w2_a lokr_w2_b lokr_t2".split()
_ENDINGS = {role: rf"\.{role}{ADAPTER_NAME}" for role in _ROLES}
METHOD = AdapterMethod(
    name="LoKr",
    read=_read,
    endings=_ENDINGS,
    copied_endings={role: f".{role}" for role in _ROLES},
    peft_type="LOKR",
    peft_endings=_ENDINGS,
    peft_fields=(
        *"use_effective_conv2d decompose_both decompose_factor init_weights".split(),
        *"rank_dropout rank_dropout_scale module_dropout".split(),
    ),
    peft_alpha="alpha",
    peft_rank="r",  # unlike LyCORIS, PEFT also scales a LoKr whose two factors are whole
    peft_ignored_alpha=_predates_scaling,
)
