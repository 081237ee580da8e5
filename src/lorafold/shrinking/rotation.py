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

The tensors of step 2 wait on disk in float32, so that memory holds only one block at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from lorafold.architectures.core.axes import LabelledTensor
from lorafold.architectures.core.widths import KeptIndices, Sublayer, Widths, WidthTable
from lorafold.calibration.network import Batch, Network, require_finite, watching
from lorafold.calibration.session import CalibrationSession
from lorafold.deferred import torch
from lorafold.linalg import fitting
from lorafold.linalg.factored import gram_of
from lorafold.models.labelling import LabelledModel
from lorafold.shrinking.heads import best_heads
from lorafold.shrinking.pruning import PrunedTensor, RotatedTensor
from lorafold.shrinking.scratch import ScratchTensors
from lorafold.storage.tensors import LazyTensor, TensorSpec

# The ridge strengths of the two refits, and the weight in the basis of the final norm's input, as a
# share of all the other norms' together. They were chosen on validation text.
_READER_RIDGE, _WRITER_RIDGE = 0.2, 1.0
_FINAL_WEIGHT = 0.3
_TIED_HEAD_RIDGE = 1e-4


def rotate_model(
    session: CalibrationSession,
    labelled: LabelledModel,
    new: Widths,
    specs: Mapping[str, TensorSpec],
    *,
    rotates_stream: bool,
    refit: bool,
) -> dict[str, LazyTensor]:
    """Returns the narrowed model's tensors, with the names, types and shapes of `specs`.

    Without `rotates_stream` the stream keeps its basis, and only heads and MLP units are dropped.
    The tensors read from the session's scratch folder, so they are valid only until it ends.
    """
    width_table, network, windows = labelled.width_table, session.network(), session.windows
    computed = ScratchTensors(session.scratch / "rotated")
    basis = None
    if rotates_stream:
        basis = _principal_directions(network, windows, width_table.epsilon, new.hidden)
    narrower = _BlockNarrower(
        network=network,
        width_table=width_table,
        new=new,
        basis=basis,
        refit=refit,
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
    network: Network, windows: list[torch.Tensor], epsilon: float, count: int
) -> torch.Tensor:
    """Returns the leading eigenvectors of Σ x·xᵀ, as the columns of a (hidden, count) matrix.

    The sum is over the stream x of every token at every norm. Each x is normalised first, so that
    no token with a huge stream outweighs the rest.
    """
    squares = torch.zeros((network.embedding.shape[1],) * 2, dtype=torch.float64)
    sublayers, batches = network.language.sublayers, network.start(windows)

    def add(stream: torch.Tensor, weight: float = 1.0) -> None:
        squares.add_(_gram(stream * _inverse_rms(stream, epsilon)), alpha=weight)

    for number, block in network.each_block("Calibrating"):
        norms = {sublayer.norm: block.get_submodule(sublayer.norm) for sublayer in sublayers}
        with watching(norms, lambda name, stream, normalised: add(stream)):
            network.run(number, batches)
    for batch in batches:
        add(batch.stream, max(1.0, _FINAL_WEIGHT * len(sublayers) * len(network.blocks)))
    return fitting.top_directions(squares, count)


@dataclass(kw_only=True)
class _BlockNarrower:
    """Narrows the blocks, while it runs the text through the original and the result side by side.

    `batches` hold the original's stream, which is called wide, and `streams` hold the result's,
    which is called narrow. Each has one (windows, positions, hidden) tensor for each batch.
    """

    network: Network
    width_table: WidthTable
    new: Widths
    basis: torch.Tensor | None  # Q: (old hidden, new hidden); None leaves the stream as it is
    refit: bool
    save: Callable[[str, torch.Tensor], None]  # is given the key and values of each new tensor

    def run(self, windows: list[torch.Tensor]) -> None:
        """Narrows and saves every block, and leaves both streams as they are after the last."""
        self.batches: list[Batch] = self.network.start(windows)
        self.streams = [self._rotated(batch.stream) for batch in self.batches]
        for number, block in self.network.each_block("Refitting" if self.refit else "Narrowing"):
            for sublayer in self.network.language.sublayers:
                self._narrow(number, block, sublayer)

    @property
    def norm_factor(self) -> float:
        """c = √(old hidden / new hidden), which makes up for a norm's mean over fewer channels."""
        return math.sqrt(self.width_table.widths.hidden / self.new.hidden)

    def normalised(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Returns the wide and the narrow stream, as an RMS norm without gains gives them."""
        epsilon = self.width_table.epsilon
        narrow_epsilon = epsilon * self.norm_factor**2
        return (
            [batch.stream * _inverse_rms(batch.stream, epsilon) for batch in self.batches],
            [stream * _inverse_rms(stream, narrow_epsilon) for stream in self.streams],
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

    def _narrow(self, number: int, block: Any, sublayer: Sublayer) -> None:
        """Narrows one attention or MLP, saves what changed, and moves both streams past it."""
        take, old, new = self.network.take, self.width_table.widths, self.new
        gain = block.get_submodule(sublayer.norm).weight
        module = block.get_submodule(sublayer.module)
        writer = module.get_submodule(sublayer.writer)
        is_cut = new.heads < old.heads if sublayer.role == "H" else new.mlp < old.mlp
        is_changed = is_cut or self.basis is not None

        # The readers will be multiplied by diag(g)·U. The units are the writer's inputs, which the
        # readers then compute from the narrow stream.
        wide, narrow = self.normalised()
        reading = None if self.basis is None else gain[:, None] * take(self.widening(wide, narrow))
        units = []
        if self.refit or new.heads < old.heads or new.mlp < old.mlp:  # else no data is needed
            for batch, original, own in zip(self.batches, wide, narrow, strict=True):
                inner = partial(_writer_inputs, module, sublayer, batch.calls[number][1])
                batch.stream = require_finite(batch.stream + writer(inner(original * gain)), number)
                units.append(inner(own * gain if reading is None else own @ reading.T))

        # The writer is rotated, loses the columns of the dropped units, and is refitted.
        weight = self._rotated(writer.weight.T).T
        bias = None if writer.bias is None else self._rotated(writer.bias)
        kept = self._choose_units(weight, units, sublayer) if is_cut else {}
        if kept:
            columns = list(kept[sublayer.role].positions)
            weight = weight[:, columns]
            for index, values in enumerate(units):
                units[index] = values[..., columns]
        if is_changed and self.refit:
            weight = weight + take(self._writer_correction(weight, bias, units))
        for index, values in enumerate(units):
            self.streams[index] = self.streams[index] + _linear(values, weight, bias)
        if not is_changed:
            return

        # The readers lose the rows of the dropped units, and take over the norm's gains.
        results = {f"{sublayer.writer}.weight": weight, f"{sublayer.writer}.bias": bias}
        for name, role in sublayer.readers.items():
            for kind, values in module.get_submodule(name).named_parameters():
                rows = values[list(kept[role].positions)] if kept else values
                is_rotated = reading is not None and kind == "weight"
                results[f"{name}.{kind}"] = rows @ reading if is_rotated else rows
        prefix = f"{self.network.language.blocks}.{number}."
        for name, result in results.items():
            if result is not None:
                self.save(f"{prefix}{sublayer.module}.{name}", result)
        if reading is not None:
            ones = torch.ones(new.hidden, dtype=torch.float32)
            self.save(f"{prefix}{sublayer.norm}.weight", ones)

    def _rotated(self, values: torch.Tensor) -> torch.Tensor:
        """Returns values·Q, which takes the last axis from the wide basis to the narrow one."""
        return values if self.basis is None else values @ self.network.take(self.basis)

    def _choose_units(
        self, weight: torch.Tensor, units: list[torch.Tensor], sublayer: Sublayer
    ) -> dict[str, KeptIndices]:
        """Returns the MLP units or the heads to keep, by role, judged by the writer's output."""
        old, weight = self.width_table.widths, weight.cpu().double()
        squares = _total(map(_gram, units))
        if sublayer.role == "M":
            if not self.refit:  # no unit will make up for another, so correlations do not count
                squares = squares.diagonal().diag()
            columns = fitting.greedy_columns(weight, squares, self.new.mlp)
            return {"M": KeptIndices(old.mlp, columns)}
        costs = fitting.group_costs(weight, squares, old.head_dim)
        return best_heads(costs.repeat_interleave(old.head_dim), old, self.new)

    def _writer_correction(
        self, weight: torch.Tensor, bias: torch.Tensor | None, units: list[torch.Tensor]
    ) -> torch.Tensor:
        """Returns the change D of a writer W that brings the narrow stream closest to the wide one.

        With the units z, the narrow stream x before the writer and the wide stream y after it, D is
        the ridge regression for Σ ‖Qᵀ·y - x - (W + D)·z - bias‖² / rms(y)² over the tokens.
        """
        sizes = [_inverse_rms(batch.stream, self.width_table.epsilon) for batch in self.batches]
        squares = _total(_gram(values * size) for values, size in zip(units, sizes, strict=True))
        errors = _total(
            _gram((self._rotated(batch.stream) - x - _linear(z, weight, bias)) * size**2, z)
            for batch, x, z, size in zip(self.batches, self.streams, units, sizes, strict=True)
        )
        return fitting.ridge(squares, errors, _WRITER_RIDGE)


def _writer_inputs(
    module: Any, sublayer: Sublayer, options: dict[str, Any], inputs: torch.Tensor
) -> torch.Tensor:
    """Runs an attention or MLP up to its writer, and returns what the writer would be given."""
    writer = module.get_submodule(sublayer.writer)
    setattr(module, sublayer.writer, torch.nn.Identity())
    is_attention = sublayer.role == "H"
    values: torch.Tensor = module(inputs, **options)[0] if is_attention else module(inputs)
    setattr(module, sublayer.writer, writer)
    return values


def _final_bases(narrower: _BlockNarrower, labelled: LabelledModel) -> dict[str, torch.Tensor]:
    """Saves the final norm's gains, and returns the matrices that tensors must still be rotated by.

    The matrices are float32, and are listed by the tensors' keys. The token embedding is rotated by
    Q. A head of its own is one more reader, and takes diag(g)·U. A tied head can only be rotated as
    the embedding is, so then the whole stream is rotated once more (see `_tied_final_norm`).
    """
    basis, network, parts = narrower.basis, narrower.network, labelled.parts.values()
    assert basis is not None
    embedding = f"{network.language.embedding}.weight"
    outside = [p.key for p in parts if p.block is None and len(p.axes) == 2]
    if labelled.tied or outside == [embedding]:
        gains, rotation = _tied_final_norm(narrower, network.head)
        # Gains of 1 are the same in any basis; a writer's bias is not.
        inside = (p for p in parts if p.block is not None)
        keys = [p.key for p in inside if len(p.axes) == 2 or p.key.endswith(".bias")]
        bases = dict.fromkeys(keys, rotation.float())
        bases |= dict.fromkeys(outside, (basis @ rotation).float())
    else:
        gains = torch.ones(narrower.new.hidden, dtype=torch.float32)
        old_gains = network.final_norm().weight.cpu().double()
        reading = old_gains[:, None] * narrower.widening(*narrower.normalised())
        bases = dict.fromkeys(outside, reading.float()) | {embedding: basis.float()}
    narrower.save(f"{network.language.final_norm}.weight", gains)
    return bases


def _tied_final_norm(
    narrower: _BlockNarrower, head: LazyTensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the final gains for a tied head, and the further rotation of the stream they need.

    The narrow logits are E·Q·S·x, for the embedding E, the normalised stream x, and a matrix
    S = c·Qᵀ·diag(g)·Q that a refit corrects. A final norm can apply only a diagonal matrix. But S
    is symmetric, S = V·diag(λ)·Vᵀ, so once the stream is rotated by V the gains λ do all of it.
    The result is λ: (new hidden,) and V: (new hidden, new hidden).
    """
    basis, network = narrower.basis, narrower.network
    assert basis is not None
    gain = network.final_norm().weight.cpu().double()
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


def _inverse_rms(stream: torch.Tensor, epsilon: float) -> torch.Tensor:
    """Returns 1 / √(mean(x²) + ε) for each token x, with a last axis of length 1."""
    return stream.square().mean(-1, keepdim=True).add_(max(epsilon, 1e-30)).rsqrt_()


def _linear(values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.nn.functional.linear(values, weight, bias)
