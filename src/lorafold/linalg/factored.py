"""Computes the SVD of `up @ down`, and distances between such products, without forming one.

Everything goes through the (rank, rank) Gram matrices upᵀ·up and down·downᵀ. With roots A and B
such that AᵀA and BᵀB are those two, the small matrix A·Bᵀ has the same singular values as up·down.
Squaring costs half of float64's digits, which leaves more than float32 factors have, and takes a
fraction of the time of QR.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lorafold.deferred import torch

NOISE = 3e-8  # singular values below this share of the factors' size are rounding noise
_BAND = 64  # the rows of a Gram matrix that one product computes
_CHUNK_ROWS = 1024  # the rows of a factor that are widened to float64 at a time


class Decomposition(NamedTuple):
    """What the SVD of a product leaves to be remembered, which is far smaller than its factors.

    With the first k columns of both mixes, up·mixes[0] and downᵀ·mixes[1] are the factors of the
    closest product of rank k.
    """

    mixes: torch.Tensor  # (2, rank, at most rank), in float64
    squared_norm: float


@dataclass(frozen=True)
class Factors:
    """A matrix of shape (out, in), held as the product of two thin factors, `up @ down`."""

    up: torch.Tensor  # (out, rank)
    down: torch.Tensor  # (rank, in)
    known: Decomposition | None = None  # if it was computed from these very values before

    @property
    def rank(self) -> int:
        """The length of the axis that the factors share. The product's true rank may be lower."""
        return len(self.down)

    @cached_property
    def _grams(self) -> tuple[torch.Tensor, torch.Tensor]:
        return gram_of(self.up), gram_of(self.down.T)

    @cached_property
    def _roots(self) -> tuple[torch.Tensor, torch.Tensor]:
        return _gram_root(self._grams[0]), _gram_root(self._grams[1])

    @property
    def squared_norm(self) -> float:
        """The sum of the product's squared elements: ‖up·down‖² = Σ (upᵀ·up) ⊙ (down·downᵀ).

        It is exactly 0 where the terms cancel to rounding noise, as in an adapter minus itself.
        """
        if self.known:
            return self.known.squared_norm
        products = self._grams[0] * self._grams[1]
        total, parts = products.sum().item(), products.trace().item()
        return total if total > NOISE**2 * parts else 0.0

    def squared_distance(self, other: Factors) -> float:
        """Returns ‖P - Q‖² = ‖P‖² + ‖Q‖² - 2·⟨P, Q⟩, for this product P and the other's Q."""
        if torch.equal(self.up, other.up) and torch.equal(self.down, other.down):
            return 0.0
        cross = (_inner(self.up, other.up) * _inner(self.down.T, other.down.T)).sum().item()
        return max(0.0, self.squared_norm + other.squared_norm - 2 * cross)

    def singular_values(self) -> torch.Tensor:
        """Returns the product's singular values: (rank,), falling, in float64, with noise as 0."""
        return self._denoised(torch.linalg.svdvals(self._roots[0] @ self._roots[1].T))

    def decomposed(self) -> tuple[torch.Tensor, Decomposition]:
        """Returns the singular values, and the decomposition from which `truncated` works.

        For the SVD U·S·Vᵀ, the new factors are U·√S·t and √S·Vᵀ/t, where t = (out/in)^¼. From the
        small SVD A·Bᵀ = L·S·Rᵀ, U·√S is up·Bᵀ·R/√S and V·√S is downᵀ·Aᵀ·L/√S.
        """
        up_root, down_root = self._roots
        left, values, right = torch.linalg.svd(up_root @ down_root.T)
        values = self._denoised(values)
        weights = values.rsqrt().masked_fill_(values == 0, 0.0)
        # Gives the elements of both factors the same typical size, which keeps them as far as
        # possible from overflow and underflow in a narrow type.
        balance = (max(1, len(self.up)) / max(1, self.down.shape[1])) ** 0.25
        mixes = down_root.T @ right.T * weights * balance, up_root.T @ left * weights / balance
        return values, Decomposition(torch.stack(mixes), self.squared_norm)

    def truncated(self, rank: int) -> Factors:
        """Returns the factors of the closest product of that rank: (out, rank) and (rank, in)."""
        mixes = (self.known or self.decomposed()[1]).mixes
        assert mixes.shape[2] >= min(rank, self.rank)
        up_mix, down_mix = mixes[:, :, :rank].contiguous()
        return Factors(
            _product_in_float64(self.up, up_mix), _product_in_float64(self.down.T, down_mix).T
        )

    def _denoised(self, values: torch.Tensor) -> torch.Tensor:
        """Returns singular values with those set to 0 that are only rounding noise."""
        size = (self._grams[0].diagonal() @ self._grams[1].diagonal()).sqrt()
        return values.masked_fill(values <= NOISE * size, 0.0)

    def times(self, factor: float) -> Factors:
        """Returns the factors of the product times a number.

        Each takes its root, and `up` its sign.
        """
        if factor == 1:
            return self
        root = abs(factor) ** 0.5
        return Factors(self.up * (root if factor > 0 else -root), self.down * root)

    def padded(self, rank: int) -> Factors:
        """Returns the same product at a higher rank, with zeros added to both factors."""
        pad, extra = torch.nn.functional.pad, rank - self.rank
        return (
            Factors(pad(self.up, (0, extra)), pad(self.down, (0, 0, 0, extra))) if extra else self
        )

    def __add__(self, other: Factors) -> Factors:
        """Returns the factors of the sum of two products, whose rank is the sum of their ranks."""
        return Factors(torch.cat([self.up, other.up], 1), torch.cat([self.down, other.down]))


def gram_of(tall: torch.Tensor, widened: bool = True) -> torch.Tensor:
    """Returns the Gram matrix XᵀX: (n, n) of X: (rows, n).

    It is summed in float64 if `widened`, and else in X's own type. It is symmetric, so only the
    bands on and below its diagonal are computed.
    """
    dtype, band = (torch.float64, _BAND) if widened else (tall.dtype, 3 * _BAND)
    gram = tall.new_zeros(tall.shape[1], tall.shape[1], dtype=dtype)
    for rows in _float64_chunks(tall) if widened else [tall]:
        for start in range(0, len(gram), band):
            stop = start + band
            gram[start:stop, :stop].addmm_(rows[:, start:stop].T, rows[:, :stop])
    for start in range(0, len(gram), band):  # mirrored in place, since it may be large
        own = slice(start, start + band)
        gram[:start, own] = gram[own, :start].T
        gram[own, own] = gram[own, own].tril() + gram[own, own].tril(-1).T
    return gram


def _inner(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Returns firstᵀ·second in float64, for two matrices with the same number of rows."""
    inner = first.new_zeros(first.shape[1], second.shape[1], dtype=torch.float64)
    for ours, theirs in zip(_float64_chunks(first), _float64_chunks(second), strict=True):
        inner.addmm_(ours.T, theirs)
    return inner


def _product_in_float64(tall: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """Returns tall·matrix, computed in float64 and stored in the type of `tall`."""
    product = tall.new_empty(len(tall), matrix.shape[1])
    for rows, out in zip(_float64_chunks(tall), product.split(_CHUNK_ROWS), strict=True):
        out.copy_(rows @ matrix)
    return product


def _float64_chunks(tall: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields a matrix's rows in float64, in chunks that are valid until the next one is taken."""
    buffer = torch.empty_like(tall[:_CHUNK_ROWS], dtype=torch.float64)
    return (buffer[: len(rows)].copy_(rows) for rows in tall.split(_CHUNK_ROWS))


def _gram_root(gram: torch.Tensor) -> torch.Tensor:
    """Returns a square matrix S with SᵀS = gram.

    The Gram matrix is first scaled to a unit diagonal, so that small columns keep their precision
    beside large ones.
    """
    lengths = gram.diagonal().sqrt()
    safe = lengths.masked_fill(lengths == 0, 1.0)
    values, vectors = torch.linalg.eigh(gram / safe / safe[:, None])
    root: torch.Tensor = values.clamp_min(0).sqrt()[:, None] * vectors.T * lengths
    return root
