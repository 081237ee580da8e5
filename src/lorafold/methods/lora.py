"""LoRA, which adds the product of two thin matrices to a weight."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.linalg.precision import Precision
from lorafold.methods.keys import ADAPTER_NAME, require_roles, shape_error
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.method import AdapterMethod, MethodSettings, ModuleTensors
from lorafold.methods.tucker import Tucker
from lorafold.methods.updates import LowRankUpdate
from lorafold.storage.tensors import LazyTensor


@dataclass(frozen=True)
class Lora(LowRankUpdate):
    """LoRA's update, up @ down. A convolution's factors are flattened after their first axis."""

    kind = "lora"
    up: LazyMatrix  # (out, rank)
    down: LazyMatrix  # (rank, in)

    @staticmethod
    def of(up: LazyTensor, down: LazyTensor) -> Lora:
        """Returns the update for two stored factors, and refuses shapes that do not fit."""
        if min(len(up.shape), len(down.shape)) >= 2:
            update = Lora(LazyMatrix.of(up), LazyMatrix.of(down))
            if update.up.shape[1] == update.down.shape[0]:
                return update
        raise shape_error(up, down)

    @property
    def shape(self) -> tuple[int, int]:
        return self.up.shape[0], self.down.shape[1]

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.down.stored.shape[2:]

    @property
    def T(self) -> Lora:
        """The transposed update, without reading the factors."""
        return Lora(self.down.T, self.up.T)

    def factors(
        self, outs: range, ins: range, precision: Precision
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self.up.cut(outs).load(precision), self.down.cut(columns=ins).load(precision)


def read_product(tensors: ModuleTensors, up: str, down: str, core: str) -> LowRankUpdate:
    """Reads the low-rank product in the tensors of those roles. The Tucker `core` is optional."""
    first, second = require_roles(tensors, up, down)
    if not first.count or not second.count:
        raise shape_error(first, second)
    if core not in tensors:
        return Lora.of(first, second)
    # Beside a core, LoHa and LoKr keep the first factor as (rank, out).
    left = LazyMatrix.of(first) if core == "mid" else LazyMatrix.of(first).T
    return Tucker.of(left, tensors[core], LazyMatrix.of(second))


def _read(tensors: ModuleTensors, settings: MethodSettings) -> LowRankUpdate:
    if "mid" not in tensors:
        # PEFT also adapts layers with no rows, such as MobileBERT's head may have.
        return Lora.of(*require_roles(tensors, "up", "down"))
    return read_product(tensors, "up", "down", "mid")


def _ending(word: str, letter: str) -> str:
    return (
        rf"(?:\.lora_|\.lora\.|\.lora_linear_layer\.|_lora\.|\.){word}\.weight"
        rf"|\.lora_{letter}{ADAPTER_NAME}(?:\.weight)?"
    )


METHOD = AdapterMethod(
    name="LoRA",
    read=_read,
    endings={"down": _ending("down", "A"), "up": _ending("up", "B"), "mid": r"\.lora_mid\.weight"},
    copied_endings={role: f".lora_{role}.weight" for role in ("up", "down", "mid")},
    peft_type="LORA",
    peft_endings={
        "down": r"\.lora_(?:embedding_)?A(?:\.weight)?",
        "up": r"\.lora_(?:embedding_)?B(?:\.weight)?",
    },
    peft_alpha="lora_alpha",
    has_lora_factors=True,
)
