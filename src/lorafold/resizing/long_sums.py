"""Reduces the sum of many adapters in time that is linear in their number."""

from __future__ import annotations

from lorafold.deferred import torch
from lorafold.linalg import subspace
from lorafold.linalg.factored import Factors
from lorafold.quantisation.rounding import seeded
from lorafold.resizing.modules import ResizeModule


class SummedModule(ResizeModule):
    """A module that holds the factors of several adapters side by side.

    Where its rank is far above the one asked for, only its leading directions are sought. The
    result hardly depends on where that search starts, so `--seed` has no say in it.
    """

    def leading(
        self, weight: torch.Tensor | None, rank: int, seed: int
    ) -> tuple[list[Factors], float]:
        rank *= self.module.packing.width
        found = [
            subspace.leading(pair, rank, seeded(0, self.module.name, index))
            if subspace.is_quicker(pair, rank)
            else (pair, 0.0)
            for index, pair in enumerate(self.pairs(weight))
        ]
        return [pair for pair, _ in found], sum(rest for _, rest in found)


def as_summed(resizable: ResizeModule) -> ResizeModule:
    """Returns a `SummedModule` for a module with thin factors, and any other as it is."""
    return SummedModule(**vars(resizable)) if type(resizable) is ResizeModule else resizable
