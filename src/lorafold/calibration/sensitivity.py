"""Measures which directions of the residual stream matter to a model's predictions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lorafold.calibration.generating import draw
from lorafold.calibration.whole_network import WholeNetwork
from lorafold.deferred import torch
from lorafold.linalg import fitting

_DAMPING = 0.1


def stream_sensitivities(
    network: WholeNetwork,
    batches: Sequence[torch.Tensor],
    generator: torch.Generator,
    advance: Callable[[int], object],
) -> list[torch.Tensor]:
    """Returns for each block a matrix F: (hidden, hidden), in float64, whose diagonal averages 1.

    A small error e in the block's output raises the KL divergence in proportion to eᵀ·F·e. F is the
    Fisher information, from tokens that the model draws itself, except that each token's gradient
    counts by its length and not by its square. That keeps a few tokens from deciding it.
    """
    blocks, outputs = network.network.blocks, list[torch.Tensor]()
    hidden = network.embedding.weight.shape[1]
    sums = [torch.zeros(hidden, hidden, dtype=torch.float64) for _ in blocks]
    hooks = [
        block.register_forward_hook(lambda _, __, stream: outputs.append(stream.requires_grad_()))
        for block in blocks
    ]
    for done, tokens in enumerate(batches):
        advance(done)
        outputs.clear()
        with torch.enable_grad():
            logits = network.logits(network.states(tokens))
            drawn = draw(logits.detach(), generator).to(logits.device)
            loss = torch.nn.functional.cross_entropy(logits, drawn, reduction="sum")
        for total, gradient in zip(sums, torch.autograd.grad(loss, outputs), strict=True):
            rows = gradient.flatten(0, 1).nan_to_num(0, 0, 0)
            total += (torch.nn.functional.normalize(rows, dim=1).T @ rows).cpu()
    advance(len(batches))
    for hook in hooks:
        hook.remove()
    damped = [fitting.damped(total, _DAMPING) for total in sums]
    return [matrix / matrix.diagonal().mean() for matrix in damped]
