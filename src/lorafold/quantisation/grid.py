"""Defines a grid, which is the set of values that one tile of a weight can be stored as."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from lorafold.deferred import torch


class QuantisedTile(NamedTuple):
    """Some rows of a weight as they are stored: a grid, and the codes that pick values from it."""

    grid: Grid
    codes: torch.Tensor


class GridSteps(NamedTuple):
    """The places of some values between their two neighbours on a grid.

    Each of `counts` is a value counted in steps of the grid, so the whole numbers below and above
    it are its neighbours. `settle` turns such whole numbers into a tile, and may overwrite them.
    """

    counts: torch.Tensor
    settle: Callable[[torch.Tensor], QuantisedTile]


class Grid(ABC):
    """The values that one tile of a weight can hold, each of which has a code.

    A grid says what can be stored and where a value lies among that. `round_tile` decides what is
    stored. A `target` is the tile's exact values, (rows, width), and no method changes it. Most
    codecs need no grid of their own, and use `ScaledGrid`.
    """

    wider_dtype: ClassVar[str] = "float32"  # the `--dtype` to suggest after an overflow

    @property
    @abstractmethod
    def name(self) -> str:
        """The type of the codes, as messages call it."""

    @abstractmethod
    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        """Returns the values that the codes stand for, as (rows, width) on the codes' device."""

    def decode_into(self, codes: torch.Tensor, out: torch.Tensor) -> None:
        """Writes the values that the codes stand for into a flat float32 tensor."""
        out.copy_(self.decode(codes).reshape(-1))

    @abstractmethod
    def nearest(self, target: torch.Tensor) -> torch.Tensor:
        """Returns the code of the value that is nearest to each of the target's."""

    def shortcut(
        self, target: torch.Tensor, old_codes: torch.Tensor | None
    ) -> QuantisedTile | None:
        """Returns just what `round_tile` would, rounding to nearest, but in fewer passes.

        It returns None for any tile that is out of the ordinary, such as one that cannot be stored.
        """
        return None

    def rounds_back_to(self, codes: torch.Tensor) -> bool:
        """Returns whether `nearest` is sure to give these very codes for their own values."""
        return False

    def steps(self, target: torch.Tensor) -> GridSteps | None:
        """Returns where the target lies between its neighbours, for stochastic rounding.

        It returns None if the target can only be rounded to nearest.
        """
        return None

    def fitted_to(self, target: torch.Tensor) -> Grid:
        """Returns a grid whose range holds the target: this one, or one with new scales.

        If the scales that this takes cannot be stored, the result's `is_finite` is false.
        """
        return self

    def afresh(self, target: torch.Tensor, peak: float | None) -> Grid:
        """Returns a grid of this format that is made for the target, whatever this one's scales.

        It may leave a few values outside its range, if that lowers the error. `peak` is the largest
        magnitude in the whole tensor, and is given only for a weight with `has_tensor_scale`.
        """
        return self.fitted_to(target)

    def closer_to(self, target: torch.Tensor, codes: torch.Tensor) -> Grid:
        """Returns a grid whose scales bring the nearest codes closer to the target, or this one."""
        return self

    @property
    def is_finite(self) -> bool:
        """Whether all of the grid's scales and offsets are finite in their stored types."""
        return True

    def sharing(self, other: Grid) -> Grid:
        """Returns this grid with `other`'s values of the scales that a whole tensor shares.

        It returns this very grid if they are equal already. It is called only for a weight that
        has `has_tensor_scale`.
        """
        return self


def codes_where(is_kept: torch.Tensor, kept: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """Chooses between two tiles of codes, as `torch.where` does. In torch 2.6, that lacks fp8."""
    bits = torch.uint8 if others.itemsize == 1 else others.dtype
    return torch.where(is_kept, kept.to(others).view(bits), others.view(bits)).view(others.dtype)
