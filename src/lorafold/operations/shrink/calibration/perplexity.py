"""exp of the mean loss on each next token, over separate windows."""

from __future__ import annotations

from lorafold.deferred import torch
from lorafold.errors import UnsupportedError
from lorafold.operations.shrink.calibration.blocks import Network


def perplexity(network: Network, windows: list[torch.Tensor], stage: str) -> float:
    if not (head := network.head):
        raise UnsupportedError("--evaluate needs a model with a language head, and this has none")
    batches = network.start(windows)
    for number, _ in network.each_block(stage):
        network.run(number, batches)
    states = torch.cat([network.final_norm()(b.stream[:, :-1]).flatten(0, 1) for b in batches])
    targets = torch.cat([batch.tokens[:, 1:].flatten() for batch in batches])
    log_total, hits = torch.full_like(states[:, 0], -torch.inf), 0.0
    for start, tile in network.tiles(head):
        for rows in torch.arange(len(states)).split(2048):
            log_total[rows] = log_total[rows].logaddexp((states[rows] @ tile.T).logsumexp(1))
        here = (targets >= start) & (targets < start + len(tile))
        hits += (states[here] * tile[targets[here] - start]).cpu().double().sum().item()
    return ((log_total.cpu().double().sum() - hits) / len(targets)).exp().item()
