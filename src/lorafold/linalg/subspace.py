"""Finds the leading directions of a product of very many terms, without decomposing all of it.

The exact SVD of `up @ down` takes time that grows with the cube of its rank. Subspace iteration
only multiplies by the factors, so it is linear in their rank.
"""

from __future__ import annotations

from lorafold.deferred import torch
from lorafold.linalg import dense
from lorafold.linalg.factored import NOISE, Factors, gram_of

_LEAST_RANK = 128  # below this, the exact SVD is as quick
_TOLERANCE = 5e-4  # it stops once a step removes less than this share of the squared error
_STEPS = 20  # at most; three or four are usual
# The least squared error, as a share of the product's squared size, that float32 measures well.
_RESOLVED = 3e-4
_TILE_ROWS = 256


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
    total = _squared_norm(pair)
    terms = float(pair.up.norm(dim=0).double().square() @ pair.down.norm(dim=1).double().square())
    is_double = pair.up.dtype == torch.float64
    if is_double and total <= NOISE**2 * terms:
        return Factors(pair.up[:, :1] * 0, pair.down[:1] * 0), 0.0
    if is_double or 0 < total < float("inf"):
        found = _iterated(pair, rank, total, generator)
        squares = _squared_values(found)
        if is_double or total - squares[:rank].sum() > _RESOLVED * max(total, terms):
            return found, max(0.0, total - squares.sum().item())
    found, rest = leading(Factors(pair.up.double(), pair.down.double()), rank, generator)
    return Factors(found.up.to(pair.up), found.down.to(pair.down)), rest


def _iterated(pair: Factors, rank: int, total: float, generator: torch.Generator) -> Factors:
    """Returns Q and QᵀP, once the best `rank` directions in them gain little from another step."""
    shape = pair.down.shape[1], dense.sketch_width(rank)
    right = torch.randn(shape, generator=generator, dtype=torch.float32).to(pair.down)
    held = 0.0
    for step in range(_STEPS):
        left = torch.linalg.qr(pair.up @ (pair.down @ right)).Q
        found = Factors(left, left.T @ pair.up @ pair.down)
        before, held = held, _squared_values(found)[:rank].sum().item()
        if step and held - before <= _TOLERANCE * max(0.0, total - held):
            break
        right = torch.linalg.qr(found.down.T).Q
    return found


def _squared_values(found: Factors) -> torch.Tensor:
    """Returns the squared singular values of a pair whose `up` is orthonormal, falling."""
    return dense.singular_values(found.down).square()


def _squared_norm(pair: Factors) -> float:
    """Returns ‖up·down‖², from Gram matrices or from the product's rows, whichever is less work.

    So however high the rank, the work is at most linear in it.
    """
    outs, ins = _shape(pair)
    if pair.rank * (outs + ins) * 0.6 < outs * ins:  # a Gram matrix is symmetric
        products = gram_of(pair.up, widened=False).mul_(gram_of(pair.down.T, widened=False))
        return products.sum(dtype=torch.float64).item()
    return sum(dense.squared_norm(rows @ pair.down) for rows in pair.up.split(_TILE_ROWS))


def _shape(pair: Factors) -> tuple[int, int]:
    return len(pair.up), pair.down.shape[1]
