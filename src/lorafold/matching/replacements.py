"""Where an adapter's whole tensors go: over the base's, or beside them as a new head."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from lorafold.adapters.adapter import Adapter, Replacement
from lorafold.errors import MismatchError
from lorafold.matching.names import Catalogue, fit, matrix_shape, misfit
from lorafold.matching.packed import is_stack_transposed, stack_sites
from lorafold.matching.refs import Site
from lorafold.models.heads import LABEL_LAYER
from lorafold.models.loading.views import expert_of
from lorafold.models.ties import TABLE
from lorafold.placement import Placement, Run
from lorafold.storage.tensors import Spec

_IN_A_BLOCK = re.compile(r"\.\d+\.\w+\.")
_HEAD = re.compile(r"classifier|head|pooler|score|summary|^cls$")
_ROW_PER_TOKEN = re.compile(r"head\b|\bemb\b|embed_out|predictions|vocab_proj|proj_out|^decoder\.")


@dataclass(frozen=True)
class Swap:
    replacement: Replacement
    target: str
    spec: Spec  # of the target afterwards
    placement: Placement | None = None  # when only a part of the target is overwritten


def swaps_for(replacement: Replacement, adapter: Adapter, catalogue: Catalogue) -> list[Swap]:
    """None when it has no place in the base."""
    tensor = replacement.tensor
    site = catalogue.site(replacement.parameter)
    if site is None and (swaps := _by_expert(replacement, catalogue)):
        return swaps
    if site is None:
        name = _new_name(replacement, adapter, catalogue)
        return [Swap(replacement, name, tensor)] if name else []
    target = site.targets[0]
    spec = catalogue.specs[target]
    if replacement.rows is not None:
        return [Swap(replacement, target, spec, _rows(replacement, site, catalogue))]
    if site != Site((target,)):
        placements = fit(
            site, matrix_shape(tensor), is_stack_transposed(site, catalogue), catalogue
        )
        if placements:
            return [Swap(replacement, p.target, catalogue.specs[p.target], p) for p in placements]
    elif _squeezed(tensor.shape) == _squeezed(spec.shape):
        return [Swap(replacement, target, spec)]
    elif tensor.shape[1:] == spec.shape[1:] and tensor.count and may_resize(target):
        return [Swap(replacement, target, Spec(spec.dtype, tensor.shape))]
    raise misfit(tensor.origin, tensor.name, tensor.shape, site, catalogue)


def _by_expert(replacement: Replacement, catalogue: Catalogue) -> list[Swap]:
    """Places a whole stack of experts in a base that stores them in another way."""
    stack, swaps = replacement.tensor, []
    sites = stack_sites(replacement.parameter, catalogue) if len(stack.shape) == 3 else []
    for expert, site in enumerate(sites):
        placements = fit(site, (stack.shape[1], stack.shape[2]), False, catalogue)
        if not placements or len(sites) != stack.shape[0]:
            raise misfit(stack.origin, stack.name, stack.shape, site, catalogue)
        own = replace(replacement, tensor=expert_of(stack, expert))
        swaps += [Swap(own, p.target, catalogue.specs[p.target], p) for p in placements]
    return swaps


def is_declared(parameter: str, adapter: Adapter) -> bool:
    """Whether the adapter's config lists it as part of a module that was trained whole."""
    return any(f"{saved}." in parameter for saved in adapter.training.saved_modules)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def may_resize(name: str) -> bool:
    """Only a vocabulary or a set of labels can change in size."""
    if LABEL_LAYER.fullmatch(name):
        return True
    return not _IN_A_BLOCK.search(name) and bool(TABLE.search(name) or _ROW_PER_TOKEN.search(name))


def _new_name(replacement: Replacement, adapter: Adapter, catalogue: Catalogue) -> str | None:
    """Only a head can be new. Any other stray tensor is the sign of a wrong base."""
    name = replacement.parameter
    top, _, tail = name.partition(".")
    if replacement.rows is not None or _IN_A_BLOCK.search(name) or TABLE.search(name):
        return None
    if tail.startswith("pooler."):
        return name if top in catalogue.tops else tail
    if LABEL_LAYER.fullmatch(name) or is_declared(name, adapter):
        return name
    return name if top not in catalogue.tops and _HEAD.search(top) else None


def _rows(replacement: Replacement, site: Site, catalogue: Catalogue) -> Placement:
    tensor, rows, target = replacement.tensor, replacement.rows or (), site.targets[0]
    height, width = matrix_shape(catalogue.specs[target])
    if site != Site((target,)) or matrix_shape(tensor)[1] != width:
        raise misfit(tensor.origin, tensor.name, tensor.shape, site, catalogue)
    if max(rows, default=0) >= height:
        raise MismatchError(
            f"{tensor.origin} trains token {max(rows)}, but {target} has only {height} rows; "
            "save the adapter with save_embedding_layers=True, or merge into the resized base"
        )
    runs: list[Run] = []
    for index, row in enumerate(rows):
        length = len(runs.pop().source) if runs and runs[-1].target.stop == row else 0
        runs.append(Run.of(length + 1, index - length, row - length))
    return Placement(target, (height, width), tuple(runs), (Run.of(width),))
