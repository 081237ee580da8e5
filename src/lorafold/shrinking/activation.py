"""Keeps the channels, heads and units that are most active on the calibration text."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

from lorafold.architectures.core.axes import LabelledTensor
from lorafold.architectures.core.widths import KeptIndices, Widths
from lorafold.calibration.network import watching
from lorafold.calibration.session import CalibrationSession
from lorafold.deferred import torch
from lorafold.models.labelling import LabelledModel
from lorafold.shrinking.heads import best, best_heads
from lorafold.shrinking.pruning import PruningMask


def select(
    session: CalibrationSession, labelled: LabelledModel, new: Widths, sliced: PruningMask
) -> PruningMask:
    network, architecture, parts = session.network(), labelled.architecture, labelled.parts.values()
    modules = dict(network.model.named_modules())
    weights = {p.key.removesuffix(".weight"): p for p in parts if p.key.endswith(".weight")}
    weights = {name: part for name, part in weights.items() if name in modules}
    scores = _Scores(weights, modules, architecture.BIAS_AXIS)
    with watching({name: modules[name] for name in weights}, scores.see):
        batches = network.start(session.windows)
        for number, _ in network.each_block("Calibrating"):
            network.run(number, batches)
        for batch in batches if network.language.final_norm else ():
            network.final_norm()(batch.stream)

    old = architecture.widths
    in_block: dict[tuple[str, int | None], KeptIndices] = {}
    for block in range(architecture.layers):
        pairing = scores.pairing(block)
        kept = best_heads(scores.units["H", block], old, new, pairing)
        kept["M"] = KeptIndices(old.mlp, best(scores.units["M", block], new.mlp))
        in_block |= {(role, block): positions for role, positions in kept.items()}
    stream = best(scores.channels(), new.hidden)
    return replace(
        sliced, kept={**sliced.kept, "R": KeptIndices(old.hidden, stream)}, kept_in_block=in_block
    )


class _Scores:
    """What a module's roles say that it does, decides what is measured at it."""

    def __init__(
        self, weights: dict[str, LabelledTensor], modules: dict[str, Any], out_axis: int
    ) -> None:
        self._weights, self._modules, self._out_axis = weights, modules, out_axis
        self.units: dict[tuple[str, int | None], Any] = defaultdict(float)
        self._shares: dict[str, Any] = defaultdict(float)
        self._outputs: dict[str, Any] = defaultdict(float)
        self._pairs: dict[int | None, dict[tuple[str, int], Any]] = defaultdict(dict)

    def see(self, name: str, given: torch.Tensor, made: torch.Tensor) -> None:
        part = self._weights[name]
        if len(part.axes) == 1:
            if part.roles(0) == ["R"]:
                self._outputs[name] += _activity(made)
                is_centred = isinstance(self._modules[name], torch.nn.LayerNorm)
                squares = (given - is_centred * given.mean(-1, keepdim=True)).square()
                shares = squares / squares.sum(-1, keepdim=True).clamp_min(1e-30)
                self._shares[name] += shares.sum((0, 1)).cpu().double()
            return
        read, written = part.roles(self._out_axis + 1), part.roles(self._out_axis)
        if read in (["H"], ["M"]):
            reach = self._modules[name].weight.square().sum(self._out_axis).cpu()
            reach = reach if read == ["H"] else reach.sign()  # for units, weighing by it did worse
            self.units[read[0], part.block] += _activity(given) * reach
        pairs = self._pairs[part.block]
        for index, (role, chunk) in enumerate(
            zip(written, made.chunk(len(written), -1), strict=True)
        ):
            if role == "Q":
                pairs[name, index] = pairs.get((name, index), 0) + _activity(chunk)

    def pairing(self, block: int) -> torch.Tensor | None:
        """A channel adds query times key to a score."""
        both = list(self._pairs[block].values())
        return torch.stack(both).prod(0) if both else None

    def channels(self) -> torch.Tensor:
        """A channel counts by what norms pass on of it, and by its part in their divisors."""
        sizes = torch.stack([*self._outputs.values(), *self._shares.values()])
        return (sizes / sizes.sum(1, keepdim=True).clamp_min(1e-300)).sum(0)


def _activity(values: torch.Tensor) -> torch.Tensor:
    """The mean size over positions, squared and summed over windows."""
    return values.abs().mean(1).square().sum(0).cpu().double()
