"""The `activation` method, which keeps the channels, heads and units that a text uses most."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lorafold.architectures.core.axes import FIXED, LabelledTensor
from lorafold.architectures.core.widths import KeptIndices, Sublayer, Widths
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
    model. All other roles are those of `sliced`, the mask of the `slice` method, and so are the
    scale factors, but for those that `_gain_factors` measures.
    """
    network, width_table, parts = session.network(), labelled.width_table, labelled.parts.values()
    modules = dict(network.model.named_modules())
    weights = {p.key.removesuffix(".weight"): p for p in parts if p.key.endswith(".weight")}
    weights = {name: part for name, part in weights.items() if name in modules}
    blocks = [f"{network.language.blocks}.{number}." for number in range(width_table.layers)]
    inner = [(block, sublayer) for block in blocks for sublayer in network.language.sublayers]
    stream_readers = {
        f"{block}{sublayer.module}.{next(iter(sublayer.readers))}"
        for block, sublayer in inner
        if f"{block}{sublayer.norm}" not in weights
    }
    scores = _ActivationScores(weights, modules, width_table.BIAS_AXIS, stream_readers)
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
    kept_anywhere = {**sliced.kept, "R": KeptIndices(old.hidden, stream)}
    mask = replace(sliced, kept=kept_anywhere, kept_in_block=in_block)
    return replace(mask, gain_factors=dict(_gain_factors(inner, weights, scores, mask)))


def _gain_factors(
    sublayers: list[tuple[str, Sublayer]],
    weights: dict[str, LabelledTensor],
    scores: _ActivationScores,
    mask: PruningMask,
) -> Iterator[tuple[str, float]]:
    """Yields the key of each norm after a sublayer or across heads, with a factor for its gains.

    The table's factors suppose that dropped channels were empty. These norms would then make the
    kept ones too large, by as much as the dropped ones added to the divisor.
    """
    for block, sublayer in sublayers:
        names = [f"{sublayer.module}.{name}" for name in sublayer.norms_across_heads]
        for name in filter(None, [*names, sublayer.norm_after]):
            part, shares = weights[block + name], scores.norm_shares[block + name]
            kept = mask.indices(part.roles(0)[0], part.block)
            share = (shares[list(kept.positions)].sum() / shares.sum()).item()
            if len(kept.positions) < kept.size and share > 0:
                yield part.key, math.sqrt(share)


class _ActivationScores:
    """The running scores of channels and units, gathered from the modules' inputs and outputs.

    The roles of a module's weight decide what is measured at it. A norm scores the stream's
    channels, a layer that adds to the stream scores its inputs, and a query or key projection
    scores its outputs. `out_axis` is the output axis of a weight: 0, or -1 where weights are stored
    transposed. Where no norm with gains comes before a sublayer, the input of one of its readers
    scores the stream; those are the `stream_readers`.
    """

    def __init__(
        self,
        weights: dict[str, LabelledTensor],
        modules: dict[str, Any],
        out_axis: int,
        stream_readers: set[str],
    ) -> None:
        self._weights, self._modules, self._out_axis = weights, modules, out_axis
        self._stream_readers = stream_readers
        # The score of each value channel ("H") and MLP unit ("M"), by role and block.
        self.units: dict[tuple[str, int | None], Any] = defaultdict(float)
        # Each channel's share of a norm's squared divisor, summed over the tokens.
        self.norm_shares: dict[str, Any] = defaultdict(float)
        self._norm_outputs: dict[str, Any] = defaultdict(float)
        self._query_key_activity: dict[int | None, dict[tuple[str, int], Any]] = defaultdict(dict)

    def observe(self, name: str, inputs: torch.Tensor, outputs: torch.Tensor) -> None:
        """Adds one run of a module, whose inputs and outputs are (windows, positions, channels)."""
        part = self._weights[name]
        if name in self._stream_readers:
            self._norm_outputs[name] += _activity(inputs)
            self.norm_shares[name] += _shares(inputs)
        if len(part.axes) == 1:
            if part.roles(0) == ["R"]:
                self._norm_outputs[name] += _activity(outputs)
            if part.roles(0) != [FIXED]:
                is_centred = isinstance(self._modules[name], torch.nn.LayerNorm)
                centred = inputs - is_centred * inputs.mean(-1, keepdim=True)
                self.norm_shares[name] += _shares(centred)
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
        shares = [self.norm_shares[name] for name in self._norm_outputs]
        sizes = torch.stack([*self._norm_outputs.values(), *shares])
        return (sizes / sizes.sum(1, keepdim=True).clamp_min(1e-300)).sum(0)


def _shares(values: torch.Tensor) -> torch.Tensor:
    """Returns Σ over tokens of x² / ‖x‖², for each channel."""
    squares = values.square()
    return (squares / squares.sum(-1, keepdim=True).clamp_min(1e-30)).sum((0, 1)).cpu().double()


def _activity(values: torch.Tensor) -> torch.Tensor:
    """Returns Σ over windows of (the mean of |x| over positions)², for each channel."""
    return values.abs().mean(1).square().sum(0).cpu().double()
