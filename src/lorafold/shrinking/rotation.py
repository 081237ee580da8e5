"""The tensors of a rotated model. Refitted ones wait on disk, so memory follows one block."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from lorafold.architectures.core.widths import KeptIndices, Sublayer, Widths, WidthTable
from lorafold.calibration.network import Batch, Network, checked, watching
from lorafold.calibration.session import CalibrationSession
from lorafold.deferred import torch
from lorafold.linalg import fitting
from lorafold.linalg.factored import gram_of
from lorafold.models.labelling import LabelledModel
from lorafold.shrinking.heads import best_heads
from lorafold.shrinking.pruning import PrunedTensor, RotatedTensor
from lorafold.storage.dtypes import FLOAT32
from lorafold.storage.files import LocalFile
from lorafold.storage.tensors import FileTensor, LazyTensor, TensorSpec, bytes_of

# Chosen on validation text.
_READER_RIDGE, _WRITER_RIDGE = 0.2, 1.0
_FINAL_WEIGHT = 0.3  # of the final norm's input, as a share of all the others' together


def total(grams: Iterable[torch.Tensor]) -> torch.Tensor:
    return reduce(torch.Tensor.add_, grams)


def gram(rows: torch.Tensor, others: torch.Tensor | None = None) -> torch.Tensor:
    """rowsᵀ·others over all tokens, ready to be summed in float64."""
    tall = rows.flatten(0, -2)
    sums = gram_of(tall, widened=False) if others is None else tall.T @ others.flatten(0, -2)
    return sums.cpu().double()


def main_directions(
    network: Network, windows: list[torch.Tensor], epsilon: float, count: int
) -> torch.Tensor:
    """Of the stream at every norm; normalised, so that no huge token outweighs the rest."""
    squares = torch.zeros((network.table.shape[1],) * 2, dtype=torch.float64)
    sublayers, batches = network.language.sublayers, network.start(windows)

    def add(stream: torch.Tensor, weight: float = 1.0) -> None:
        squares.add_(gram(stream * _inverse_rms(stream, epsilon)), alpha=weight)

    for number, block in network.each_block("Calibrating"):
        norms = {sublayer.norm: block.get_submodule(sublayer.norm) for sublayer in sublayers}
        with watching(norms, lambda name, stream, normalised: add(stream)):
            network.run(number, batches)
    for batch in batches:
        add(batch.stream, max(1.0, _FINAL_WEIGHT * len(sublayers) * len(network.blocks)))
    return fitting.top_directions(squares, count)


def _inverse_rms(stream: torch.Tensor, epsilon: float) -> torch.Tensor:
    return stream.square().mean(-1, keepdim=True).add_(max(epsilon, 1e-30)).rsqrt_()


@dataclass
class Narrowing:
    """Walks the original and the narrowed model through the text, side by side."""

    network: Network
    architecture: WidthTable
    new: Widths
    basis: torch.Tensor | None  # (old width, new width); None leaves the stream as it is
    refit: bool
    keep: Callable[[str, torch.Tensor], None]  # is given each new tensor, by its key

    def run(self, windows: list[torch.Tensor]) -> None:
        self.batches: list[Batch] = self.network.start(windows)
        self.streams = [self._turned(batch.stream) for batch in self.batches]
        for number, block in self.network.each_block("Refitting" if self.refit else "Narrowing"):
            for sublayer in self.network.language.sublayers:
                self._narrow(number, block, sublayer)

    def normalised(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The original's stream and the narrowed one's, as a norm without gains gives them."""
        epsilon = self.architecture.epsilon
        return (
            [batch.stream * _inverse_rms(batch.stream, epsilon) for batch in self.batches],
            [stream * _inverse_rms(stream, epsilon * self.c**2) for stream in self.streams],
        )

    @property
    def c(self) -> float:
        return math.sqrt(self.architecture.widths.hidden / self.new.hidden)

    def widening(self, theirs: list[torch.Tensor], ours: list[torch.Tensor]) -> torch.Tensor:
        """The map from our normalised stream to the original's."""
        assert self.basis is not None
        prior = self.c * self.basis
        if not self.refit:
            return prior
        own = total(map(gram, ours))
        errors = total(map(gram, theirs, ours)) - prior @ own
        return prior + fitting.ridge(own, errors, _READER_RIDGE)

    def _turned(self, stream: torch.Tensor) -> torch.Tensor:
        return stream if self.basis is None else stream @ self.network.take(self.basis)

    def _narrow(self, number: int, block: Any, sublayer: Sublayer) -> None:
        take, old, new = self.network.take, self.architecture.widths, self.new
        gain = block.get_submodule(sublayer.norm).weight
        module = block.get_submodule(sublayer.module)
        writer = module.get_submodule(sublayer.writer)
        is_cut = new.heads < old.heads if sublayer.role == "H" else new.mlp < old.mlp
        is_changed = is_cut or self.basis is not None

        theirs, ours = self.normalised()
        reading = None if self.basis is None else gain[:, None] * take(self.widening(theirs, ours))
        units = []
        if self.refit or new.heads < old.heads or new.mlp < old.mlp:  # else no data is needed
            for batch, their, our in zip(self.batches, theirs, ours, strict=True):
                inner = partial(_activations, module, sublayer, batch.calls[number][1])
                batch.stream = checked(batch.stream + writer(inner(their * gain)), number)
                units.append(inner(our * gain if reading is None else our @ reading.T))

        weight = self._turned(writer.weight.T).T
        bias = None if writer.bias is None else self._turned(writer.bias)
        kept = self._choose(weight, units, sublayer) if is_cut else {}
        if kept:
            columns = list(kept[sublayer.role].positions)
            weight = weight[:, columns]
            for index, values in enumerate(units):
                units[index] = values[..., columns]
        if is_changed and self.refit:
            weight = weight + take(self._correction(weight, bias, units))
        for index, values in enumerate(units):
            self.streams[index] = self.streams[index] + _linear(values, weight, bias)
        if not is_changed:
            return

        made = {f"{sublayer.writer}.weight": weight, f"{sublayer.writer}.bias": bias}
        for name, role in sublayer.readers.items():
            for kind, values in module.get_submodule(name).named_parameters():
                rows = values[list(kept[role].positions)] if kept else values
                is_turned = reading is not None and kind == "weight"
                made[f"{name}.{kind}"] = rows @ reading if is_turned else rows
        prefix = f"{self.network.language.blocks}.{number}."
        for name, result in made.items():
            if result is not None:
                self.keep(f"{prefix}{sublayer.module}.{name}", result)
        if reading is not None:
            self.keep(
                f"{prefix}{sublayer.norm}.weight", torch.ones(new.hidden, dtype=torch.float32)
            )

    def _choose(
        self, weight: torch.Tensor, units: list[torch.Tensor], sublayer: Sublayer
    ) -> dict[str, KeptIndices]:
        old, weight, own = self.architecture.widths, weight.cpu().double(), total(map(gram, units))
        if sublayer.role == "M":
            own = own if self.refit else own.diagonal().diag()  # no unit will stand in for another
            return {"M": KeptIndices(old.mlp, fitting.greedy_columns(weight, own, self.new.mlp))}
        costs = fitting.group_costs(weight, own, old.head_dim)
        return best_heads(costs.repeat_interleave(old.head_dim), old, self.new)

    def _correction(
        self, weight: torch.Tensor, bias: torch.Tensor | None, units: list[torch.Tensor]
    ) -> torch.Tensor:
        """Of a writer, toward the original's stream after it, relative to each token's size."""
        sizes = [_inverse_rms(batch.stream, self.architecture.epsilon) for batch in self.batches]
        own = total(gram(values * size) for values, size in zip(units, sizes, strict=True))
        errors = total(
            gram((self._turned(batch.stream) - ours - _linear(z, weight, bias)) * size**2, z)
            for batch, ours, z, size in zip(self.batches, self.streams, units, sizes, strict=True)
        )
        return fitting.ridge(own, errors, _WRITER_RIDGE)


def _linear(values: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.nn.functional.linear(values, weight, bias)


def _activations(
    module: Any, sublayer: Sublayer, options: dict[str, Any], inputs: torch.Tensor
) -> torch.Tensor:
    """What the module hands to its writer."""
    writer = module.get_submodule(sublayer.writer)
    setattr(module, sublayer.writer, torch.nn.Identity())
    is_attention = sublayer.role == "H"
    values: torch.Tensor = module(inputs, **options)[0] if is_attention else module(inputs)
    setattr(module, sublayer.writer, writer)
    return values


_RIDGE = 1e-4


def head_basis(narrowing: Narrowing) -> torch.Tensor:
    """What a head of its own is multiplied by, once the final gains are 1."""
    gain = narrowing.network.final_norm().weight.cpu().double()
    return gain[:, None] * narrowing.widening(*narrowing.normalised())  # type: ignore[no-any-return]


def tied_ending(narrowing: Narrowing, head: LazyTensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The final gains, and the further turn of the whole stream in whose basis they apply.

    A head that is the token table can only follow the table. What lies between the stream and such
    a head must be gains alone, and any symmetric matrix is that in its own eigenvectors.
    """
    basis, network = narrowing.basis, narrowing.network
    assert basis is not None
    gain = network.final_norm().weight.cpu().double()
    between = narrowing.c * basis.T @ (gain[:, None] * basis)
    if narrowing.refit and head:
        # Least squares on the logits, without their mean, which softmax ignores.
        squares, sums = torch.zeros(len(gain), len(gain)).double(), torch.zeros(len(gain)).double()
        for _, tile in network.tiles(head):
            squares, sums = squares + gram(tile), sums + tile.sum(0).cpu().double()
        spread = squares - sums.outer(sums) / head.shape[0]
        theirs, ours = narrowing.normalised()
        left, right = basis.T @ spread @ basis, total(map(gram, ours))
        errors = basis.T @ spread @ (gain[:, None] * total(map(gram, theirs, ours)))
        errors -= left @ between @ right
        between += fitting.symmetric_solve(
            fitting.damped(left, _RIDGE), fitting.damped(right, _RIDGE), errors + errors.T
        )
    gains, turn = torch.linalg.eigh(between)
    return gains, turn


def rotated(
    session: CalibrationSession,
    labelled: LabelledModel,
    new: Widths,
    specs: Mapping[str, TensorSpec],
    turns: bool,
    refit: bool,
) -> dict[str, LazyTensor]:
    architecture, parts = labelled.architecture, labelled.parts
    network, windows = session.network(), session.windows
    made: dict[str, LazyTensor] = {}

    def keep(key: str, values: torch.Tensor) -> None:
        path = session.scratch / f"{key}.bin"
        path.write_bytes(bytes_of(values.to("cpu", torch.float32).contiguous().view(-1)))
        made[key] = FileTensor(
            FLOAT32, tuple(values.shape), key, str(path), LocalFile(path, is_watched=False), 0
        )

    basis = main_directions(network, windows, architecture.epsilon, new.hidden) if turns else None
    narrowing = Narrowing(network, architecture, new, basis, refit, keep)
    narrowing.run(windows)

    bases: dict[str, torch.Tensor] = {}
    if basis is not None:
        table = f"{network.language.table}.weight"
        outer = [p.key for p in parts.values() if p.block is None and len(p.axes) == 2]
        gains = torch.ones(new.hidden, dtype=torch.float32)
        if labelled.tied or outer == [table]:
            gains, turn = tied_ending(narrowing, network.head)
            inner = (p for p in parts.values() if p.block is not None)
            # Gains of 1 are the same in any basis; a writer's bias is not.
            bases = {p.key: turn for p in inner if len(p.axes) == 2 or p.key.endswith(".bias")}
            bases |= dict.fromkeys(outer, basis @ turn)
        else:
            bases = dict.fromkeys(outer, head_basis(narrowing)) | {table: basis}
        keep(f"{network.language.final_norm}.weight", gains)

    tensors: dict[str, LazyTensor] = {}
    narrow = {id(matrix): matrix.float() for matrix in bases.values()}
    for name, part in parts.items():
        source, spec = made.get(part.key, part.tensor), specs[name]
        fields = (spec.dtype, spec.shape, name, part.tensor.origin, source)
        is_first = part.roles(0) == ["R"]
        if part.key in bases and (is_first or part.roles(-1) == ["R"]):
            tensors[name] = RotatedTensor(*fields, narrow[id(bases[part.key])], is_first)
        else:
            tensors[name] = PrunedTensor(*fields, (None,) * len(spec.shape))
    return tensors
