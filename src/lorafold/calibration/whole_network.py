"""Calls a language model as a whole, as writing text and training from end to end need."""

from __future__ import annotations

from functools import partial
from typing import Any

from lorafold.calibration.network import Network
from lorafold.deferred import torch


class WholeNetwork:
    """A `Network` that takes tokens and gives logits, with its embedding and its head in memory.

    Unless it `holds_blocks`, each block gets its weights anew whenever it is called. The network
    cannot be run in any other way afterwards.
    """

    def __init__(self, network: Network, *, holds_blocks: bool) -> None:
        self.network, self.model = network, network.model
        blocks = f"{network.language.blocks}."
        network.load(self.model, "", () if holds_blocks else (blocks,))
        self.model.requires_grad_(False)
        for number, block in enumerate([] if holds_blocks else network.blocks):
            block.register_forward_pre_hook(partial(self._load_block, f"{blocks}{number}."))
            block.register_forward_hook(_unload_block)
        assert network.head
        self.embedding = self.model.get_submodule(network.language.embedding)
        is_tied = network.head.identity == network.embedding.identity
        self.head = self.embedding.weight if is_tied else network.take(network.head.load())

    def states(self, tokens: torch.Tensor) -> torch.Tensor:
        """Returns what the head is given for (windows, positions) of tokens: (tokens, hidden)."""
        output = self.model(tokens.to(self.network.device), use_cache=False)
        states: torch.Tensor = output.last_hidden_state.flatten(0, 1)
        return states

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        """Returns the logits of states, (tokens, vocabulary)."""
        return self.network.capped(states @ self.head.T)

    def _load_block(self, prefix: str, block: Any, _: object) -> None:
        self.network.load(block, prefix)


def _unload_block(block: Any, *_: object) -> None:
    nothing = {name: values.to("meta") for name, values in block.named_parameters()}
    block.load_state_dict(nothing, strict=False, assign=True)
