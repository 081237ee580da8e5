"""Builds a module's update from its tensors, by the roles that they have."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from lorafold.errors import InputError
from lorafold.methods.dense import DenseUpdate
from lorafold.methods.keys import require_roles
from lorafold.methods.loha import Loha
from lorafold.methods.lokr import Lokr
from lorafold.methods.lora import Lora, shape_error
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.tucker import Tucker
from lorafold.methods.updates import LowRankUpdate, Update
from lorafold.storage.tensors import LazyTensor
from lorafold.wording import some

_Tensors = Mapping[str, LazyTensor]
WIDE_KINDS = (Loha.kind, Lokr.kind)  # which have no thin factors
BESIDE_ANY_KIND = ("alpha", "dora_scale", "magnitude")


def _product(tensors: _Tensors, up: str, down: str, core: str) -> LowRankUpdate:
    first, second = require_roles(tensors, up, down)
    if not first.count or not second.count:
        raise shape_error(first, second)
    if core in tensors:  # LoHa and LoKr then keep the first factor as (rank, out)
        left = LazyMatrix.of(first) if core == "mid" else LazyMatrix.of(first).T
        return Tucker.of(left, tensors[core], LazyMatrix.of(second))
    return Lora.of(first, second)


def _hadamard(tensors: _Tensors) -> Update:
    first, second = (_product(tensors, f"hada_w{n}_a", f"hada_w{n}_b", f"hada_t{n}") for n in "12")
    if first.shape != second.shape:
        raise shape_error(*(tensor for role, tensor in tensors.items() if role.startswith("hada")))
    return Loha(first, second)


def _kronecker(tensors: _Tensors) -> Update:
    def half(n: int) -> Update:
        if not (whole := tensors.get(f"lokr_w{n}")):
            return _product(tensors, f"lokr_w{n}_a", f"lokr_w{n}_b", f"lokr_t{n}")
        if extra := tensors.get(f"lokr_w{n}_a") or tensors.get(f"lokr_w{n}_b"):
            raise _both(whole, extra)
        if not whole.count:
            raise shape_error(whole)
        return DenseUpdate(LazyMatrix.of(whole))

    return Lokr(half(1), half(2))


_KINDS: dict[str, Callable[[_Tensors], Update]] = {"hada": _hadamard, "lokr": _kronecker}


def update_of(tensors: _Tensors) -> Update:
    roles = {role: tensor for role, tensor in tensors.items() if role not in BESIDE_ANY_KIND}
    kinds = {_KINDS.get(role.partition("_")[0]): tensor for role, tensor in roles.items()}
    if len(kinds) > 1:
        raise _both(*kinds.values())
    build = next(iter(kinds), None)
    return build(tensors) if build else _product(tensors, "up", "down", "mid")


def _both(*tensors: LazyTensor) -> InputError:
    return InputError(
        f"{tensors[0].origin} gives one module two forms: {some([t.name for t in tensors])}; "
        "save each adapter in a file of its own"
    )
