"""TIES and DARE, which join updates of one weight so that they interfere less than in their sum.

An update is given as a function that returns it as a new tensor. It is formed whenever it is
needed, so that memory holds one at a time, however many there are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from lorafold.deferred import torch

UpdateLoader = Callable[[], "torch.Tensor"]
_PIECE_ELEMENTS = 2**16  # so that a piece and its temporaries stay in the cache


class _Cutoff(NamedTuple):
    """The size below which an update's elements are dropped, with how many of that size go too."""

    size: float
    equal: int


def ties(updates: Sequence[UpdateLoader], weights: Sequence[float], density: float) -> torch.Tensor:
    """Returns the TIES merge of full updates, which all have the shape of the result.

    Each update keeps only the share `density` of its elements that are largest. The sign of their
    sum is elected for each element, and the result is the mean of weight·update over the updates
    that have that sign. As in PEFT, the weights count only after the election.
    """
    cutoffs = [_cutoff(load(), density) for load in updates]
    total = _trimmed(updates[0](), cutoffs[0])
    for load, cutoff in zip(updates[1:], cutoffs[1:], strict=True):
        total += _trimmed(load(), cutoff)
    elected = (total >= 0).view(torch.int8).mul_(2).sub_(1)
    count = torch.zeros_like(total.zero_(), dtype=torch.uint8 if len(updates) < 256 else None)
    for load, cutoff, weight in zip(updates, cutoffs, weights, strict=True):
        _add_agreeing(total, count, elected, _trimmed(load(), cutoff), weight)
    for sums, counts in _pieces(total, count.clamp_min_(1)):
        sums.div_(counts)
    return total


def _cutoff(update: torch.Tensor, density: float) -> _Cutoff:
    """Returns the cutoff that keeps that share of the elements. It overwrites the update."""
    sizes = update.abs_().cpu().numpy().ravel("K")
    dropped = len(sizes) - int(density * len(sizes))
    if dropped == len(sizes):
        return _Cutoff(float("inf"), 0)
    sizes.partition(dropped)
    size = sizes[dropped]
    return _Cutoff(float(size), int((sizes[:dropped] == size).sum()) if size else 0)


def _trimmed(update: torch.Tensor, cutoff: _Cutoff) -> torch.Tensor:
    """Sets the elements below a cutoff to zero, in place. Of equal ones, the first are dropped."""
    update, equal = update.contiguous(), cutoff.equal
    size = torch.tensor(cutoff.size, dtype=update.dtype)
    next_lower = size.nextafter(torch.zeros_like(size)).item()
    for (piece,) in _pieces(update):
        if equal:
            places = (piece.abs() == cutoff.size).nonzero()[:equal]
            piece[places] = 0
            equal -= len(places)
        piece.copy_(piece.hardshrink(next_lower))
    return update


def _add_agreeing(
    total: torch.Tensor,
    count: torch.Tensor,
    elected: torch.Tensor,
    update: torch.Tensor,
    weight: float,
) -> None:
    """Adds those elements of an update that have the elected sign to `total`, and counts them."""
    for sums, counts, signs, values in _pieces(total, count, elected, update):
        agrees = values.sign().mul_(signs).clamp_min_(0)
        sums.add_(values.mul_(agrees), alpha=weight)
        counts.add_(agrees.to(counts.dtype))


def dare(
    updates: Sequence[UpdateLoader],
    weights: Sequence[float],
    density: float,
    generator: torch.Generator,
) -> torch.Tensor:
    """Returns the DARE merge of full updates: Σ weight·mask·update / density.

    Each mask keeps an element with the probability `density`, so that on average the result is the
    weighted sum.
    """
    total = _thinned(updates[0](), density, generator).mul_(weights[0] / density)
    for load, weight in zip(updates[1:], weights[1:], strict=True):
        total.add_(_thinned(load(), density, generator), alpha=weight / density)
    return total


def _thinned(update: torch.Tensor, density: float, generator: torch.Generator) -> torch.Tensor:
    """Keeps each element with that probability, and sets the others to zero, in place."""
    update = update.contiguous()
    for (piece,) in _pieces(update):
        draws = torch.rand(len(piece), generator=generator, dtype=torch.float32)
        piece.mul_(draws.lt_(density).to(piece))
    return update


def _pieces(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Yields flat views of the same few elements of dense tensors of one shape."""
    return zip(*(tensor.view(-1).split(_PIECE_ELEMENTS) for tensor in tensors), strict=True)
