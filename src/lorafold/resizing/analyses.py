"""Finds a module's singular values in a way that spares its reduction a second SVD."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lorafold.deferred import torch
from lorafold.errors import OutputError
from lorafold.linalg.factored import Decomposition, Factors
from lorafold.resizing.long_sums import SummedModule
from lorafold.resizing.modules import ResizeModule
from lorafold.storage.sources import in_memory
from lorafold.storage.spill import Spill
from lorafold.storage.tensors import LazyTensor


@dataclass(frozen=True)
class ModuleAnalysis:
    """A module's singular values, with the decompositions of its pairs if those were kept."""

    spectrum: Sequence[float]
    mixes: LazyTensor | None = None  # (pairs, 2, rank, the highest rank that it may get)
    squared_norms: Sequence[float] = ()  # of each pair

    @staticmethod
    def of(resizable: ResizeModule, highest: int | None) -> ModuleAnalysis:
        """Analyses a module. With the `highest` rank that it may get, its SVDs are kept."""
        # Other kinds of module are formed whole.
        if highest is None or type(resizable) not in (ResizeModule, SummedModule):
            return ModuleAnalysis(array("d", resizable.spectrum()))
        pairs, columns = resizable.own_pairs(), highest * resizable.module.packing.width
        values, svds = zip(*(pair.decomposed() for pair in pairs), strict=True)
        return ModuleAnalysis(
            array("d", resizable.pooled(values)),
            in_memory("mixes", torch.stack([svd.mixes[:, :, :columns] for svd in svds])),
            [svd.squared_norm for svd in svds],
        )

    def spilled(self, spill: Spill) -> ModuleAnalysis:
        """Returns the analysis with its decompositions in `spill`, or without, if that is full."""
        try:
            return replace(self, mixes=self.mixes and spill.put("mixes", self.mixes.load()))
        except OutputError:  # they only save time
            return ModuleAnalysis(self.spectrum)

    def decomposed(self, pairs: Sequence[Factors]) -> list[Factors]:
        """Returns the module's pairs, each with the decomposition that was kept for it."""
        assert self.mixes
        return [
            replace(pair, known=Decomposition(mixes.to(pair.up.device), squared_norm))
            for pair, mixes, squared_norm in zip(
                pairs, self.mixes.load(), self.squared_norms, strict=True
            )
        ]
