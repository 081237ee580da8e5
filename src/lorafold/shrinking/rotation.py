"""The `rotate` method, which narrows a model in the basis that keeps most of its residual stream.

An RMS norm without its gains commutes with a rotation, so a model computes the same if every layer
that adds to the stream (a writer) and every layer that takes from it (a reader) is rotated with it.
Keeping only the leading directions of the new basis narrows the model. `rotate_model` does so in
the order of this file:

1. `_principal_directions` finds that basis, Q: (old hidden, new hidden), on the calibration text.
2. `_BlockNarrower` narrows one sublayer after another. A writer W becomes Qᵀ·W. A reader W becomes
   W·diag(g)·U, where g holds the gains of the norm before it, which become 1, and U maps the narrow
   normalised stream back to the wide one. Heads and MLP units are dropped here too. A refit
   corrects U and the writer by least squares, to undo the errors of the layers before.
3. `_final_bases` fits the token embedding, the final norm and the head to the narrow stream.

A LayerNorm is an RMS norm on a stream of mean zero, so for one Q leads to such a stream. The gains
of a norm after a sublayer allow no rotation. Then step 2 runs alone, and refits those gains too.

The tensors of step 2 wait on disk in float32, so that memory holds only one block at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce

from lorafold.architectures.core.axes import LabelledTensor
from lorafold.architectures.core.widths import KeptIndices, Widths, WidthTable
from lorafold.calibration.network import Batch, Network, require_finite, watching
from lorafold.calibration.session import CalibrationSession
from lorafold.deferred import torch
from lorafold.linalg import fitting
from lorafold.linalg.factored import gram_of
from lorafold.models.labelling import LabelledModel
from lorafold.shrinking.heads import best_heads
from lorafold.shrinking.mlp_training import (
    LEAST_TOKENS,
    MlpExamples,
    MlpTraining,
    token_rows,
    train_kept_units,
)
from lorafold.shrinking.pruning import PrunedTensor, RotatedTensor
from lorafold.shrinking.scratch import ScratchTensors
from lorafold.shrinking.sublayers import LoadedSublayer, gains_of, inverse_rms, normalised
from lorafold.storage.tensors import LazyTensor, TensorSpec

# The ridge strengths of the two refits, and the weight in the basis of the final norm's input, as a
# share of all the other norms' together. They were chosen on validation text.
_READER_RIDGE, _WRITER_RIDGE = 0.2, 1.0
_FINAL_WEIGHT = 0.3
_TIED_HEAD_RIDGE = 1e-4
_GAIN_RIDGE = 0.01


def rotate_model(
    session: CalibrationSession,
    labelled: LabelledModel,
    new: Widths,
    specs: Mapping[str, TensorSpec],
    *,
    rotates_stream: bool,
    refit: bool,
    training: MlpTraining | None,
) -> dict[str, LazyTensor]:
    """Returns the narrowed model's tensors, with the names, types and shapes of `specs`.

    Without `rotates_stream` the stream keeps its basis, and only heads and MLP units are dropped.
    With `training`, an MLP that loses units is trained before its refit.
    The tensors read from the session's scratch folder, so they are valid only until it ends.
    """
    width_table, network, windows = labelled.width_table, session.network(), session.windows
    computed = ScratchTensors(session.scratch / "rotated")
    basis = None
    if rotates_stream:
        basis = _principal_directions(network, windows, width_table, new.hidden)
    narrower = _BlockNarrower(
        network=network,
        width_table=width_table,
        new=new,
        basis=basis,
        refit=refit,
        training=training if refit and sum(w.numel() for w in windows) >= LEAST_TOKENS else None,
        save=computed.save,
    )
    narrower.run(windows)
    bases = _final_bases(narrower, labelled) if rotates_stream else {}
    return {
        name: _output_tensor(
            name, part, computed.get(part.key, part.tensor), specs[name], bases.get(part.key)
        )
        for name, part in labelled.parts.items()
    }


def _principal_directions(
    network: Network, windows: list[torch.Tensor], width_table: WidthTable, count: int
) -> torch.Tensor:
    """Returns the leading eigenvectors of Σ x·xᵀ, as the columns of a (hidden, count) matrix.

    The sum is over the stream x of every token at every norm. Each x is normalised first, so that
    no token with a huge stream outweighs the rest.
    """
    squares = torch.zeros((network.embedding.shape[1],) * 2, dtype=torch.float64)
    sublayers, batches = network.language.sublayers, network.start(windows)

    def add(stream: torch.Tensor, weight: float = 1.0) -> None:
        values = normalised(stream, width_table.epsilon, width_table.NORMS_SUBTRACT_MEAN)
        squares.add_(_gram(values), alpha=weight)

    for number, block in network.each_block("Calibrating"):
        norms = {s.norm: block.get_submodule(s.norm) for s in sublayers if s.norm}
        with watching(norms, lambda name, stream, output: add(stream)):
            network.run(number, batches)
    for batch in batches:
        add(batch.stream, max(1.0, _FINAL_WEIGHT * len(sublayers) * len(network.blocks)))
    if not width_table.NORMS_SUBTRACT_MEAN:
        return fitting.top_directions(squares, count)
    wide, narrow = _centred_basis(len(squares)), _centred_basis(count)
    return wide @ fitting.top_directions(wide.T @ squares @ wide, count - 1) @ narrow.T


def _centred_basis(size: int) -> torch.Tensor:
    """Returns orthonormal columns that span the vectors of mean zero: (size, size - 1).

    They are the other columns of a reflection that takes the first axis to the constant direction.
    """
    normal = torch.full((size,), size**-0.5, dtype=torch.float64)
    normal[0] += 1
    reflection = torch.eye(size, dtype=torch.float64) - normal.outer(normal) / normal[0]
    return reflection[:, 1:]


@dataclass(kw_only=True)
class _BlockNarrower:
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
        squares = _total(map(_gram, narrow))
        errors = _total(map(_gram, wide, narrow)) - prior @ squares
        return prior + fitting.ridge(squares, errors, _READER_RIDGE)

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
                if weighting is not None and sublayer.gains_after is not None:
                    weighting = sublayer.gains_after.cpu()[:, None] * weighting
                examples = MlpExamples(
                    inputs=token_rows(self._inputs(sublayer, reading, self.normalised()[1])),
                    outputs=token_rows(_linear(values, weight, bias) for values in units),
                    scales=token_rows(self._token_scales(outputs)),
                    weighting=None if weighting is None else self.network.take(weighting),
                )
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
        weight, squares = weight.cpu().double(), _total(map(_gram, scaled))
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
        squares = _total(_gram(values * size) for values, size in zip(units, sizes, strict=True))
        errors = _total(
            _gram((gap - _linear(z, weight, bias)) * size**2, z)
            for gap, z, size in zip(gaps, units, sizes, strict=True)
        )
        return self.network.take(fitting.ridge(squares, errors, _WRITER_RIDGE))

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


def _final_bases(narrower: _BlockNarrower, labelled: LabelledModel) -> dict[str, torch.Tensor]:
    """Saves the final norm's gains, and returns the matrices that tensors must still be rotated by.

    The matrices are float32, and are listed by the tensors' keys. The token embedding is rotated by
    Q. A head of its own is one more reader, and takes diag(g)·U. A tied head can only be rotated as
    the embedding is, so then the whole stream is rotated once more (see `_tied_final_norm`).
    """
    basis, network, parts = narrower.basis, narrower.network, labelled.parts.values()
    assert basis is not None
    table, embedding = labelled.width_table, f"{network.language.embedding}.weight"
    outside = {p.key: p for p in parts if p.block is None and len(p.axes) == 2}
    factors = table.factors(narrower.new)
    is_tied = labelled.tied or list(outside) == [embedding]
    if (old_gains := gains_of(network.final_norm(), table)) is not None:
        old_gains = old_gains.cpu().double()
    gains = torch.ones(narrower.new.hidden, dtype=torch.float32)
    bases = {key: (basis * p.axes[-1][0].scale(factors)).float() for key, p in outside.items()}
    if not is_tied:
        reading = narrower.widening(*narrower.normalised())
        reading = reading if old_gains is None else old_gains[:, None] * reading
        bases |= dict.fromkeys(outside.keys() - {embedding}, reading.float())
    elif old_gains is not None:  # without gains, the table's factor is all that a tied head needs
        gains, rotation = _tied_final_norm(narrower, old_gains, network.head)
        # Gains of 1 are the same in any basis; a writer's bias is not.
        inside = (p for p in parts if p.block is not None)
        keys = [p.key for p in inside if len(p.axes) == 2 or p.key.endswith(".bias")]
        bases = dict.fromkeys(keys, rotation.float())
        bases |= dict.fromkeys(outside, (basis @ rotation).float())
    if old_gains is not None:
        narrower.save(f"{network.language.final_norm}.weight", gains - table.GAIN_OFFSET)
    return bases


def _tied_final_norm(
    narrower: _BlockNarrower, gain: torch.Tensor, head: LazyTensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the final gains for a tied head, and the further rotation of the stream they need.

    The narrow logits are E·Q·S·x, for the embedding E, the normalised stream x, and a matrix
    S = c·Qᵀ·diag(g)·Q that a refit corrects. A final norm can apply only a diagonal matrix. But S
    is symmetric, S = V·diag(λ)·Vᵀ, so once the stream is rotated by V the gains λ do all of it.
    The result is λ: (new hidden,) and V: (new hidden, new hidden).
    """
    basis, network = narrower.basis, narrower.network
    assert basis is not None
    between = narrower.norm_factor * basis.T @ (gain[:, None] * basis)
    if narrower.refit and head:
        # Least squares on the logits, without their mean, which softmax ignores.
        squares, sums = torch.zeros(len(gain), len(gain)).double(), torch.zeros(len(gain)).double()
        for _, tile in network.tiles(head):
            squares, sums = squares + _gram(tile), sums + tile.sum(0).cpu().double()
        spread = squares - sums.outer(sums) / head.shape[0]
        wide, narrow = narrower.normalised()
        left, right = basis.T @ spread @ basis, _total(map(_gram, narrow))
        errors = basis.T @ spread @ (gain[:, None] * _total(map(_gram, wide, narrow)))
        errors -= left @ between @ right
        between += fitting.symmetric_solve(
            fitting.damped(left, _TIED_HEAD_RIDGE),
            fitting.damped(right, _TIED_HEAD_RIDGE),
            errors + errors.T,
        )
    gains, rotation = torch.linalg.eigh(between)
    return gains, rotation


def _output_tensor(
    name: str,
    part: LabelledTensor,
    source: LazyTensor,
    spec: TensorSpec,
    basis: torch.Tensor | None,
) -> LazyTensor:
    """Returns `source` in the output's type, with its stream axis rotated if it has a `basis`."""
    fields = (spec.dtype, spec.shape, name, part.tensor.origin)
    is_first = part.roles(0) == ["R"]
    if basis is not None and (is_first or part.roles(-1) == ["R"]):
        return RotatedTensor(*fields, source=source, basis=basis, is_first=is_first)
    return PrunedTensor.whole(source, spec.dtype, name, part.tensor.origin)


def _gram(rows: torch.Tensor, others: torch.Tensor | None = None) -> torch.Tensor:
    """Returns rowsᵀ·others, or rowsᵀ·rows, summed over all tokens, in float64 on the CPU."""
    tall = rows.flatten(0, -2)
    sums = gram_of(tall, widened=False) if others is None else tall.T @ others.flatten(0, -2)
    return sums.cpu().double()


def _total(grams: Iterable[torch.Tensor]) -> torch.Tensor:
    """Returns the sum of the matrices, which it forms in the first of them."""
    return reduce(torch.Tensor.add_, grams)


def _linear(values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.nn.functional.linear(values, weight, bias)
