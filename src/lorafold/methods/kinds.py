"""Builds a module's update from its tensors, by the roles that they have."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from lorafold.errors import InputError
from lorafold.methods.dense import Dense
from lorafold.methods.keys import require
from lorafold.methods.loha import Hadamard
from lorafold.methods.lokr import Kronecker
from lorafold.methods.lora import LowRank, misfit
from lorafold.methods.matrices import Matrix
from lorafold.methods.tucker import Tucker
from lorafold.methods.updates import Factored, Update
from lorafold.storage.tensors import Stored
from lorafold.wording import some

_Tensors = Mapping[str, Stored]
WIDE_KINDS = (Hadamard.kind, Kronecker.kind)  # which have no thin factors
BESIDE_ANY_KIND = ("alpha", "dora_scale", "magnitude")


def _product(tensors: _Tensors, up: str, down: str, core: str) -> Factored:
    first, second = require(tensors, up, down)
    if not first.count or not second.count:
        raise misfit(first, second)
    if core in tensors:  # LoHa and LoKr then keep the first factor as (rank, out)
        left = Matrix.of(first) if core == "mid" else Matrix.of(first).T
        return Tucker.of(left, tensors[core], Matrix.of(second))
    return LowRank.of(first, second)


def _hadamard(tensors: _Tensors) -> Update:
    first, second = (_product(tensors, f"hada_w{n}_a", f"hada_w{n}_b", f"hada_t{n}") for n in "12")
    if first.shape != second.shape:
        raise misfit(*(tensor for role, tensor in tensors.items() if role.startswith("hada")))
    return Hadamard(first, second)


def _kronecker(tensors: _Tensors) -> Update:
    def half(n: int) -> Update:
        if not (whole := tensors.get(f"lokr_w{n}")):
            return _product(tensors, f"lokr_w{n}_a", f"lokr_w{n}_b", f"lokr_t{n}")
        if extra := tensors.get(f"lokr_w{n}_a") or tensors.get(f"lokr_w{n}_b"):
            raise _both(whole, extra)
        if not whole.count:
            raise misfit(whole)
        return Dense(Matrix.of(whole))

    return Kronecker(half(1), half(2))


_KINDS: dict[str, Callable[[_Tensors], Update]] = {"hada": _hadamard, "lokr": _kronecker}


def update_of(tensors: _Tensors) -> Update:
    roles = {role: tensor for role, tensor in tensors.items() if role not in BESIDE_ANY_KIND}
    kinds = {_KINDS.get(role.partition("_")[0]): tensor for role, tensor in roles.items()}
    if len(kinds) > 1:
        raise _both(*kinds.values())
    build = next(iter(kinds), None)
    return build(tensors) if build else _product(tensors, "up", "down", "mid")


def _both(*tensors: Stored) -> InputError:
    return InputError(
        f"{tensors[0].origin} gives one module two forms: {some([t.name for t in tensors])}; "
        "save each adapter in a file of its own"
    )
