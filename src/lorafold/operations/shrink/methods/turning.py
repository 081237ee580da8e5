"""The tensors of a rotated model. Refitted ones wait on disk, so memory follows one block."""

from __future__ import annotations

from collections.abc import Mapping

from lorafold.calibration.session import Session
from lorafold.deferred import torch
from lorafold.layouts.widths.anatomy import Anatomy
from lorafold.layouts.widths.base import Widths
from lorafold.operations.shrink.cuts import Cut, Turned
from lorafold.operations.shrink.methods.endings import head_basis, tied_ending
from lorafold.operations.shrink.methods.rotation import Narrowing, main_directions
from lorafold.storage.dtypes import FLOAT32
from lorafold.storage.files import LocalFile
from lorafold.storage.tensors import FileTensor, Spec, Stored, bytes_of


def rotated(
    session: Session,
    anatomy: Anatomy,
    new: Widths,
    specs: Mapping[str, Spec],
    turns: bool,
    refit: bool,
) -> dict[str, Stored]:
    architecture, parts = anatomy.architecture, anatomy.parts
    network, windows = session.network(), session.windows
    made: dict[str, Stored] = {}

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
        if anatomy.tied or outer == [table]:
            gains, turn = tied_ending(narrowing, network.head)
            inner = (p for p in parts.values() if p.block is not None)
            # Gains of 1 are the same in any basis; a writer's bias is not.
            bases = {p.key: turn for p in inner if len(p.axes) == 2 or p.key.endswith(".bias")}
            bases |= dict.fromkeys(outer, basis @ turn)
        else:
            bases = dict.fromkeys(outer, head_basis(narrowing)) | {table: basis}
        keep(f"{network.language.final_norm}.weight", gains)

    tensors: dict[str, Stored] = {}
    narrow = {id(matrix): matrix.float() for matrix in bases.values()}
    for name, part in parts.items():
        source, spec = made.get(part.key, part.tensor), specs[name]
        fields = (spec.dtype, spec.shape, name, part.tensor.origin, source)
        is_first = part.roles(0) == ["R"]
        if part.key in bases and (is_first or part.roles(-1) == ["R"]):
            tensors[name] = Turned(*fields, narrow[id(bases[part.key])], is_first)
        else:
            tensors[name] = Cut(*fields, (None,) * len(spec.shape))
    return tensors
