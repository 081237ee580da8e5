"""LoKr, the method of LyCORIS that takes the Kronecker product of two small matrices."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.linalg.precision import Precision
from lorafold.methods.dense import DenseUpdate
from lorafold.methods.keys import shape_error, two_forms_error
from lorafold.methods.lora import read_product
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.method import AdapterMethod, MethodSettings, ModuleTensors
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


def _read(tensors: ModuleTensors, settings: MethodSettings) -> Lokr:
    return Lokr(_read_half(tensors, 1), _read_half(tensors, 2))


def _read_half(tensors: ModuleTensors, n: int) -> Update:
    if not (whole := tensors.get(f"lokr_w{n}")):
        return read_product(tensors, f"lokr_w{n}_a", f"lokr_w{n}_b", f"lokr_t{n}")
    if extra := tensors.get(f"lokr_w{n}_a") or tensors.get(f"lokr_w{n}_b"):
        raise two_forms_error(whole, extra)
    if not whole.count:
        raise shape_error(whole)
    return DenseUpdate(LazyMatrix.of(whole))


_ROLES = "lokr_w1 lokr_w1_a lokr_w1_b lokr_w2 lokr_w2_a lokr_w2_b lokr_t2".split()
METHOD = AdapterMethod(
    name="LoKr",
    read=_read,
    endings={role: rf"\.{role}" for role in _ROLES},
    copied_endings={role: f".{role}" for role in _ROLES},
)
