"""Finds the leading directions of a product of very many terms, without decomposing all of it.

The exact SVD of `up @ down` takes time that grows with the cube of its rank. Subspace iteration
only multiplies: by the (rank, rank) Gram matrices while those are cheaper than the product, and
beyond that by the factors. So its work has a bound that is linear in the rank.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from lorafold.deferred import torch
from lorafold.linalg import dense
from lorafold.linalg.factored import NOISE, Factors, gram_of

_LEAST_RANK = 128  # below this, the exact SVD is as quick
_GRAM_STEPS = 8  # they leave the error within 0.1% of the least, even on a flat spectrum
_FACTOR_STEPS = 20  # at most; three or four are usual
_TOLERANCE = 5e-4  # those end once a step removes less than this share of the squared error
# The least squared error, as a share of the product's squared size, that float32 measures well.
_RESOLVED = 3e-4
_TILE_ROWS = 256


class _Search(NamedTuple):
    """The pair Q·(QᵀP) that a search has found in a product P, with two measures of P."""

    found: Factors
    total: float  # ‖P‖²
    terms: float  # the same if no terms cancelled, which rounding errors are relative to


def is_quicker(pair: Factors, rank: int) -> bool:
    """Says whether `leading` is quicker than the exact SVD, for a result of that rank."""
    width = dense.sketch_width(rank)
    return pair.rank >= max(_LEAST_RANK, 4 * width) and width < min(_shape(pair))


def leading(pair: Factors, rank: int, generator: torch.Generator) -> tuple[Factors, float]:
    """Returns a thinner pair that holds the best `rank` directions, and ‖the rest‖².

    For the product P that pair is Q·(QᵀP), where Q: (out, a little more than `rank`) is
    orthonormal. So the rest has the squared norm ‖P‖² - ‖QᵀP‖², which is no estimate. Where that
    difference is too small for float32, as when the terms cancel, all is done again in float64.
    """
    outs, ins = _shape(pair)
    has_cheap_grams = 0.6 * pair.rank * (outs + ins) < outs * ins  # they are symmetric
    search = (_by_grams if has_cheap_grams else _by_factors)(pair, rank, generator)
    if search:
        found, total, terms = search
        squares = _squared_values(found)
        is_resolved = total - squares[:rank].sum() > _RESOLVED * max(total, terms)
        if is_resolved or pair.up.dtype == torch.float64:
            return found, max(0.0, total - squares.sum().item())
    if pair.up.dtype == torch.float64:  # the product is zero
        return Factors(pair.up[:, :1] * 0, pair.down[:1] * 0), 0.0
    found, rest = leading(Factors(pair.up.double(), pair.down.double()), rank, generator)
    return Factors(found.up.to(pair.up), found.down.to(pair.down)), rest


def _by_grams(pair: Factors, rank: int, generator: torch.Generator) -> _Search | None:
    """Iterates on the mix C in Q = up·C, since P·Pᵀ·up·C = up·(down·downᵀ)·(upᵀ·up)·C."""
    of_up, of_down = (gram_of(tall, widened=False).double() for tall in (pair.up, pair.down.T))
    products = of_up * of_down
    total, terms = products.sum().item(), products.trace().item()
    if not _is_measured(total, terms):
        return None
    # With columns of `up` of length 1, no term is lost for how it shares its size with `down`.
    lengths = of_up.diagonal().sqrt()[:, None]
    inverses = lengths.reciprocal().masked_fill_(lengths == 0, 0.0)
    of_up, of_down = of_up.mul_(inverses).mul_(inverses.T), of_down.mul_(lengths).mul_(lengths.T)
    mix = _random(pair.rank, rank, generator).to(of_up)
    for _ in range(_GRAM_STEPS):
        mix = torch.linalg.qr(of_down @ (of_up @ mix)).Q
    return _Search(_projected(pair, (mix * inverses).to(pair.up)), total, terms)


def _by_factors(pair: Factors, rank: int, generator: torch.Generator) -> _Search | None:
    """Iterates on Q itself, until the best `rank` directions gain little from another step."""
    total = sum(dense.squared_norm(rows @ pair.down) for rows in pair.up.split(_TILE_ROWS))
    terms = (pair.up.norm(dim=0).double() * pair.down.norm(dim=1)).square().sum().item()
    if not _is_measured(total, terms):
        return None
    right, held = _random(pair.down.shape[1], rank, generator).to(pair.down), -math.inf
    for _ in range(_FACTOR_STEPS):
        found = _projected(pair, pair.down @ right)
        before, held = held, _squared_values(found)[:rank].sum().item()
        if held - before <= _TOLERANCE * max(0.0, total - held):
            break
        right = torch.linalg.qr(found.down.T).Q
    return _Search(found, total, terms)


def _is_measured(total: float, terms: float) -> bool:
    """Says whether a squared norm is neither rounding noise nor beyond the range of its type."""
    return NOISE**2 * terms < total < math.inf


def _random(rows: int, rank: int, generator: torch.Generator) -> torch.Tensor:
    return torch.randn(rows, dense.sketch_width(rank), generator=generator, dtype=torch.float32)


def _projected(pair: Factors, mix: torch.Tensor) -> Factors:
    """Returns Q and QᵀP, where Q is an orthonormal basis of up·mix."""
    basis = torch.linalg.qr(pair.up @ mix).Q
    return Factors(basis, basis.T @ pair.up @ pair.down)


def _squared_values(found: Factors) -> torch.Tensor:
    """Returns the squared singular values of a pair whose `up` is orthonormal, falling."""
    return dense.singular_values(found.down).square()


def _shape(pair: Factors) -> tuple[int, int]:
    return len(pair.up), pair.down.shape[1]
