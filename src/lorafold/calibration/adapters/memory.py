"""Tells whether a model can be distilled in the memory that is free."""

from __future__ import annotations

from lorafold.calibration.causal.network import CausalNetwork
from lorafold.calibration.training import BYTES_PER_TRAINED_VALUE, USABLE_SHARE, free_bytes
from lorafold.wording import size_text

_COPIES_OF_LOGITS = 4
_COPIES_OF_ACTIVATIONS = 2  # for each input and output of a layer


def shortage(network: CausalNetwork, tokens: int, trained: int) -> str:
    """Returns words for the memory that is needed and free, or nothing if the free is enough.

    A step has that many `tokens`, and `trained` values are trained. All is in float32.
    """
    parts, parameters = network.parts, network.parameters
    weights = [parameters[name] for block in parts.in_block for name in block if name in parameters]
    values = sum(weight.count for weight in weights)
    values += tokens * _COPIES_OF_ACTIVATIONS * sum(sum(weight.shape[-2:]) for weight in weights)
    if head := parameters.get(parts.head):  # the reference may have a head of its own
        values += 2 * head.count + tokens * _COPIES_OF_LOGITS * head.shape[0]
    needed, free = 4 * values + 2 * BYTES_PER_TRAINED_VALUE * trained, free_bytes(network.device)
    if needed <= USABLE_SHARE * free:
        return ""
    return (
        f"about {size_text(round(needed / USABLE_SHARE))} of memory and {size_text(free)} is free"
    )
