"""A module as rank reduction sees it: low-rank pairs, and the shapes that they take at a rank."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from lorafold.adapters.adapter import Adapter, Module
from lorafold.deferred import torch
from lorafold.linalg import dense
from lorafold.linalg.factored import Factors
from lorafold.linalg.precision import Precision
from lorafold.methods.pissa import Pissa
from lorafold.methods.transforms import WeightLoader
from lorafold.methods.updates import LowRankUpdate, Update
from lorafold.quantisation.rounding import seeded
from lorafold.storage.dtypes import DType
from lorafold.storage.tensors import MetaTensor, TensorSpec


@dataclass(frozen=True, eq=False)
class ResizeModule:
    module: Module
    update: Update
    precision: Precision
    base: WeightLoader | None = None

    @property
    def scale(self) -> float:
        """Where alpha is open it is one for all modules, and so drops out of relative errors."""
        scale = self.module.scale
        return 1 / (scale.divisor or 1) if scale.value is None else scale.value

    @property
    def rank(self) -> int:
        """Of its whole effect on the base, which includes taking out any initial factors."""
        return (self.module.rank or 0) * (2 if self._has_base_init and self.base else 1)

    @property
    def _has_base_init(self) -> bool:
        return self.module.transform_without_dora.needs_base

    @property
    def max_rank(self) -> int:
        """The rank that a matrix of its shape can have."""
        return math.ceil(min(self.update.shape) / self.module.packing.width)

    @property
    def is_self_contained(self) -> bool:
        """Whether its stored tensors mean the same without any initial factors."""
        is_blank = isinstance(self.module.tensors["up"], MetaTensor)
        return not (is_blank or self._has_base_init or isinstance(self.update, Pissa))

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.update.kernel or self.module.tensors["down"].shape[2:]

    @property
    def is_convolution(self) -> bool:
        return bool(self.kernel) or self.module.packing.width > 1

    @property
    def stored_bytes(self) -> int:
        return sum(self.module.tensors[role].size_bytes for role in self.factor_roles)

    @property
    def factor_roles(self) -> list[str]:
        return [role for role in self.module.tensors if role in ("up", "down", "mid", "gains")]

    def specs(self, rank: int, dtype: DType | None) -> tuple[TensorSpec, TensorSpec]:
        """Of `up` and `down`. A Tucker core goes into `down`."""
        up, down = self.module.tensors["up"], self.module.tensors["down"]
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
        """And back again."""
        transposed_factors = self.module.transposed_factors
        return (
            up.T if "up" in transposed_factors else up,
            down.T if "down" in transposed_factors else down,
        )

    def pairs(self, weight: torch.Tensor | None) -> list[Factors]:
        """Not scaled."""
        update, transform = self.update, self.module.transform_without_dora
        if weight is not None:
            update, _ = transform.as_update(update, self.scale, lambda: weight)
        assert isinstance(update, LowRankUpdate)
        stored = Factors(*update.all_factors(self.precision))
        return self.module.packing.split(stored.padded(max(1, stored.rank)))

    def leading(
        self, weight: torch.Tensor | None, rank: int, seed: int
    ) -> tuple[list[Factors], float]:
        """Pairs that hold at least the best `rank` directions, and the squared norm of the rest."""
        return self.pairs(weight), 0.0

    def truncated(self, pair: Factors, index: int, rank: int) -> Factors:
        """The best of that rank for one of its pairs."""
        return pair.truncated(rank)

    def weighed(self, pair: Factors, index: int) -> Factors:
        """A pair whose norm is the one that matters."""
        return pair

    def spectrum(self) -> list[float]:
        """For each unit of rank, the norm of the unscaled update's part that it holds."""
        pairs = self.pairs(self.base() if self.base and self._has_base_init else None)
        squares = torch.stack(
            [self.weighed(pair, i).singular_values().square() for i, pair in enumerate(pairs)]
        ).sum(0)
        values: list[float] = squares.view(-1, self.module.packing.width).sum(1).sqrt().tolist()
        return values[: self.max_rank]

    @property
    def working_bytes(self) -> int:
        """Roughly, while it is reduced."""
        whole = 4 * math.prod(self.update.shape) if self.base else 0
        return 12 * (self.update.rank or 0) * sum(self.update.shape) + whole


@dataclass(frozen=True, eq=False, kw_only=True)
class CalibratedModule(ResizeModule):
    """Its error is that of its outputs on some data."""

    roots: torch.Tensor  # for each pair, the root of the second moments of `down`'s outputs

    def weighed(self, pair: Factors, index: int) -> Factors:
        return Factors(pair.up, self.roots[index].to(pair.up))

    def truncated(self, pair: Factors, index: int, rank: int) -> Factors:
        basis = torch.linalg.qr(self.weighed(pair, index).truncated(rank).up).Q
        return Factors(basis, basis.T @ pair.up @ pair.down).truncated(rank).padded(rank)


class FullRankModule(ResizeModule):
    """Its update has no thin factors, and is formed whole."""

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


def resize_modules_of(
    adapter: Adapter, device: str = "cpu", bases: Mapping[Module, WeightLoader] | None = None
) -> list[ResizeModule]:
    double = any(t.dtype.name == "float64" for m in adapter.modules for t in m.tensors.values())
    precision = Precision(double, "cpu" if device == "mps" else device)  # mps has no float64
    return [
        kind(m, m.update, precision, (bases or {}).get(m) if m.needs_base else None)
        for m in adapter.modules
        for kind in [ResizeModule if isinstance(m.update, LowRankUpdate) else FullRankModule]
        if m.has_factors
    ]
