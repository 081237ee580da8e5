"""How a module's `up` and `down` tensors hold one or more low-rank pairs, at any rank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from lorafold.call_log import has_option
from lorafold.deferred import torch
from lorafold.errors import MismatchError
from lorafold.linalg.factored import Factors
from lorafold.methods.lora import Lora
from lorafold.placement import IndexMap, as_slice


class _PairIndices(NamedTuple):
    """Where one pair lies in the stored factors. It has all columns of `down`."""

    up_rows: range
    up_columns: range
    down_rows: range


@dataclass(frozen=True)
class Packing:
    """The way in which stored factors hold low-rank pairs. This plain one holds a single pair."""

    @property
    def width(self) -> int:
        """The number of columns of a pair's `up` that one unit of rank takes."""
        return 1

    def spread(self) -> tuple[int, int]:
        """Returns how many columns of `up` and rows of `down` one unit of rank takes in all."""
        return self.width, self.width

    def factor_shapes(
        self, weight_shape: tuple[int, ...], rank: int, transposed_factors: Sequence[str] = ()
    ) -> dict[str, tuple[int, ...]]:
        """Returns the stored shapes of `down` and `up`, for a weight of (out, in, *kernel)."""
        columns, rows = (rank * spread for spread in self.spread())
        outs, *others = weight_shape
        shapes = {"down": (rows, *others), "up": (outs, columns, *[1] * len(others[1:]))}
        return {r: shape[::-1] if r in transposed_factors else shape for r, shape in shapes.items()}

    def from_stored(self, up: torch.Tensor, down: torch.Tensor) -> Factors:
        """Returns the two matrices that `split` takes, given the tensors as a file has them."""
        return Factors(up, down)

    def to_stored(self, packed: Factors) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns `up` and `down` in the order of a file. It undoes `from_stored`."""
        return packed.up, packed.down

    def split(self, stored: Factors) -> list[Factors]:
        """Returns views of the pairs in factors that are in memory."""
        if len(indices := self._pair_indices(*stored.up.shape)) == 1:
            return [stored]  # which keeps the Gram matrices that it has computed
        return [
            Factors(stored.up[as_slice(rows), as_slice(columns)], stored.down[as_slice(inner)])
            for rows, columns, inner in indices
        ]

    def split_on_disk(self, stored: Lora) -> list[Lora]:
        """Returns the pairs in stored factors, without reading them."""
        return [
            Lora(stored.up.cut(rows, columns), stored.down.cut(inner))
            for rows, columns, inner in self._pair_indices(*stored.up.shape)
        ]

    def join(self, pairs: Sequence[Factors]) -> Factors:
        """Returns the factors that store pairs of one rank. It undoes `split`."""
        return pairs[0]

    def _pair_indices(self, height: int, width: int) -> list[_PairIndices]:
        """Returns where each pair lies, given the shape of the stored `up`."""
        return [_PairIndices(range(height), range(width), range(width))]


@dataclass(frozen=True)
class ExpertPacking(Packing):
    """A pair for each expert, in consecutive rows of `down` and strided columns of `up`."""

    count: int

    def spread(self) -> tuple[int, int]:
        return self.count, self.count

    def join(self, pairs: Sequence[Factors]) -> Factors:
        up = torch.stack([pair.up for pair in pairs], dim=2).flatten(1)
        return Factors(up, torch.cat([pair.down for pair in pairs]))

    def _pair_indices(self, height: int, width: int) -> list[_PairIndices]:
        rank = width // self.count
        return [
            _PairIndices(
                range(height), range(e, width, self.count), range(e * rank, (e + 1) * rank)
            )
            for e in range(self.count)
        ]


@dataclass(frozen=True)
class FusedPacking(Packing):
    """A pair for each adapted part of a fused weight, such as Q and V, both stacked by rows."""

    count: int
    shares: tuple[int, ...] | None = None  # the rows of `up` that each part has
    runs: tuple[tuple[IndexMap, ...], ...] | None = None  # where each part's rows go in the weight
    height: int | None = None  # the rows of the whole weight

    def spread(self) -> tuple[int, int]:
        return 1, self.count

    def join(self, pairs: Sequence[Factors]) -> Factors:
        return Factors(torch.cat([pair.up for pair in pairs]), torch.cat([p.down for p in pairs]))

    def _pair_indices(self, height: int, width: int) -> list[_PairIndices]:
        if self.shares is None and self.count > 1:
            options = "--base and --fused-parts" if has_option("--base") else "--fused-parts"
            raise MismatchError(
                "the adapter's files do not tell the rows of Q, K and V apart; keep the trainer's "
                f"YAML files beside the adapter, or pass {options}"
            )
        shares = self.shares or (height,)
        return [
            _PairIndices(range(end - share, end), range(width), range(n * width, (n + 1) * width))
            for n, (share, end) in enumerate(zip(shares, accumulate(shares), strict=True))
        ]


@dataclass(frozen=True)
class KernelPacking(Packing):
    """loralib's single pair, whose product has a convolution's elements but not its shape."""

    kernel: int | None = None  # known from the base; 0 for a layer that is no convolution
    otherwise: Packing | None = None  # the packing to use if the weight is larger than the product

    @property
    def width(self) -> int:
        return self.kernel or 1
