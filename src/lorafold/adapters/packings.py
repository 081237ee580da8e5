"""How a module's `up` and `down` tensors hold its low-rank pairs, at any rank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.errors import MismatchError
from lorafold.linalg.factored import Factors
from lorafold.placement import IndexMap


@dataclass(frozen=True)
class Packing:
    """One pair."""

    @property
    def width(self) -> int:
        """How many columns of a pair's `up` one unit of rank takes."""
        return 1

    def spread(self) -> tuple[int, int]:
        """How many columns of the stored `up`, and rows of the stored `down`, it takes."""
        return self.width, self.width

    def split(self, stored: Factors) -> list[Factors]:
        return [stored]

    def join(self, pairs: Sequence[Factors]) -> Factors:
        return pairs[0]


@dataclass(frozen=True)
class ExpertPacking(Packing):
    """PEFT gives an expert consecutive rows of `down`, but strided columns of `up`."""

    count: int

    def spread(self) -> tuple[int, int]:
        return self.count, self.count

    def split(self, stored: Factors) -> list[Factors]:
        downs = stored.down.chunk(self.count)
        return [Factors(stored.up[:, e :: self.count], down) for e, down in enumerate(downs)]

    def join(self, pairs: Sequence[Factors]) -> Factors:
        up = torch.stack([pair.up for pair in pairs], dim=2).flatten(1)
        return Factors(up, torch.cat([pair.down for pair in pairs]))


@dataclass(frozen=True)
class FusedPacking(Packing):
    """A pair for each adapted part of a fused weight. Both factors are stacked by rows."""

    count: int
    shares: tuple[int, ...] | None = None  # the rows of `up` that each part has
    runs: tuple[tuple[IndexMap, ...], ...] | None = None  # where each part's rows go in the weight
    height: int | None = None  # of the weight

    def spread(self) -> tuple[int, int]:
        return 1, self.count

    def split(self, stored: Factors) -> list[Factors]:
        if self.shares is None and self.count > 1:
            raise MismatchError(
                "the files do not tell the rows of Q, K and V apart; keep the trainer's YAML files "
                "beside the adapter, or pass --base and --fused-parts"
            )
        ups = stored.up.split(list(self.shares or [len(stored.up)]))
        return [Factors(*pair) for pair in zip(ups, stored.down.chunk(self.count), strict=True)]

    def join(self, pairs: Sequence[Factors]) -> Factors:
        return Factors(torch.cat([pair.up for pair in pairs]), torch.cat([p.down for p in pairs]))


@dataclass(frozen=True)
class KernelPacking(Packing):
    """loralib's pair. For a convolution its product is the kernel only in the order of elements."""

    kernel: int | None = None  # known from the base; 0 for a layer that is no convolution
    otherwise: Packing | None = None  # if the product has fewer elements than the weight

    @property
    def width(self) -> int:
        return self.kernel or 1
