"""The `rotate` method, which narrows a model in the basis that keeps most of its residual stream.

An RMS norm without its gains commutes with a rotation, so a model computes the same if every layer
that adds to the stream (a writer) and every layer that takes from it (a reader) is rotated with it.
Keeping only the leading directions of the new basis narrows the model. `rotate_model` does so in
three steps:

1. `_principal_directions` finds that basis, Q: (old hidden, new hidden), on the calibration text.
2. `BlockNarrower` narrows one sublayer after another. A writer W becomes Qᵀ·W. A reader W becomes
   W·diag(g)·U, where g holds the gains of the norm before it, which become 1, and U maps the narrow
   normalised stream back to the wide one. Heads and MLP units are dropped here too. A refit
   corrects U and the writer by least squares, to undo the errors of the layers before.
3. `_final_bases` fits the token embedding, the final norm and the head to the narrow stream.

A LayerNorm is an RMS norm on a stream of mean zero, so for one Q leads to such a stream. The gains
of a norm after a sublayer allow no rotation. Then step 2 runs alone, and refits those gains too.

The tensors of step 2 wait on disk in float32, so that memory holds only one block at a time.
"""

from __future__ import annotations

from collections.abc import Mapping

from lorafold.architectures.core.axes import LabelledTensor
from lorafold.architectures.core.widths import Widths, WidthTable
from lorafold.calibration.network import Network, watching
from lorafold.calibration.session import CalibrationSession
from lorafold.deferred import torch
from lorafold.linalg import fitting
from lorafold.models.labelling import LabelledModel
from lorafold.shrinking.block_narrowing import BlockNarrower
from lorafold.shrinking.mlp_training import (
    LEAST_TOKENS,
    MlpTraining,
)
from lorafold.shrinking.pruning import PrunedTensor, RotatedTensor
from lorafold.shrinking.scratch import ScratchTensors
from lorafold.shrinking.sublayers import gains_of, normalised
from lorafold.shrinking.token_sums import summed, token_gram
from lorafold.storage.tensors import LazyTensor, TensorSpec

# The weight in the basis of the final norm's input, as a share of all the other norms' together.
# It was chosen on validation text.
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
    narrower = BlockNarrower(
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

    Bases that also weigh each direction's effect on the predictions, by Fisher information or by
    training, lowered the KL divergence on validation text by at most 3% once the layers were
    refitted.
    """
    squares = torch.zeros((network.embedding.shape[1],) * 2, dtype=torch.float64)
    sublayers, batches = network.language.sublayers, network.start(windows)

    def add(stream: torch.Tensor, weight: float = 1.0) -> None:
        values = normalised(stream, width_table.epsilon, width_table.NORMS_SUBTRACT_MEAN)
        squares.add_(token_gram(values), alpha=weight)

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


def _final_bases(narrower: BlockNarrower, labelled: LabelledModel) -> dict[str, torch.Tensor]:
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
    narrower: BlockNarrower, gain: torch.Tensor, head: LazyTensor | None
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
            squares, sums = squares + token_gram(tile), sums + tile.sum(0).cpu().double()
        spread = squares - sums.outer(sums) / head.shape[0]
        wide, narrow = narrower.normalised()
        left, right = basis.T @ spread @ basis, summed(map(token_gram, narrow))
        errors = basis.T @ spread @ (gain[:, None] * summed(map(token_gram, wide, narrow)))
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
