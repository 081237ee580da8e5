"""LoHa, the method of LyCORIS that multiplies two low-rank matrices element by element."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.linalg.precision import Precision
from lorafold.methods.keys import ADAPTER_NAME, shape_error
from lorafold.methods.lora import read_product
from lorafold.methods.method import AdapterMethod, MethodSettings, ModuleTensors
from lorafold.methods.updates import Adder, LowRankUpdate, Update
from lorafold.placement import Patch


@dataclass(frozen=True)
class Loha(Update):
    """LoHa's update, the elementwise product of two low-rank matrices."""

    kind = "loha"
    first: LowRankUpdate
    second: LowRankUpdate

    @property
    def shape(self) -> tuple[int, int]:
        return self.first.shape

    @property
    def rank(self) -> int:
        """The rank of each half, by which alpha is divided. The product's may be its square."""
        return self.first.rank

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.first.kernel

    def load(self, outs: range, ins: range, precision: Precision) -> Adder:
        halves = [half.factors(outs, ins, precision) for half in (self.first, self.second)]

        def add(patch: Patch, scale: float) -> None:
            first, second = (up[patch.outs] @ down[:, patch.ins] for up, down in halves)
            patch.values.addcmul_(first, second, value=scale)

        return add


def _read(tensors: ModuleTensors, settings: MethodSettings) -> Loha:
    first, second = (
        read_product(tensors, f"hada_w{n}_a", f"hada_w{n}_b", f"hada_t{n}") for n in "12"
    )
    if first.shape != second.shape:
        raise shape_error(*(tensor for role, tensor in tensors.items() if role in _ROLES))
    return Loha(first, second)


_ROLES = "hada_w1_a hada_w1_b hada_w2_a hada_w2_b hada_t1 hada_t2".split()
_ENDINGS = {role: rf"\.{role}{ADAPTER_NAME}" for role in _ROLES}
METHOD = AdapterMethod(
    name="LoHa",
    read=_read,
    endings=_ENDINGS,
    copied_endings={role: f".{role}" for role in _ROLES},
    peft_type="LOHA",
    peft_endings=_ENDINGS,
    peft_fields=("use_effective_conv2d", "rank_dropout", "module_dropout", "init_weights"),
    peft_alpha="alpha",
    peft_rank="r",
)
