"""Where each module of an adapter lands."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from lorafold.adapters.adapter import Module
from lorafold.adapters.packings import ExpertPacking, FusedPacking, KernelPacking
from lorafold.adapters.sums import LowRankSum, Term
from lorafold.architectures.generic import TRANSPOSED_EXPERTS
from lorafold.errors import MismatchError, UnsupportedError
from lorafold.matching.names import WeightIndex, fit_placements, shape_mismatch
from lorafold.matching.orientation import Orientations, may_be_table
from lorafold.matching.packed import (
    as_kernel,
    expert_refs,
    is_stack_transposed,
    unfuse,
    unstack,
    with_layer_type,
)
from lorafold.matching.refs import WeightRef
from lorafold.methods.updates import Update
from lorafold.models.model import Model
from lorafold.models.rotary import interleaving
from lorafold.placement import IndexMap, Placement

Piece = tuple[Update, tuple[Placement, ...]]


@dataclass(frozen=True)
class MatchedModule:
    module: Module
    pieces: tuple[Piece, ...]  # one, or one for each expert or fused part

    @cached_property
    def targets(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(p.target for _, placements in self.pieces for p in placements))


def refs_of(module: Module, weight_index: WeightIndex) -> list[WeightRef]:
    if module.experts:
        return expert_refs(module, weight_index)
    ref = weight_index.ref(module.parameter)
    if not ref and isinstance(module.packing, KernelPacking):  # loralib wraps a convolution
        ref = weight_index.ref(f"{module.name}.conv.weight")
    return [ref] if ref else []


def place_modules(
    located: Mapping[Module, list[WeightRef]], weight_index: WeightIndex, orientations: Orientations
) -> Iterator[MatchedModule]:
    located = {with_layer_type(m, refs[0], weight_index): refs for m, refs in located.items()}
    ways = {
        module: _ways(module, refs[0], weight_index, orientations)
        for module, refs in located.items()
        if not isinstance(module.packing, ExpertPacking | FusedPacking)
    }
    votes = {
        found[0][0].transposed
        for module, found in ways.items()
        if len(found) == 1
        and len(orientations.options(module, found[0][0].target)) > 1
        and not (found[0][0].transposed and may_be_table(found[0][0].target, weight_index.specs))
    }
    owners: dict[WeightRef, Module] = {}
    for module, refs in located.items():
        owner = owners.setdefault(refs[0], module)
        if owner is not module and owner.kind == module.kind:
            raise MismatchError(
                f"{module.origin}: both {owner.name} and {module.name} change "
                f"{refs[0].targets[0]}; leave one of them out with --skip"
            )
        if module.experts:
            yield MatchedModule(module, tuple(unstack(module, refs, weight_index, orientations)))
            continue
        if isinstance(module.packing, FusedPacking):
            yield MatchedModule(module, tuple(unfuse(module, refs[0], weight_index, orientations)))
            continue
        found = ways[module]
        transposed = len(found) > 1 and orientations.settle(module, refs[0].targets[0], votes)
        yield MatchedModule(module, ((_in_halves(module, orientations.model), found[transposed]),))


def _in_halves(module: Module, model: Model) -> Update:
    """With its rows in transformers' order, from which placements start."""
    update = module.update
    runs = interleaving(module.parameter, update.shape[0], model) if module.is_interleaved else None
    if not runs:
        return update
    return LowRankSum(
        (Term(update, 1.0, tuple(IndexMap(new, old) for old, new in runs)),), update.shape
    )


def _ways(
    module: Module, ref: WeightRef, weight_index: WeightIndex, orientations: Orientations
) -> list[tuple[Placement, ...]]:
    """The placements for each way round that fits, the plain way first."""
    update, target = module.update, ref.targets[0]
    if isinstance(module.packing, KernelPacking) and module.packing.kernel:
        return [(as_kernel(module, ref, weight_index),)]
    if ref.expert is None:
        options = orientations.options(module, target)
    elif ref.part and orientations.model.model_type in TRANSPOSED_EXPERTS:
        raise UnsupportedError(f"{module.origin}: {module.name} has no rows of its own in {target}")
    else:
        options = (is_stack_transposed(ref, weight_index),)
    kernel = weight_index.specs[target].shape[2:]
    ways = [
        way
        for option in options
        if (way := fit_placements(ref, update.shape, option, weight_index))
    ]
    if len(update.kernel) == len(kernel) and update.kernel != kernel:
        raise shape_mismatch(
            module.origin, f"the kernel of {module.name}", update.kernel, ref, weight_index
        )
    if not ways:
        raise shape_mismatch(module.origin, module.name, update.shape, ref, weight_index)
    return ways
