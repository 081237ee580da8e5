"""Places an adapter's whole tensors: over the base's, or beside them as a new head."""

from __future__ import annotations

from dataclasses import dataclass, replace

from lorafold.adapters.adapter import Adapter, Replacement
from lorafold.architectures.core.architecture import LayerKind
from lorafold.architectures.core.blocks import is_in_block
from lorafold.architectures.core.layer_kinds import is_kind, is_token_embedding
from lorafold.errors import MismatchError
from lorafold.matching.experts import is_stack_transposed, stack_refs
from lorafold.matching.names import WeightIndex, fit_placements, matrix_shape, shape_mismatch
from lorafold.matching.refs import WeightRef
from lorafold.models.heads import LABEL_LAYER
from lorafold.models.loading.views import expert_of
from lorafold.placement import IndexMap, Placement
from lorafold.storage.tensors import TensorSpec


@dataclass(frozen=True)
class MatchedReplacement:
    """An adapter's whole tensor, with the base weight that it overwrites or adds."""

    replacement: Replacement
    target: str
    spec: TensorSpec  # of the target afterwards
    placement: Placement | None = None  # when only a part of the target is overwritten


def match_replacement(
    replacement: Replacement, adapter: Adapter, weight_index: WeightIndex
) -> list[MatchedReplacement]:
    """Returns a match for each weight that a whole tensor goes to, or [] if it has no place."""
    tensor = replacement.tensor
    ref = weight_index.ref(replacement.parameter)
    if ref is None and (replacements := _by_expert(replacement, weight_index)):
        return replacements
    if ref is None:
        name = _new_name(replacement, adapter, weight_index)
        return [MatchedReplacement(replacement, name, tensor)] if name else []
    target = ref.targets[0]
    spec = weight_index.specs[target]
    if replacement.rows is not None:
        return [
            MatchedReplacement(replacement, target, spec, _rows(replacement, ref, weight_index))
        ]
    if ref != WeightRef((target,)):
        placements = fit_placements(
            ref, matrix_shape(tensor), is_stack_transposed(ref, weight_index), weight_index
        )
        if placements:
            return [
                MatchedReplacement(replacement, p.target, weight_index.specs[p.target], p)
                for p in placements
            ]
    elif _squeezed(tensor.shape) == _squeezed(spec.shape):
        return [MatchedReplacement(replacement, target, spec)]
    elif tensor.shape[1:] == spec.shape[1:] and tensor.count and may_resize(target):
        return [MatchedReplacement(replacement, target, TensorSpec(spec.dtype, tensor.shape))]
    raise shape_mismatch(tensor.origin, tensor.name, tensor.shape, ref, weight_index)


def _by_expert(replacement: Replacement, weight_index: WeightIndex) -> list[MatchedReplacement]:
    """Places a whole stack of experts in a base that stores them in another way."""
    stack, replacements = replacement.tensor, []
    refs = stack_refs(replacement.parameter, weight_index) if len(stack.shape) == 3 else []
    for expert, ref in enumerate(refs):
        placements = fit_placements(ref, (stack.shape[1], stack.shape[2]), False, weight_index)
        if not placements or len(refs) != stack.shape[0]:
            raise shape_mismatch(stack.origin, stack.name, stack.shape, ref, weight_index)
        own = replace(replacement, tensor=expert_of(stack, expert))
        replacements += [
            MatchedReplacement(own, p.target, weight_index.specs[p.target], p) for p in placements
        ]
    return replacements


def is_declared(parameter: str, adapter: Adapter) -> bool:
    """Says whether the adapter's config lists a parameter's module as trained whole."""
    return any(f"{saved}." in parameter for saved in adapter.training.saved_modules)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def may_resize(name: str) -> bool:
    """Says whether a parameter may change its number of rows, which are then tokens or labels."""
    if LABEL_LAYER.fullmatch(name):
        return True
    module = name.removesuffix(".weight").removesuffix(".bias")
    return not is_in_block(name) and is_kind(module, LayerKind.ROW_PER_TOKEN)


def _new_name(replacement: Replacement, adapter: Adapter, weight_index: WeightIndex) -> str | None:
    """Returns the name under which a tensor that the base lacks is added, if it is a head's.

    Any other stray tensor is the sign of a wrong base.
    """
    name = replacement.parameter
    top, _, tail = name.partition(".")
    if replacement.rows is not None or is_in_block(name) or is_token_embedding(name):
        return None
    if tail.startswith("pooler."):
        return name if top in weight_index.tops else tail
    if LABEL_LAYER.fullmatch(name) or is_declared(name, adapter):
        return name
    return name if top not in weight_index.tops and is_kind(top, LayerKind.TASK_HEAD) else None


def _rows(replacement: Replacement, ref: WeightRef, weight_index: WeightIndex) -> Placement:
    """Returns the placement of the single tokens' rows that an adapter trained."""
    tensor, rows, target = replacement.tensor, replacement.rows or (), ref.targets[0]
    height, width = matrix_shape(weight_index.specs[target])
    if ref != WeightRef((target,)) or matrix_shape(tensor)[1] != width:
        raise shape_mismatch(tensor.origin, tensor.name, tensor.shape, ref, weight_index)
    if max(rows, default=0) >= height:
        raise MismatchError(
            f"{tensor.origin} trains token {max(rows)}, but {target} has only {height} rows; "
            "save the adapter with save_embedding_layers=True, or merge into the resized base"
        )
    runs: list[IndexMap] = []
    for index, row in enumerate(rows):
        length = len(runs.pop().source) if runs and runs[-1].target.stop == row else 0
        runs.append(IndexMap.of(length + 1, index - length, row - length))
    return Placement(target, (height, width), rows=tuple(runs), columns=(IndexMap.of(width),))
