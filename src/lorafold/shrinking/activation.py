"""The `activation` method, which keeps the channels, heads and units that a text uses most."""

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
from lorafold.shrinking.heads import best_heads, top_indices
from lorafold.shrinking.pruning import PruningMask


def mask_by_activation(
    session: CalibrationSession, labelled: LabelledModel, new: Widths, sliced: PruningMask
) -> PruningMask:
    """Runs the calibration text, and returns the mask that keeps what was most active.

    Heads and MLP units are chosen in each block, and the stream's channels once for the whole
    model. The scale factors and all other roles are those of `sliced`, the mask of the `slice`
    method.
    """
    network, width_table, parts = session.network(), labelled.width_table, labelled.parts.values()
    modules = dict(network.model.named_modules())
    weights = {p.key.removesuffix(".weight"): p for p in parts if p.key.endswith(".weight")}
    weights = {name: part for name, part in weights.items() if name in modules}
    scores = _ActivationScores(weights, modules, width_table.BIAS_AXIS)
    with watching({name: modules[name] for name in weights}, scores.observe):
        batches = network.start(session.windows)
        for number, _ in network.each_block("Calibrating"):
            network.run(number, batches)
        for batch in batches if network.language.final_norm else ():
            network.final_norm()(batch.stream)

    old = width_table.widths
    in_block: dict[tuple[str, int | None], KeptIndices] = {}
    for block in range(width_table.layers):
        query_key_scores = scores.query_key_scores(block)
        kept = best_heads(scores.units["H", block], old, new, query_key_scores)
        kept["M"] = KeptIndices(old.mlp, top_indices(scores.units["M", block], new.mlp))
        in_block |= {(role, block): positions for role, positions in kept.items()}
    stream = top_indices(scores.stream_scores(), new.hidden)
    return replace(
        sliced, kept={**sliced.kept, "R": KeptIndices(old.hidden, stream)}, kept_in_block=in_block
    )


class _ActivationScores:
    """The running scores of channels and units, gathered from the modules' inputs and outputs.

    The roles of a module's weight decide what is measured at it. A norm scores the stream's
    channels, a layer that adds to the stream scores its inputs, and a query or key projection
    scores its outputs. `out_axis` is the output axis of a weight: 0, or -1 where weights are stored
    transposed.
    """

    def __init__(
        self, weights: dict[str, LabelledTensor], modules: dict[str, Any], out_axis: int
    ) -> None:
        self._weights, self._modules, self._out_axis = weights, modules, out_axis
        # The score of each value channel ("H") and MLP unit ("M"), by role and block.
        self.units: dict[tuple[str, int | None], Any] = defaultdict(float)
        self._norm_shares: dict[str, Any] = defaultdict(float)
        self._norm_outputs: dict[str, Any] = defaultdict(float)
        self._query_key_activity: dict[int | None, dict[tuple[str, int], Any]] = defaultdict(dict)

    def observe(self, name: str, inputs: torch.Tensor, outputs: torch.Tensor) -> None:
        """Adds one run of a module, whose inputs and outputs are (windows, positions, channels)."""
        part = self._weights[name]
        if len(part.axes) == 1:
            if part.roles(0) == ["R"]:
                self._norm_outputs[name] += _activity(outputs)
                is_centred = isinstance(self._modules[name], torch.nn.LayerNorm)
                squares = (inputs - is_centred * inputs.mean(-1, keepdim=True)).square()
                shares = squares / squares.sum(-1, keepdim=True).clamp_min(1e-30)
                self._norm_shares[name] += shares.sum((0, 1)).cpu().double()
            return
        read, written = part.roles(self._out_axis + 1), part.roles(self._out_axis)
        if read in (["H"], ["M"]):
            column_squares = self._modules[name].weight.square().sum(self._out_axis).cpu()
            if read == ["M"]:  # weighing MLP units by their columns did worse
                column_squares = column_squares.sign()
            self.units[read[0], part.block] += _activity(inputs) * column_squares
        pairs = self._query_key_activity[part.block]
        for index, (role, chunk) in enumerate(
            zip(written, outputs.chunk(len(written), -1), strict=True)
        ):
            if role == "Q":
                pairs[name, index] = pairs.get((name, index), 0) + _activity(chunk)

    def query_key_scores(self, block: int) -> torch.Tensor | None:
        """Returns the score of each query and key channel in a block, if it has the role "Q".

        It is the product of the two activities, since a channel adds query times key to an
        attention score.
        """
        both = list(self._query_key_activity[block].values())
        return torch.stack(both).prod(0) if both else None

    def stream_scores(self) -> torch.Tensor:
        """Returns the score of each channel of the stream: (hidden,).

        It sums, over all norms, the channel's share of the norm's output and its share of the
        norm's divisor.
        """
        sizes = torch.stack([*self._norm_outputs.values(), *self._norm_shares.values()])
        return (sizes / sizes.sum(1, keepdim=True).clamp_min(1e-300)).sum(0)


def _activity(values: torch.Tensor) -> torch.Tensor:
    """Returns Σ over windows of (the mean of |x| over positions)², for each channel."""
    return values.abs().mean(1).square().sum(0).cpu().double()
