"""How a module's `up` and `down` tensors hold its low-rank pairs, at any rank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.linalg.factored import Pair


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

    def split(self, stored: Pair) -> list[Pair]:
        return [stored]

    def join(self, pairs: Sequence[Pair]) -> Pair:
        return pairs[0]


@dataclass(frozen=True)
class Experts(Packing):
    """PEFT gives an expert consecutive rows of `down`, but strided columns of `up`."""

    count: int

    def spread(self) -> tuple[int, int]:
        return self.count, self.count

    def split(self, stored: Pair) -> list[Pair]:
        downs = stored.down.chunk(self.count)
        return [Pair(stored.up[:, e :: self.count], down) for e, down in enumerate(downs)]

    def join(self, pairs: Sequence[Pair]) -> Pair:
        up = torch.stack([pair.up for pair in pairs], dim=2).flatten(1)
        return Pair(up, torch.cat([pair.down for pair in pairs]))
