"""Rounds exact values to what can be stored.

`round_tile` rounds every tile that a merge computes, to floats and to codes alike. It alone
chooses between a value's neighbours, draws the random numbers for that, and refuses overflow.
"""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.errors import OutputError, UsageError
from lorafold.linalg.precision import all_finite
from lorafold.quantisation.grid import Grid, GridSteps, QuantisedTile, codes_where
from lorafold.storage.dtypes import DTYPES, DType

LOW_SHARE_KEPT = 0.9  # a report warns if less than this share of an update survives rounding
_OUTPUT_TYPES = ("float64", "float32", "bfloat16", "float16")
_SHORT_NAMES = {"fp64": "float64", "fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class Rounding:
    """The choices that decide how a merge rounds: to nearest, or stochastically from a seed.

    Its repr is part of a resumable job's identity. So every further input of rounding is a field
    here, with a repr that tells any two values apart (for a tensor, a digest).
    """

    mode: str = "nearest"
    seed: int = 0

    def __post_init__(self) -> None:
        if self.mode not in ("nearest", "stochastic"):
            raise UsageError(f"--rounding is nearest or stochastic, not {self.mode!r}")


class NotFiniteError(Exception):
    """A tile holds NaN or infinite values that cannot be passed on."""


class TileOverflowError(Exception):
    """A tile is too large for its type. The message is what follows the weight's name."""


@dataclass(frozen=True, eq=False)
class FloatGrid(Grid):
    """All the numbers of a plain float type. A code is the number itself, and tiles are flat.

    Codes are written into `buffer`, so they are valid only until the next tile is rounded.
    """

    buffer: torch.Tensor
    keeps_infinities: bool  # whether the old values may be infinite, as those of a mask are

    @property
    def name(self) -> str:
        return str(self.buffer.dtype).removeprefix("torch.")

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return codes

    def nearest(self, target: torch.Tensor) -> torch.Tensor:
        return self.buffer[: len(target)].copy_(target)

    def steps(self, target: torch.Tensor) -> GridSteps | None:
        if self.buffer.itemsize >= target.itemsize:
            return None
        gaps = spacing(target, torch.finfo(self.buffer.dtype))
        return GridSteps(
            target / gaps, lambda whole: QuantisedTile(self, self.nearest(whole.mul_(gaps)))
        )


def round_tile(
    target: torch.Tensor,
    grid: Grid,
    old_codes: torch.Tensor | None,
    rounding: Rounding,
    place: tuple[str, int],
    fitted: Grid | None = None,
) -> QuantisedTile:
    """Returns the grid and the codes in which a tile's exact values are stored.

    `grid` and `old_codes` are the tile as the base stores it; `old_codes` is None if a scale that
    the whole tensor shares has grown since. `place` is the tensor's key and the tile's first
    element, which with the seed fix the random numbers. `fitted` is the grid to round to, if the
    caller has chosen one; otherwise it is the old grid, grown to hold the target.

    Raises `NotFiniteError` or `TileOverflowError` for values that cannot be stored.
    """
    is_float, is_nearest = isinstance(grid, FloatGrid), rounding.mode == "nearest"
    if is_nearest and not fitted and (quick := grid.shortcut(target, old_codes)):
        return quick
    if not is_float and not fitted:
        require_finite(target)
    fitted = fitted or grid.fitted_to(target)
    if not fitted.is_finite:
        raise TileOverflowError(f"overflows {fitted.name}; use --dtype {fitted.wider_dtype}")

    if not is_nearest and (steps := fitted.steps(target)):
        tile = steps.settle(_up_or_down(steps.counts, seeded(rounding.seed, *place), is_float))
    else:
        tile = QuantisedTile(fitted, fitted.nearest(target))

    if isinstance(grid, FloatGrid):
        assert old_codes is not None
        _check_floats(target, grid, old_codes, tile.codes)
    elif tile.grid is grid and old_codes is not None:
        if is_nearest and grid.rounds_back_to(old_codes):
            return tile
        # A value that has not moved keeps its code, also where several codes stand for it.
        old_codes = old_codes.to(tile.codes)
        is_unmoved = grid.decode(old_codes) == target
        return QuantisedTile(grid, codes_where(is_unmoved, old_codes, tile.codes))
    return tile


def require_finite(target: torch.Tensor) -> None:
    """Raises `NotFiniteError` unless a grid of codes can be fitted to the tile."""
    if not (math.isfinite(_norm(target)) or all_finite(target)):
        raise NotFiniteError


def _up_or_down(counts: torch.Tensor, generator: torch.Generator, is_float: bool) -> torch.Tensor:
    """Rounds each count to a whole number on either side, without bias, and overwrites `counts`.

    The two formulas have the same distribution but read a draw in opposite directions. Both stay
    so that a seed goes on giving the bytes that it has always given.
    """
    draws = torch.rand(counts.shape, generator=generator, dtype=torch.float32).to(counts.device)
    if is_float:
        below = counts.floor()
        return below.add_(draws < counts.sub_(below))
    return counts.add_(draws).floor_()


def _norm(tile: torch.Tensor) -> float:
    """Returns the Euclidean norm, which bounds every value and is quicker than their maximum."""
    flat = tile.flatten()
    return math.sqrt(flat.dot(flat))


def _check_floats(
    target: torch.Tensor, grid: FloatGrid, old: torch.Tensor, new: torch.Tensor
) -> None:
    """Passes the base's own infinities on into `new`, and refuses any that rounding has made."""
    if _norm(target) < torch.finfo(new.dtype).max:
        return
    was_finite = old.isfinite().to(new.device)
    if not grid.keeps_infinities and not was_finite.all():
        raise NotFiniteError
    new.copy_(torch.where(was_finite, new, target.to(new.dtype)))
    if (is_lost := was_finite & ~new.isfinite()).any():
        worst = target[is_lost].abs().max().item()
        wider = "--dtype bfloat16 or float32" if worst < 1e38 else "a lower strength"
        raise TileOverflowError(f"overflows {grid.name}, at {worst:.3g}; use {wider}")


def cast_checked(values: torch.Tensor, dtype: DType, name: str) -> torch.Tensor:
    """Returns a whole tensor in another float type, rounded to nearest, dense and on the CPU.

    Raises `OutputError`, naming the tensor, if finite values are too large for the type.
    """
    result = values.to("cpu", dtype.native).contiguous()
    low, high = torch.aminmax(values) if values.numel() else values.new_zeros(2)
    if torch.finfo(dtype.native).max < (worst := max(-low.item(), high.item())) < math.inf:
        raise OutputError(f"{name} overflows {dtype.name}, at {worst:.3g}; use --dtype float32")
    return result


def parse_dtype(dtype: object) -> DType | None:
    """Returns the float type that a `--dtype` option or a torch dtype names, or None for None."""
    if dtype is None:
        return None
    name = str(dtype).removeprefix("torch.")
    name = _SHORT_NAMES.get(name, name)
    if name not in _OUTPUT_TYPES:
        raise UsageError(f"--dtype is one of {', '.join(_OUTPUT_TYPES)}, not {name!r}")
    return DTYPES[name]


def seeded(seed: int, *place: object) -> torch.Generator:
    """Returns a random generator that depends only on the seed and on a place in the work.

    The numbers are then the same whichever thread or machine does that work, and whenever.
    """
    text = f"({', '.join([str(seed), *map(repr, place)])})"  # a NumPy seed's repr names its type
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest, "little"))


def spacing(values: torch.Tensor, target: torch.finfo) -> torch.Tensor:
    """Returns the gap between the numbers of type `target` around each float32 or float64 value."""
    integer, exponent_bits = (
        (torch.int64, 0x7FF << 52) if values.itemsize == 8 else (torch.int32, 0xFF << 23)
    )
    binade = (values.view(integer) & exponent_bits).view(values.dtype)
    return binade.clamp_(target.smallest_normal, target.max).mul_(target.eps)
