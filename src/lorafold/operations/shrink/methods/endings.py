"""The final norm and the heads of a rotated model."""

from __future__ import annotations

from lorafold.deferred import torch
from lorafold.linalg import fitting
from lorafold.operations.shrink.methods.rotation import Narrowing, gram, total
from lorafold.storage.tensors import Stored

_RIDGE = 1e-4


def head_basis(narrowing: Narrowing) -> torch.Tensor:
    """What a head of its own is multiplied by, once the final gains are 1."""
    gain = narrowing.network.final_norm().weight.cpu().double()
    return gain[:, None] * narrowing.widening(*narrowing.normalised())  # type: ignore[no-any-return]


def tied_ending(narrowing: Narrowing, head: Stored | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The final gains, and the further turn of the whole stream in whose basis they apply.

    A head that is the token table can only follow the table. What lies between the stream and such
    a head must be gains alone, and any symmetric matrix is that in its own eigenvectors.
    """
    basis, network = narrowing.basis, narrowing.network
    assert basis is not None
    gain = network.final_norm().weight.cpu().double()
    between = narrowing.c * basis.T @ (gain[:, None] * basis)
    if narrowing.refit and head:
        # Least squares on the logits, without their mean, which softmax ignores.
        squares, sums = torch.zeros(len(gain), len(gain)).double(), torch.zeros(len(gain)).double()
        for _, tile in network.tiles(head):
            squares, sums = squares + gram(tile), sums + tile.sum(0).cpu().double()
        spread = squares - sums.outer(sums) / head.shape[0]
        theirs, ours = narrowing.normalised()
        left, right = basis.T @ spread @ basis, total(map(gram, ours))
        errors = basis.T @ spread @ (gain[:, None] * total(map(gram, theirs, ours)))
        errors -= left @ between @ right
        between += fitting.symmetric_solve(
            fitting.damped(left, _RIDGE), fitting.damped(right, _RIDGE), errors + errors.T
        )
    gains, turn = torch.linalg.eigh(between)
    return gains, turn
