"""Works out where in the base's tensors each module of an adapter lands."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from lorafold.adapters.adapter import Module
from lorafold.adapters.packings import ExpertPacking, FusedPacking, KernelPacking
from lorafold.architectures.core.name_tables import RowSpan
from lorafold.call_log import offered
from lorafold.errors import MismatchError
from lorafold.matching.experts import expert_refs, one_expert_ref, place_expert, unstack
from lorafold.matching.gguf_modules import gguf_pieces, gguf_refs
from lorafold.matching.names import WeightIndex, fit_placements, matrix_shape, shape_mismatch
from lorafold.matching.orientation import Orientations, lacks_bias
from lorafold.matching.packed import as_kernel, unfuse, with_layer_type
from lorafold.matching.parts import FusedParts, split_ref
from lorafold.matching.refs import WeightRef
from lorafold.methods.updates import NoUpdate, Update
from lorafold.placement import Placement, composed

Piece = tuple[Update, tuple[Placement, ...]]


@dataclass(frozen=True)
class MatchedModule:
    """A module together with the rows and columns of the base's tensors that it changes."""

    module: Module
    pieces: tuple[Piece, ...]  # one, or one for each expert or fused part
    layer: MatchedModule | None = None  # for a bias that its method changes too, the weight's match
    targets: tuple[str, ...] = field(init=False)  # the names of the base's tensors that it changes

    def __post_init__(self) -> None:
        names = {p.target: None for _, placements in self.pieces for p in placements}
        object.__setattr__(self, "targets", tuple(names))


def refs_of(module: Module, weight_index: WeightIndex, parts: FusedParts) -> list[WeightRef]:
    """Returns where the base has a module's weight: one place, one for each expert, or none."""
    if module.gguf_tensor:
        return gguf_refs(module, weight_index)
    if module.experts:
        return expert_refs(module, weight_index)
    parameter = module.parameter
    ref = (
        one_expert_ref(parameter, weight_index) or parts.ref(module) or weight_index.ref(parameter)
    )
    ref = ref or split_ref(parameter, weight_index)
    if not ref and isinstance(module.packing, KernelPacking):  # loralib wraps a convolution
        ref = weight_index.ref(f"{module.name}.conv.weight")
    return [ref] if ref else []


def place_modules(
    located: Mapping[Module, list[WeightRef]], weight_index: WeightIndex, orientations: Orientations
) -> Iterator[MatchedModule]:
    """Yields each module with its placements, and refuses one whose shape does not fit.

    Modules are placed together, since oblong weights show which way round the square ones are.
    """
    located = {with_layer_type(m, refs[0], weight_index): refs for m, refs in located.items()}
    ways = {
        module: _ways(module, refs[0], weight_index, orientations)
        for module, refs in located.items()
        if not isinstance(module.packing, ExpertPacking | FusedPacking) and not module.gguf_tensor
    }
    votes = {
        found[0][0].transposed
        for module, found in ways.items()
        if len(found) == 1
        and found[0][0].expert is None
        and len(orientations.options(module, found[0][0].target)) > 1
        and not (found[0][0].transposed and lacks_bias(found[0][0].target, weight_index.specs))
    }
    owners: dict[WeightRef, Module] = {}
    for module, refs in located.items():
        if module.gguf_tensor:
            yield MatchedModule(module, tuple(gguf_pieces(module, weight_index, orientations)))
            continue
        owner = owners.setdefault(refs[0], module)
        if owner is not module and owner.kind == module.kind:
            raise MismatchError(
                f"{module.origin}: both {owner.name} and {module.name} change "
                f"{refs[0].targets[0]}; leave one of them out with {offered('--skip')}"
            )
        if module.experts:
            yield MatchedModule(module, tuple(unstack(module, refs, weight_index, orientations)))
            continue
        if isinstance(module.packing, FusedPacking):
            yield MatchedModule(module, tuple(unfuse(module, refs[0], weight_index, orientations)))
            continue
        found = ways[module]
        transposed = len(found) > 1 and orientations.settle(module, refs[0].targets[0], votes)
        placements = found[transposed]
        if module.row_order:
            placements = tuple(
                replace(p, rows=composed(module.row_order, p.rows)) for p in placements
            )
        update = module.update
        if isinstance(update, NoUpdate):
            update = NoUpdate(_covered_shape(placements))
            module = _fitted(module, update.shape, placements[0], weight_index)
        yield (match := MatchedModule(module, ((update, placements),)))
        if module.transform.for_bias():
            for bias in _bias_beside(module, update.shape[0], weight_index):
                yield replace(bias, layer=match)


def _fitted(
    module: Module, matrix: tuple[int, int], placement: Placement, weight_index: WeightIndex
) -> Module:
    """Returns the module with its transform checked against its weight's (out, in, *kernel)."""
    stored = weight_index.specs[placement.target].shape
    shape = (matrix[0], *stored[1:]) if len(stored) > 2 and placement.expert is None else matrix
    return replace(module, transform=module.transform.fitted_to(shape))


def _bias_beside(module: Module, outs: int, weight_index: WeightIndex) -> Iterator[MatchedModule]:
    """Yields a module for the layer's bias, if the method changes that too and the base has one."""
    parameter = module.parameter.removesuffix("weight") + "bias"
    if not (transform := module.transform.for_bias()) or not (ref := weight_index.ref(parameter)):
        return
    update = NoUpdate((outs, 1))
    if not (placements := fit_placements(ref, update.shape, False, weight_index)):
        raise shape_mismatch(module.origin, parameter, (outs,), ref, weight_index)
    bias = replace(
        module, name=f"{module.name}.bias", parameter=parameter, update=update, transform=transform
    )
    yield MatchedModule(bias, ((update, placements),))


def _covered_shape(placements: tuple[Placement, ...]) -> tuple[int, int]:
    outs = sum(len(rows.source) for placement in placements for rows in placement.rows)
    return outs, sum(len(columns.source) for columns in placements[0].columns)


def _shape_on(
    update: Update, ref: WeightRef, transposed: bool, weight_index: WeightIndex
) -> tuple[int, int]:
    """Returns an update's (out, in), with the base's size for any that the adapter leaves open."""
    if not isinstance(update, NoUpdate):
        return update.shape
    step, span = -1 if transposed != ref.transposed else 1, ref.part or RowSpan()
    shapes = [matrix_shape(weight_index.specs[name], ref.expert)[::step] for name in ref.targets]
    outs, ins = update.shape
    return outs or sum(span.length(shape[0]) for shape in shapes), ins or shapes[0][1]


def _ways(
    module: Module, ref: WeightRef, weight_index: WeightIndex, orientations: Orientations
) -> list[tuple[Placement, ...]]:
    """Returns the placements for each orientation that fits, with the untransposed one first."""
    update, target = module.update, ref.targets[0]
    if isinstance(module.packing, KernelPacking) and module.packing.kernel:
        return [(as_kernel(module, ref, weight_index),)]
    if ref.expert is not None or (".experts." in target and (ref.part or ref.targets[1:])):
        shapes = {way: _shape_on(update, ref, way, weight_index) for way in (False, True)}
        return [place_expert(module, shapes, ref, weight_index, orientations)]
    options = orientations.options(module, target)
    kernel = weight_index.specs[target].shape[2:]
    shapes, ways = {}, []
    for option in options:
        shapes[option] = shape = _shape_on(update, ref, option, weight_index)
        if placements := fit_placements(ref, shape, option, weight_index):
            ways.append(placements)
    if len(update.kernel) == len(kernel) and update.kernel != kernel:
        raise shape_mismatch(
            module.origin, f"the kernel of {module.name}", update.kernel, ref, weight_index
        )
    if not ways:
        raise shape_mismatch(module.origin, module.name, shapes[options[0]], ref, weight_index)
    return ways
