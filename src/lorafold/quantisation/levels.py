"""Defines what a code stands for before it is scaled: an integer, a float, or a table's entry."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

from lorafold.deferred import torch
from lorafold.quantisation.rounding import spacing
from lorafold.storage.dtypes import DType

CodesAt = Callable[["torch.Tensor"], "torch.Tensor"]
_MOST_CELLS = 2**12
_FLOAT4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Levels(ABC):
    """The numbers that codes stand for, before a grid applies its scales and offsets.

    `positions` are float32 numbers on the levels' own scale, of any shape, and may be overwritten.
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """The type of the codes, as messages call it."""

    @property
    @abstractmethod
    def ends(self) -> tuple[float, float]:
        """The lowest level and the highest."""

    @property
    @abstractmethod
    def reach(self) -> tuple[float, float]:
        """The range that counts as held, which is half a step beyond each end."""

    @abstractmethod
    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        """Returns each code's level, in a new, dense float32 tensor."""

    def decode_into(self, codes: torch.Tensor, out: torch.Tensor) -> None:
        """Writes each code's level into a float32 tensor of the same shape."""
        out.copy_(self.decode(codes))

    @abstractmethod
    def nearest(self, positions: torch.Tensor) -> torch.Tensor:
        """Returns the code of the level that is nearest to each position."""

    @abstractmethod
    def steps(self, positions: torch.Tensor) -> tuple[torch.Tensor, CodesAt]:
        """Returns the positions counted in steps, and a function from whole counts to codes."""


@dataclass(frozen=True)
class IntegerLevels(Levels):
    """The integers from `low` to `high`, both included. A code is the integer itself.

    New codes have the first of uint8, int8 and int32 that holds the range.
    """

    low: int
    high: int

    @property
    def name(self) -> str:
        return f"int{(self.high - self.low).bit_length()}"

    @property
    def ends(self) -> tuple[float, float]:
        return self.low, self.high

    @property
    def reach(self) -> tuple[float, float]:
        return self.low - 0.5, self.high + 0.5

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return codes.to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    def decode_into(self, codes: torch.Tensor, out: torch.Tensor) -> None:
        out.copy_(codes)

    def nearest(self, positions: torch.Tensor) -> torch.Tensor:
        return self._codes(positions.round_())

    def steps(self, positions: torch.Tensor) -> tuple[torch.Tensor, CodesAt]:
        return positions, self._codes

    def _codes(self, whole: torch.Tensor) -> torch.Tensor:
        dtype = next(
            dtype
            for dtype in (torch.uint8, torch.int8, torch.int32)
            if torch.iinfo(dtype).min <= self.low and self.high <= torch.iinfo(dtype).max
        )
        return whole.clamp_(self.low, self.high).to(dtype)


@dataclass(frozen=True)
class Float8Levels(Levels):
    """The finite numbers of an 8-bit float type. A code is the number itself, in that type."""

    dtype: DType

    @property
    def name(self) -> str:
        return self.dtype.name

    @property
    def ends(self) -> tuple[float, float]:
        top = torch.finfo(self.dtype.native).max
        return -top, top

    @property
    def reach(self) -> tuple[float, float]:
        limits = torch.finfo(self.dtype.native)
        top = limits.max + 2 ** math.floor(math.log2(limits.max)) * limits.eps / 2
        return -top, top

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        # Looking up two codes at a time is several times as fast as torch's own cast.
        flat = codes.reshape(-1)
        if len(flat) % 2 or flat.storage_offset() % 2 or not flat.is_contiguous():
            return flat.float().view(codes.shape)
        pairs = _looked_up(_float8_pairs(codes.dtype, codes.device), flat.view(torch.uint16))
        return pairs.view(torch.float32).view(codes.shape)

    def nearest(self, positions: torch.Tensor) -> torch.Tensor:
        return positions.clamp_(*self.ends).to(self.dtype.native)

    def steps(self, positions: torch.Tensor) -> tuple[torch.Tensor, CodesAt]:
        gaps = spacing(positions, torch.finfo(self.dtype.native))
        return positions.div_(gaps), lambda whole: self.nearest(whole.mul_(gaps))


@dataclass(frozen=True)
class TableLevels(Levels):
    """The entries of a table, such as NF4's. A code is an index, and new codes are uint8.

    The table has at most 256 entries, in any order, and may repeat one.
    """

    table: Sequence[float]

    @property
    def name(self) -> str:
        return f"a table of {len(self.table)} values"

    @property
    def ends(self) -> tuple[float, float]:
        return min(self.table), max(self.table)

    @property
    def reach(self) -> tuple[float, float]:
        levels = sorted(set(self.table))
        return 1.5 * levels[0] - levels[1] / 2, 1.5 * levels[-1] - levels[-2] / 2

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return _looked_up(torch.tensor(self.table, dtype=torch.float32, device=codes.device), codes)

    def nearest(self, positions: torch.Tensor) -> torch.Tensor:
        if not (cells := _cells(tuple(self.table), positions.device)):
            counts, codes_at = self.steps(positions)
            return codes_at(counts.round_())
        places = positions.sub(cells.start).mul_(cells.per_unit).nan_to_num_(0.0)
        places = places.clamp_(0, len(cells.borders) - 1).int()
        is_above = positions.gt_(_looked_up(cells.borders, places))
        return _looked_up(cells.codes, places.add_(is_above.int(), alpha=len(cells.borders)))

    def steps(self, positions: torch.Tensor) -> tuple[torch.Tensor, CodesAt]:
        ascending = sorted(set(self.table))
        levels = positions.new_tensor(ascending)
        codes = levels.new_tensor([self.table.index(n) for n in ascending], dtype=torch.uint8)
        below = torch.bucketize(positions, levels[1:-1], out_int32=True)
        counts = positions.sub_(_looked_up(levels, below)).div_(_looked_up(levels.diff(), below))
        return counts.add_(below), lambda whole: _looked_up(codes, whole.clamp_(0, len(codes) - 1))


@dataclass(frozen=True)
class Float4Levels(TableLevels):
    """The 4-bit floats (E2M1) of MXFP4 and NVFP4. A code's top bit is its sign, also for zero."""

    table: Sequence[float] = (*_FLOAT4, *(-level for level in _FLOAT4))

    @property
    def name(self) -> str:
        return "float4"

    def nearest(self, positions: torch.Tensor) -> torch.Tensor:
        signs = positions.signbit().view(torch.uint8)
        sizes = positions.abs_()
        # Steps are 1/2 wide up to 2, then 1 up to 4, and then 2. A tie goes to the even code.
        counts = torch.minimum(sizes * 2, sizes + 2)
        torch.minimum(counts, sizes.mul_(0.5).add_(4), out=counts)
        return counts.round_().clamp_max_(7).to(torch.uint8).add_(signs, alpha=8)


class _Cells(NamedTuple):
    """Equal cells of the number line, each so narrow that only two levels can be nearest in it.

    Two look-ups and a comparison then replace a binary search.
    """

    start: float
    per_unit: float
    borders: torch.Tensor  # for each cell, the number that is halfway between its two levels
    codes: torch.Tensor  # each cell's lower code, and then each cell's upper code


@lru_cache(maxsize=64)
def _cells(table: tuple[float, ...], device: torch.device) -> _Cells | None:
    """Returns the cells for a table, or None if its levels are too uneven to need only a few."""
    ascending = sorted(set(table))
    levels = torch.tensor(ascending, dtype=torch.float64)
    if len(levels) < 2 or not levels.isfinite().all():
        return None
    per_unit = 2 / levels.diff().min().item()
    if (count := math.ceil((ascending[-1] - ascending[0]) * per_unit)) > _MOST_CELLS:
        return None
    borders = (levels[1:] + levels[:-1]) / 2
    centres = ascending[0] + (torch.arange(count, dtype=torch.float64) + 0.5) / per_unit
    lower = (centres[:, None] - borders).abs().argmin(1)
    codes = torch.tensor([table.index(level) for level in ascending], dtype=torch.uint8)
    both = torch.cat([codes[lower], codes[lower + 1]])
    return _Cells(ascending[0], per_unit, borders[lower].float().to(device), both.to(device))


@cache
def _float8_pairs(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Returns, for every two bytes, the float32 values of those two codes as one int64."""
    every_pair = torch.arange(2**16, device=device).to(torch.uint16)
    return every_pair.view(dtype).float().view(torch.int64)


def _looked_up(table: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return table.index_select(0, indices.reshape(-1).int()).view(indices.shape)
