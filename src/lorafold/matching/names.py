"""Finds the base's weights that a parameter's name stands for, and places an update in them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache

from lorafold.architectures import registry
from lorafold.architectures.core.alternative_names import NameIndex, alternative_names
from lorafold.architectures.core.components import module_path_of
from lorafold.architectures.core.name_tables import RowSpan
from lorafold.architectures.core.qkv_order import regrouped
from lorafold.architectures.core.rules import keyword_of, renamed
from lorafold.errors import MismatchError
from lorafold.matching.components import ComponentIndex
from lorafold.matching.loaded import LoadedNames
from lorafold.matching.refs import WeightRef
from lorafold.models.model import Model
from lorafold.placement import Placement
from lorafold.storage.tensors import TensorSpec
from lorafold.wording import shape_text, some

_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")
_ALL_ROWS = RowSpan()
_index_maps = lru_cache(maxsize=256)(RowSpan.index_maps)  # which weights of one shape then share


class WeightIndex:
    """The weights that adapters can change, searchable by the names that adapters give them.

    `specs` holds the base's weights, and those that adapters add or replace. With a `model`, the
    search also follows transformers' conversion mapping.
    """

    def __init__(
        self, weights: Mapping[str, TensorSpec], label: str, model: Model | None = None
    ) -> None:
        self.label, self._model = label, model
        self.specs = dict(weights)
        self._index = NameIndex(weights, label)
        self._fusions = [fusion for family in registry.ARCHITECTURES for fusion in family.fusions]
        self._fusion_words = {
            keyword_of(name)
            for fusion in self._fusions
            for name in (fusion.original, *fusion.parts)
        }
        self.tops = self._index.tops
        self.loaded = LoadedNames(model) if model and model.model_type else None

    def put(self, name: str, spec: TensorSpec) -> None:
        """Records a weight that an adapter adds, or the new shape of one that it replaces."""
        self._index.add(name)
        self.specs[name] = spec

    def name(self, parameter: str) -> str | None:
        """Returns the stored name of a parameter that is at most renamed, or else None."""
        return self._index.find(parameter)

    @cached_property
    def components(self) -> ComponentIndex:
        """The index by diffusion component, which is built on first use."""
        return ComponentIndex(self.specs, self.label)

    def ref(self, parameter: str) -> WeightRef | None:
        """Returns where a parameter is stored, by the tables or by transformers' mapping."""
        ref, model = self.ref_by_tables(parameter), self._model
        if not model or not self.loaded:
            return ref
        # The tables guess at prefixes, so a name that transformers is known to give goes first.
        if parameter not in self.specs and self.loaded.is_recorded(parameter):
            return self.loaded.ref(parameter)
        # A head that is only presumed to be tied may be stored under a name that no table has.
        is_presumed = ref and ref.targets[0] not in model.weights
        if ref and not (is_presumed and model.setting("tie_word_embeddings") is None):
            return ref
        return self.loaded.ref(parameter) or ref

    def ref_by_tables(self, parameter: str) -> WeightRef | None:
        """Returns where a parameter is stored, as far as the families' own tables show."""
        if parameter in self.specs:
            return WeightRef((parameter,))
        if module_path_of(parameter).component:
            return self.components.ref(parameter) or self._in_transformers(parameter)
        return self._in_transformers(parameter) or self.components.ref(parameter)

    def _in_transformers(self, parameter: str) -> WeightRef | None:
        if name := self.name(parameter):
            return WeightRef((name,))
        return next(
            (ref for name in alternative_names(parameter) for ref in self._fused_or_stacked(name)),
            None,
        )

    def _fused_or_stacked(self, name: str) -> Iterator[WeightRef]:
        yield from self._in_stack(name)
        if self._fusion_words.isdisjoint(name.split(".")):
            return
        for fusion in self._fusions:
            if renamed(name, fusion.original, fusion.original):
                parts = [self.name(renamed(name, fusion.original, p) or "") for p in fusion.parts]
                if all(parts):
                    yield WeightRef(tuple(filter(None, parts)))
            for index, part in enumerate(fusion.parts):
                if whole := renamed(name, part, fusion.original):
                    found = self.name(whole)
                    for ref in [WeightRef((found,))] if found else self._in_stack(whole):
                        yield replace(ref, part=fusion.span(index))

    def _in_stack(self, name: str) -> Iterator[WeightRef]:
        found = _ONE_EXPERT.fullmatch(name)
        if found and (stack := self.name(f"{found[1]}.{found[3]}")):
            yield WeightRef((stack,), expert=int(found[2]))


def matrix_shape(spec: TensorSpec, expert: int | None = None) -> tuple[int, int]:
    """Returns the shape of a weight, or of one expert in it, as (first axis, all other axes)."""
    shape = spec.shape if expert is None else spec.shape[1:]
    if len(shape) == 2:
        return shape
    return math.prod(shape[:1]), math.prod(shape[1:])


def fit_placements(
    ref: WeightRef, shape: tuple[int, int], transposed: bool, weight_index: WeightIndex
) -> tuple[Placement, ...]:
    """Returns where an update of shape (out, in) lands, or () if the shapes do not agree.

    `transposed` says that the weights are to be taken as stored (in, out).
    """
    outs, ins = shape
    span = ref.part or _ALL_ROWS
    placements, done, transposed = [], 0, transposed != ref.transposed
    for target in ref.targets:
        spec = weight_index.specs[target]
        stored = matrix_shape(spec, ref.expert)
        height, width = stored[::-1] if transposed else stored
        axes = len(spec.shape) - (ref.expert is not None)
        if width != ins or height % span.total or (transposed and axes != 2):
            return ()
        if ref.expert is not None and (axes != 2 or ref.expert >= spec.shape[0]):
            return ()
        rows = ref.rows or _index_maps(span, height, done)
        if ref.orders:
            rows = tuple(regrouped(rows[0], ref.orders, outs, height))
        placements.append(
            Placement(
                target,
                stored,
                rows=rows,
                columns=_index_maps(_ALL_ROWS, ins, 0),
                transposed=transposed,
                expert=ref.expert,
            )
        )
        done += span.length(height)
    return tuple(placements) if done == outs else ()


def shape_mismatch(
    origin: str, name: str, shape: tuple[int, ...], ref: WeightRef, weight_index: WeightIndex
) -> MismatchError:
    """Returns the error for an adapter's tensor whose shape does not fit the base's weights."""
    targets = [f"{name} ({shape_text(weight_index.specs[name].shape)})" for name in ref.targets]
    rows, columns = matrix_shape(weight_index.specs[ref.targets[0]])
    widens = len(shape) == 2 and shape[0] == rows and shape[1] > columns
    doubt = ", or does it widen that layer, which cannot be merged" if widens else ""
    return MismatchError(
        f"{origin}: {name} is {shape_text(shape)}, which does not fit {some(targets)} in "
        f"{weight_index.label}; was it trained on another model{doubt}? Check which base the "
        "adapter is for"
    )
