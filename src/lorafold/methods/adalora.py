"""AdaLoRA, which trains a gain for each unit of rank, and prunes the units that matter least."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.linalg.precision import Precision
from lorafold.methods import lora
from lorafold.methods.keys import require_roles, shape_error
from lorafold.methods.lora import Lora
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.method import AdapterMethod, MethodSettings, ModuleTensors
from lorafold.methods.updates import LowRankUpdate
from lorafold.storage.tensors import LazyTensor


@dataclass(frozen=True)
class AdaLora(LowRankUpdate):
    """AdaLoRA's update, up @ diag(gains) @ down. Pruning may leave it a rank of 0."""

    kind = "adalora"
    pair: Lora
    gains: LazyMatrix  # (rank, 1)

    @staticmethod
    def of(up: LazyTensor, down: LazyTensor, gains: LazyTensor) -> AdaLora:
        """Returns the update for three stored tensors, and refuses shapes that do not fit."""
        pair = Lora.of(up, down)
        if gains.count != pair.rank:
            raise shape_error(up, gains, down)
        return AdaLora(pair, LazyMatrix.of(gains, 1))

    @property
    def shape(self) -> tuple[int, int]:
        return self.pair.shape

    @property
    def rank(self) -> int:
        return self.pair.rank

    def factors(
        self, outs: range, ins: range, precision: Precision
    ) -> tuple[torch.Tensor, torch.Tensor]:
        up, down = self.pair.factors(outs, ins, precision)
        return up, down * self.gains.load(precision)


def _read(tensors: ModuleTensors, settings: MethodSettings) -> AdaLora:
    return AdaLora.of(*require_roles(tensors, "up", "down", "gains"))


METHOD = AdapterMethod(
    name="AdaLoRA",
    read=_read,
    peft_type="ADALORA",
    peft_endings={**lora.METHOD.peft_endings, "gains": r"\.lora_E"},
    peft_alpha="lora_alpha",
    has_lora_factors=True,
)
