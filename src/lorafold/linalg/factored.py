"""The SVD of `up @ down`, and distances between such products, without forming one.

Everything goes through the factors' rank × rank Gram matrices. Squaring costs half of float64's
digits, which leaves more than float32 factors have, and takes a fraction of the time of QR.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from lorafold.deferred import torch

_NOISE = 3e-8  # singular values below this share of the factors' size are rounding
_BAND = 64
_CHUNK_ROWS = 1024  # of a factor, widened to float64 at a time


@dataclass(frozen=True)
class Factors:
    up: torch.Tensor  # (out, rank)
    down: torch.Tensor  # (rank, in)

    @property
    def rank(self) -> int:
        return len(self.down)

    @cached_property
    def _grams(self) -> tuple[torch.Tensor, torch.Tensor]:
        return gram_of(self.up), gram_of(self.down.T)

    @cached_property
    def _roots(self) -> tuple[torch.Tensor, torch.Tensor]:
        return _root(self._grams[0]), _root(self._grams[1])

    @property
    def squared_norm(self) -> float:
        """0 where the parts cancel, as those of an adapter less itself do."""
        products = self._grams[0] * self._grams[1]
        total, parts = products.sum().item(), products.trace().item()
        return total if total > _NOISE**2 * parts else 0.0

    def squared_distance(self, other: Factors) -> float:
        cross = (_inner(self.up, other.up) * _inner(self.down.T, other.down.T)).sum().item()
        return max(0.0, self.squared_norm + other.squared_norm - 2 * cross)

    def singular_values(self) -> torch.Tensor:
        """Falling, one for each unit of rank."""
        return self._denoised(torch.linalg.svdvals(self._roots[0] @ self._roots[1].T))

    def truncated(self, rank: int) -> Factors:
        """The closest product of that rank. Each factor takes the root of the singular values."""
        of_up, of_down = self._roots
        left, values, right = torch.linalg.svd(of_up @ of_down.T)
        values = self._denoised(values[:rank])
        weights = values.rsqrt().masked_fill_(values == 0, 0.0)
        # This gives both factors elements of one size, as far as can be from a type's two ends.
        tilt = (max(1, len(self.up)) / max(1, self.down.shape[1])) ** 0.25
        return Factors(
            _mixed(self.up, of_down.T @ right[:rank].T * weights * tilt),
            _mixed(self.down.T, of_up.T @ left[:, :rank] * weights / tilt).T,
        )

    def _denoised(self, values: torch.Tensor) -> torch.Tensor:
        size = (self._grams[0].diagonal() @ self._grams[1].diagonal()).sqrt()
        return values.masked_fill(values <= _NOISE * size, 0.0)

    def times(self, factor: float) -> Factors:
        if factor == 1:
            return self
        root = abs(factor) ** 0.5
        return Factors(self.up * (root if factor > 0 else -root), self.down * root)

    def padded(self, rank: int) -> Factors:
        pad, extra = torch.nn.functional.pad, rank - self.rank
        return (
            Factors(pad(self.up, (0, extra)), pad(self.down, (0, 0, 0, extra))) if extra else self
        )

    def __add__(self, other: Factors) -> Factors:
        return Factors(torch.cat([self.up, other.up], 1), torch.cat([self.down, other.down]))


def gram_of(tall: torch.Tensor, widened: bool = True) -> torch.Tensor:
    """It is symmetric, so only the bands on and below its diagonal are computed."""
    dtype, band = (torch.float64, _BAND) if widened else (tall.dtype, 3 * _BAND)
    gram = tall.new_zeros(tall.shape[1], tall.shape[1], dtype=dtype)
    for rows in _chunks(tall) if widened else [tall]:
        for start in range(0, len(gram), band):
            stop = start + band
            gram[start:stop, :stop].addmm_(rows[:, start:stop].T, rows[:, :stop])
    return gram.tril() + gram.tril(-1).T


def _inner(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    inner = first.new_zeros(first.shape[1], second.shape[1], dtype=torch.float64)
    for ours, theirs in zip(_chunks(first), _chunks(second), strict=True):
        inner.addmm_(ours.T, theirs)
    return inner


def _mixed(tall: torch.Tensor, mixer: torch.Tensor) -> torch.Tensor:
    mixed = tall.new_empty(len(tall), mixer.shape[1])
    for rows, out in zip(_chunks(tall), mixed.split(_CHUNK_ROWS), strict=True):
        out.copy_(rows @ mixer)
    return mixed


def _chunks(tall: torch.Tensor) -> Iterator[torch.Tensor]:
    return (rows.double() for rows in tall.split(_CHUNK_ROWS))


def _root(gram: torch.Tensor) -> torch.Tensor:
    """S with SᵀS = gram. Scaling to a unit diagonal keeps small columns beside large ones."""
    lengths = gram.diagonal().sqrt()
    safe = lengths.masked_fill(lengths == 0, 1.0)
    values, vectors = torch.linalg.eigh(gram / safe / safe[:, None])
    root: torch.Tensor = values.clamp_min(0).sqrt()[:, None] * vectors.T * lengths
    return root
