"""Places the modules of a GGUF adapter whose tensors are more than renamed parameters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from lorafold.adapters.adapter import Module
from lorafold.adapters.expert_axis import ExpertFactors
from lorafold.adapters.sums import Term, sum_of
from lorafold.architectures.core import llama_cpp
from lorafold.architectures.core.gguf_layouts import chained, inverse
from lorafold.architectures.core.gguf_mappings import GgufPart, parts_of
from lorafold.architectures.core.gguf_orders import IndexMaps, UnknownOrderError
from lorafold.architectures.core.gguf_sources import GgufSource, Stacking
from lorafold.call_log import has_option
from lorafold.errors import MismatchError
from lorafold.matching.experts import place_expert, stack_refs
from lorafold.matching.names import WeightIndex, fit_placements, shape_mismatch
from lorafold.matching.orientation import Orientations
from lorafold.matching.refs import WeightRef
from lorafold.methods.updates import Update
from lorafold.methods.views import transposed
from lorafold.models.model import Model
from lorafold.placement import Placement


def gguf_refs(module: Module, weight_index: WeightIndex) -> list[WeightRef]:
    """Returns where the base has the parameters that a module changes; nothing if it lacks one."""
    assert module.gguf_tensor
    mapping = llama_cpp.gguf_mapping_named(module.gguf_tensor.architecture)
    sources = mapping.sources(module.gguf_tensor.key) if mapping else []
    found = [_refs(source, weight_index) for source in sources or [_unmapped(module)]]
    return [ref for refs in found for ref in refs] if all(found) else []


def gguf_pieces(
    module: Module, weight_index: WeightIndex, orientations: Orientations
) -> Iterator[tuple[Update, tuple[Placement, ...]]]:
    """Yields each low-rank pair of a module, with its rows' places in the base."""
    update, model = module.update, orientations.model
    pairs: Sequence[Update] = update.pairs() if isinstance(update, ExpertFactors) else [update]
    for part in _parts(module, pairs, model):
        refs = _refs(part.source, weight_index)
        if part.is_stack and len(refs) != len(pairs):
            raise MismatchError(
                f"{module.name} was trained on {len(pairs)} experts, but {model.label} has "
                f"{len(refs)}; was it trained on another model?"
            )
        for number, ref in enumerate(refs):
            # An expert's update is taken as (out, in), whichever way round its stack is.
            is_flipped = part.is_stack and part.source.transposed
            shape = part.matrix[::-1] if is_flipped else part.matrix
            if part.is_stack:
                shapes = dict.fromkeys((False, True), shape)
                whole = place_expert(module, shapes, ref, weight_index, orientations)
            elif not (whole := fit_placements(ref, shape, False, weight_index)):
                raise shape_mismatch(module.origin, module.name, shape, ref, weight_index)
            for own in part.placements:
                pair = pairs[own.expert or number]
                outs, ins = (own.columns, own.rows) if is_flipped else (own.rows, own.columns)
                pair = pair if own.transposed == is_flipped else transposed(pair)
                moved = (replace(p, rows=chained(inverse(outs), p.rows)) for p in whole)
                yield with_columns(pair, inverse(ins), shape[1]), tuple(p for p in moved if p.rows)


def with_columns(update: Update, moves: IndexMaps, width: int) -> Update:
    """Returns a low-rank update with its columns moved to their places among `width` columns."""
    term = Term(transposed(update), 1.0, moves)
    return update if term.is_all_of(width) else transposed(sum_of([term], (width, update.shape[0])))


def unknown_order(name: str, error: UnknownOrderError, model: Model) -> MismatchError:
    """Returns the error for a parameter whose order in llama.cpp the base does not show."""
    base = "the base (--base)" if has_option("--base") else "the base"
    return MismatchError(
        f"llama.cpp's order for {name} depends on the model's {error}, which {model.label} does "
        f"not show or which does not fit; {base} must be the model's GGUF file, or have its "
        "config.json"
    )


def _unmapped(module: Module) -> GgufSource:
    """Returns the source of a stack that only a GGUF base has, under the same key."""
    return GgufSource(module.parameter, stacking=Stacking.EXPERTS)


def _refs(source: GgufSource, weight_index: WeightIndex) -> list[WeightRef]:
    if source.stacking is Stacking.EXPERTS:
        return stack_refs(source.name, weight_index)
    return [ref] if (ref := weight_index.ref(source.name)) else []


def _parts(module: Module, pairs: Sequence[Update], model: Model) -> list[GgufPart]:
    assert module.gguf_tensor
    architecture, key = module.gguf_tensor
    is_stack = isinstance(module.update, ExpertFactors)
    shape = (len(pairs), *pairs[0].shape) if is_stack else pairs[0].shape
    mapping = llama_cpp.gguf_mapping_named(architecture)
    try:
        if not mapping or not mapping.sources(key):
            return list(parts_of(key, _unmapped(module), shape, {}))
        if not model.config:
            raise UnknownOrderError("sizes")
        return mapping.parts(key, shape, llama_cpp.settings_of(model.language_configs))
    except UnknownOrderError as error:
        raise unknown_order(module.name, error, model) from None
