"""Presents a module as rank reduction needs it: low-rank pairs, and their shapes at any rank."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lorafold.adapters.adapter import Adapter, Module
from lorafold.adapters.expert_axis import ExpertAxisPacking
from lorafold.deferred import torch
from lorafold.linalg import dense
from lorafold.linalg.factored import Factors
from lorafold.linalg.precision import Precision
from lorafold.methods.pissa import Pissa
from lorafold.methods.transforms import WeightLoader
from lorafold.methods.updates import LowRankUpdate, Update
from lorafold.quantisation.rounding import seeded
from lorafold.resizing.table_changes import TableChange
from lorafold.storage.dtypes import DType
from lorafold.storage.tensors import MetaTensor, TensorSpec


@dataclass(frozen=True, eq=False)
class ResizeModule:
    """A module whose rank is to be lowered, with the means to load and decompose its factors."""

    module: Module
    update: Update
    precision: Precision
    base: WeightLoader | None = None

    @property
    def scale(self) -> float:
        """The module's scale, with an open alpha taken as 1, which drops out of relative errors."""
        scale = self.module.scale
        return 1 / (scale.divisor or 1) if scale.value is None else scale.value

    @property
    def rank(self) -> int:
        """The rank of its whole effect on the base, which for PiSSA is twice the stored one."""
        return (self.module.rank or 0) * (2 if self._has_base_init and self.base else 1)

    @property
    def _has_base_init(self) -> bool:
        return self.module.transform_without_dora.needs_base

    @property
    def max_rank(self) -> int:
        """The highest rank that a matrix of its shape can have."""
        return math.ceil(min(self.update.shape) / self.module.packing.width)

    @property
    def is_self_contained(self) -> bool:
        """Whether its stored factors are its whole update, so that they may be copied."""
        is_blank = isinstance(self.module.tensors["up"], MetaTensor)
        return not (is_blank or self._has_base_init or isinstance(self.update, Pissa))

    @property
    def kernel(self) -> tuple[int, ...]:
        """The size of its convolution's kernel, which is empty for a linear layer."""
        return (
            ()
            if self.module.experts
            else self.update.kernel or self.module.tensors["down"].shape[2:]
        )

    @property
    def is_convolution(self) -> bool:
        """Whether `--conv-rank` applies to it."""
        return bool(self.kernel) or self.module.packing.width > 1

    @property
    def stored_bytes(self) -> int:
        """The size of its factors in the input."""
        return sum(self.module.tensors[role].size_bytes for role in self.factor_roles)

    @property
    def factor_roles(self) -> list[str]:
        """The roles of those of its tensors that the new `up` and `down` replace."""
        return [role for role in self.module.tensors if role in ("up", "down", "mid", "gains")]

    def specs(self, rank: int, dtype: DType | None) -> tuple[TensorSpec, TensorSpec]:
        """Returns the types and shapes of `up` and `down` at a rank.

        A Tucker core goes into `down`. With no `dtype`, each factor keeps its own.
        """
        up, down = self.module.tensors["up"], self.module.tensors["down"]
        if isinstance(self.module.packing, ExpertAxisPacking):
            up_shape, down_shape = self.module.packing.stored_shapes(rank)
            return TensorSpec(dtype or up.dtype, up_shape), TensorSpec(
                dtype or down.dtype, down_shape
            )
        weight_shape = (up.shape[0], *down.shape[1:2], *self.kernel)
        if self.module.transposed_factors:
            weight_shape = self.update.shape
        shapes = self.module.packing.factor_shapes(
            weight_shape, rank, self.module.transposed_factors
        )
        # Trainers differ in whether a convolution's `up` has the axes of a 1×1 kernel.
        up_shape = (*shapes["up"][:2], *[1] * (len(up.shape) - 2))
        return TensorSpec(dtype or up.dtype, up_shape), TensorSpec(
            dtype or down.dtype, shapes["down"]
        )

    def as_stored(self, up: torch.Tensor, down: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Transposes the factors that the dialect stores transposed.

        Applying it twice restores them.
        """
        transposed_factors = self.module.transposed_factors
        return (
            up.T if "up" in transposed_factors else up,
            down.T if "down" in transposed_factors else down,
        )

    def pairs(self, weight: torch.Tensor | None) -> list[Factors]:
        """Loads its low-rank pairs, unscaled: one, or one for each expert or fused part.

        With the base's `weight`, PiSSA's initial factors are taken off.
        """
        update, transform = self.update, self.module.transform_without_dora
        if weight is not None:
            update, _ = transform.as_update(update, self.scale, lambda: weight)
        assert isinstance(update, LowRankUpdate)
        stored = Factors(*update.all_factors(self.precision))
        return self.module.packing.split(stored.padded(max(1, stored.rank)))

    def leading(
        self, weight: torch.Tensor | None, rank: int, seed: int
    ) -> tuple[list[Factors], float]:
        """Returns pairs that hold the best `rank` directions, and the squared norm of the rest."""
        return self.pairs(weight), 0.0

    def spectrum(self) -> list[float]:
        """Returns the singular values of the unscaled update, falling, pooled over its pairs."""
        return self.pooled([pair.singular_values() for pair in self.own_pairs()])

    def own_pairs(self) -> list[Factors]:
        """Loads its pairs, and for that the base's weight only if they depend on it."""
        return self.pairs(self.base() if self.base and self._has_base_init else None)

    def pooled(self, spectra: Sequence[torch.Tensor]) -> list[float]:
        """Returns the norm that each unit of rank holds, given the singular values of its pairs."""
        squares = torch.stack(list(spectra)).square().sum(0)
        values: list[float] = squares.view(-1, self.module.packing.width).sum(1).sqrt().tolist()
        return values[: self.max_rank]

    @property
    def working_bytes(self) -> int:
        """An estimate of the memory that lowering its rank takes."""
        whole = 4 * math.prod(self.update.shape) if self.base else 0
        return 12 * (self.update.rank or 0) * sum(self.update.shape) + whole


class FullRankModule(ResizeModule):
    """A module whose update has no thin factors, such as LoHa's, and is formed whole."""

    @property
    def rank(self) -> int:
        return self.max_rank

    def leading(
        self, weight: torch.Tensor | None, rank: int, seed: int
    ) -> tuple[list[Factors], float]:
        values = self.update.to_dense(self.precision)
        pair = dense.randomised_svd(
            values, min(rank, self.max_rank), seeded(seed, self.module.name)
        )
        return [pair], dense.squared_norm(values.addmm_(pair.up, pair.down, alpha=-1))

    def spectrum(self) -> list[float]:
        return dense.singular_values(self.update.to_dense(self.precision)).tolist()

    @property
    def working_bytes(self) -> int:
        return 8 * math.prod(self.update.shape)


@dataclass(frozen=True, eq=False)
class TableModule(FullRankModule):
    """The change of a saved table, which is too large to be formed whole."""

    update: TableChange

    @property
    def rank(self) -> int:
        return self.update.highest_rank

    def leading(
        self, weight: torch.Tensor | None, rank: int, seed: int
    ) -> tuple[list[Factors], float]:
        pair, rest = self.update.leading(min(rank, self.rank), self.precision)
        return [pair], rest

    def spectrum(self) -> list[float]:
        return self.update.singular_values().tolist()

    @property
    def working_bytes(self) -> int:
        return 24 * int(self.update.old.shape[1] ** 2)


def _kind_for(update: Update) -> type[ResizeModule]:
    if isinstance(update, TableChange):
        return TableModule
    return ResizeModule if isinstance(update, LowRankUpdate) else FullRankModule


def resize_modules_of(
    adapter: Adapter, device: str = "cpu", bases: Mapping[Module, WeightLoader] | None = None
) -> list[ResizeModule]:
    """Returns those modules of an adapter whose rank can be changed.

    `bases` load the base's weight for each module, which DoRA and PiSSA need.
    """
    double = any(t.dtype.name == "float64" for m in adapter.modules for t in m.tensors.values())
    precision = Precision(double, "cpu" if device == "mps" else device)  # mps has no float64
    return [
        _kind_for(m.update)(m, m.update, precision, (bases or {}).get(m) if m.needs_base else None)
        for m in adapter.modules
        if m.has_factors
    ]
