"""Narrows and refits one sublayer after another, which is step 2 of `rotation.py`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from lorafold.architectures.core.widths import KeptIndices, Widths, WidthTable
from lorafold.calibration.network import Batch, Network, require_finite
from lorafold.deferred import torch
from lorafold.linalg import fitting
from lorafold.shrinking.heads import best_heads
from lorafold.shrinking.mlp_training import (
    MlpExamples,
    MlpTraining,
    token_rows,
    train_kept_units,
)
from lorafold.shrinking.sublayers import LoadedSublayer, inverse_rms, normalised
from lorafold.shrinking.token_sums import summed, token_gram

# The ridge strengths of the refits, which were chosen on validation text of `_RIDGE_TOKENS` tokens.
# A longer text needs less damping, so the first two fall with the square root of its length.
_READER_RIDGE, _WRITER_RIDGE, _GAIN_RIDGE = 0.2, 1.0, 0.01
_RIDGE_TOKENS = 8192


@dataclass(kw_only=True)
class BlockNarrower:
    """Narrows the blocks, while it runs the text through the original and the result side by side.

    `batches` hold the original's stream, which is called wide, and `streams` hold the result's,
    which is called narrow. Each has one (windows, positions, hidden) tensor for each batch. The
    narrow one is held without the family's `stream_scale`, which the writers get as they are saved.
    """

    network: Network
    width_table: WidthTable
    new: Widths
    basis: torch.Tensor | None  # Q: (old hidden, new hidden); None leaves the stream as it is
    refit: bool
    training: MlpTraining | None
    save: Callable[[str, torch.Tensor], None]  # is given the key and values of each new tensor

    def run(self, windows: list[torch.Tensor]) -> None:
        """Narrows and saves every block, and leaves both streams as they are after the last."""
        self.batches: list[Batch] = self.network.start(windows)
        self._damping = min(1, _RIDGE_TOKENS / sum(batch.numel() for batch in windows)) ** 0.5
        self.streams = [self._rotated(batch.stream) for batch in self.batches]
        for number, block in self.network.each_block("Refitting" if self.refit else "Narrowing"):
            for sublayer in self.network.language.sublayers:
                self._narrow(number, LoadedSublayer(block, sublayer, self.width_table))

    @property
    def norm_factor(self) -> float:
        """c = √(old hidden / new hidden), which makes up for a norm's mean over fewer channels."""
        return math.sqrt(self.width_table.widths.hidden / self.new.hidden)

    def normalised(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Returns the wide and the narrow stream, as a norm without gains gives them."""
        table, centres = self.width_table, self.width_table.NORMS_SUBTRACT_MEAN
        narrow_epsilon = table.new_epsilon(self.new) / table.stream_scale(self.new) ** 2
        return (
            [normalised(batch.stream, table.epsilon, centres) for batch in self.batches],
            [normalised(stream, narrow_epsilon, centres) for stream in self.streams],
        )

    def widening(self, wide: list[torch.Tensor], narrow: list[torch.Tensor]) -> torch.Tensor:
        """Returns U: (old hidden, new hidden), with wide ≈ narrow·Uᵀ for the normalised streams.

        U is c·Q, to which a refit adds the ridge regression of what that leaves unexplained.
        """
        assert self.basis is not None
        prior = self.norm_factor * self.basis
        if not self.refit:
            return prior
        squares = summed(map(token_gram, narrow))
        errors = summed(map(token_gram, wide, narrow)) - prior @ squares
        return prior + fitting.ridge(squares, errors, self._damping * _READER_RIDGE)

    def _narrow(self, number: int, sublayer: LoadedSublayer) -> None:
        """Narrows one attention or MLP, saves what changed, and moves both streams past it."""
        old, new, names, writer = self.width_table.widths, self.new, sublayer.names, sublayer.writer
        is_cut = new.heads < old.heads if names.role == "H" else new.mlp < old.mlp
        is_changed = is_cut or self.basis is not None
        reading, units, outputs = self._run(number, sublayer)

        # The writer is rotated, loses the columns of the dropped units, and is refitted.
        weight = self._rotated(writer.weight.T).T
        bias = None if writer.bias is None else self._rotated(writer.bias)
        training = self.training if names.role == "M" and is_cut else None
        weighting = training.weighting(number, self.basis) if training else None
        kept = self._choose_units(sublayer, weight, units, outputs, weighting) if is_cut else {}
        if kept:
            if names.norms_across_heads:
                options = (batch.calls[number][1] for batch in self.batches)
                inputs = self._inputs(sublayer, None, self.normalised()[1])
                calls = list(zip(inputs, options, strict=True))
                units[:] = sublayer.units_without_other_heads(kept, calls)
            columns = list(kept[names.role].positions)
            if training:
                examples = self._examples(sublayer, reading, units, outputs, weighting)
                weight, bias = train_kept_units(
                    sublayer, kept, weight, bias, examples, units, training.most_steps
                )
            else:
                weight = weight[:, columns]
            for index, values in enumerate(units):
                units[index] = values[..., columns]
        if is_changed and self.refit:
            weight = weight + self._writer_correction(weight, bias, units, outputs)
            if sublayer.gains_after is not None:
                written = (_linear(values, weight, bias) for values in units)
                sublayer.gains_after = self._refitted_gains(sublayer.gains_after, written)
        for index, values in enumerate(units):
            added = sublayer.added(_linear(values, weight, bias))
            self.streams[index] = self.streams[index] + added
        if is_changed:
            scale = self.width_table.stream_scale(new)
            results = sublayer.narrowed_readers(kept, reading)
            results[f"{names.writer}.weight"] = weight * scale
            results |= {} if bias is None else {f"{names.writer}.bias": bias * scale}
            self._save_sublayer(number, sublayer, results)

    def _run(
        self, number: int, sublayer: LoadedSublayer
    ) -> tuple[torch.Tensor | None, list[torch.Tensor], list[torch.Tensor]]:
        """Moves the wide stream past a sublayer, and returns three things.

        They are diag(g)·U, which the readers will be multiplied by; the units, which they then
        compute from the narrow stream; and the original writer's outputs, if a norm follows it.
        """
        old, new, (wide, narrow) = self.width_table.widths, self.new, self.normalised()
        reading = None if self.basis is None else self.network.take(self.widening(wide, narrow))
        if reading is not None and sublayer.gains is not None:
            reading = sublayer.gains[:, None] * reading
        units: list[torch.Tensor] = []
        outputs: list[torch.Tensor] = []
        if not (self.refit or new.heads < old.heads or new.mlp < old.mlp):  # no data is needed
            return reading, units, outputs
        own_inputs = self._inputs(sublayer, reading, narrow)
        for batch, theirs, inputs in zip(self.batches, wide, own_inputs, strict=True):
            options = batch.calls[number][1]
            output = sublayer.writer(sublayer.units(sublayer.inputs(batch.stream, theirs), options))
            batch.stream = require_finite(batch.stream + sublayer.added(output), number)
            outputs += [output] if sublayer.names.norm_after else []
            units.append(sublayer.units(inputs, options))
        return reading, units, outputs

    def _inputs(
        self, sublayer: LoadedSublayer, reading: torch.Tensor | None, narrow: list[torch.Tensor]
    ) -> Iterator[torch.Tensor]:
        """Yields what the readers are given for each batch of the normalised narrow stream."""
        for stream, own in zip(self.streams, narrow, strict=True):
            yield sublayer.inputs(stream, own) if reading is None else own @ reading.T

    def _examples(
        self,
        sublayer: LoadedSublayer,
        reading: torch.Tensor | None,
        units: list[torch.Tensor],
        outputs: list[torch.Tensor],
        weighting: torch.Tensor | None,
    ) -> MlpExamples:
        """Returns what an MLP takes from the narrow stream, and what all its units make of that."""
        if weighting is not None and sublayer.gains_after is not None:
            weighting = sublayer.gains_after.cpu()[:, None] * weighting
        return MlpExamples(
            inputs=token_rows(self._inputs(sublayer, reading, self.normalised()[1])),
            outputs=token_rows(self._rotated(sublayer.writer(values)) for values in units),
            scales=token_rows(self._token_scales(outputs)),
            weighting=None if weighting is None else self.network.take(weighting),
        )

    def _token_scales(self, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Returns 1 / rms(y) for each token, where y is as in `_writer_correction`."""
        wide = outputs or [batch.stream for batch in self.batches]
        return [inverse_rms(values, self.width_table.epsilon) for values in wide]

    def _save_sublayer(
        self, number: int, sublayer: LoadedSublayer, in_module: dict[str, torch.Tensor]
    ) -> None:
        """Saves the tensors of a sublayer's module, and the gains of the norms around it."""
        names, offset = sublayer.names, self.width_table.GAIN_OFFSET
        results = {f"{names.module}.{name}": values for name, values in in_module.items()}
        if self.basis is not None and sublayer.gains is not None:  # the readers took them over
            ones = torch.ones(self.new.hidden, dtype=torch.float32)
            results[f"{names.norm}.weight"] = ones - offset
        if self.refit and sublayer.gains_after is not None:
            results[f"{names.norm_after}.weight"] = sublayer.gains_after - offset
        for name, values in results.items():
            self.save(f"{self.network.language.blocks}.{number}.{name}", values)

    def _rotated(self, values: torch.Tensor) -> torch.Tensor:
        """Returns values·Q, which takes the last axis from the wide basis to the narrow one."""
        return values if self.basis is None else values @ self.network.take(self.basis)

    def _choose_units(
        self,
        sublayer: LoadedSublayer,
        weight: torch.Tensor,
        units: list[torch.Tensor],
        outputs: list[torch.Tensor],
        weighting: torch.Tensor | None,
    ) -> dict[str, KeptIndices]:
        """Returns the MLP units or the heads to keep, by role, judged by what the stream gains."""
        old, epsilon = self.width_table.widths, self.width_table.epsilon
        scaled: Iterable[torch.Tensor] = units
        if sublayer.gains_after is not None:
            weight = sublayer.gains_after[:, None] * weight
            scaled = (z * inverse_rms(y, epsilon) for z, y in zip(units, outputs, strict=True))
        weight, squares = weight.cpu().double(), summed(map(token_gram, scaled))
        if sublayer.names.role == "M":
            if not self.refit:  # no unit will make up for another, so correlations do not count
                squares = squares.diagonal().diag()
            weight = weight if weighting is None else weighting.T @ weight
            columns = fitting.greedy_columns(weight, squares, self.new.mlp)
            return {"M": KeptIndices(old.mlp, columns)}
        costs = fitting.group_costs(weight, squares, old.head_dim)
        return best_heads(costs.repeat_interleave(old.head_dim), old, self.new)

    def _writer_correction(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        units: list[torch.Tensor],
        outputs: list[torch.Tensor],
    ) -> torch.Tensor:
        """Returns the change D of a writer W that brings the narrow stream closest to the wide one.

        With the units z, the narrow stream x before the writer and the wide stream y after it, D is
        the ridge regression for Σ ‖Qᵀ·y - x - (W + D)·z - bias‖² / rms(y)² over the tokens. If a
        norm follows the writer, y is one of the original writer's `outputs`, and x is 0.
        """
        wide = (batch.stream for batch in self.batches)
        gaps = outputs or (self._rotated(y) - x for y, x in zip(wide, self.streams, strict=True))
        sizes = self._token_scales(outputs)
        squares = summed(token_gram(z * size) for z, size in zip(units, sizes, strict=True))
        errors = summed(
            token_gram((gap - _linear(z, weight, bias)) * size**2, z)
            for gap, z, size in zip(gaps, units, sizes, strict=True)
        )
        return self.network.take(fitting.ridge(squares, errors, self._damping * _WRITER_RIDGE))

    def _refitted_gains(self, gains: torch.Tensor, written: Iterable[torch.Tensor]) -> torch.Tensor:
        """Returns the gains g of a norm after a writer that bring the two streams closest.

        With the writer's normalised outputs n, they minimise Σ ‖y - x - g·n‖² / rms(y)².
        """
        epsilon = self.width_table.epsilon
        squares, errors = torch.zeros_like(gains), torch.zeros_like(gains)
        for batch, stream, output in zip(self.batches, self.streams, written, strict=True):
            values = output * inverse_rms(output, epsilon)
            weighted = values * inverse_rms(batch.stream, epsilon) ** 2
            squares += (values * weighted).sum((0, 1))
            errors += ((batch.stream - stream - gains * values) * weighted).sum((0, 1))
        return gains + errors / (squares + _GAIN_RIDGE * squares.mean()).clamp_min(1e-30)


def _linear(values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.nn.functional.linear(values, weight, bias)
