"""Finds the tensors of llama.cpp's model that the updates of a base's weights belong to."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

from lorafold.adapters.sums import Term
from lorafold.adapters.weight_updates import WeightUpdate
from lorafold.architectures.core import llama_cpp
from lorafold.architectures.core.gguf_layouts import GgufLayout, chained
from lorafold.architectures.core.gguf_mappings import GgufMapping, stored_shape
from lorafold.architectures.core.gguf_orders import UnknownOrderError
from lorafold.architectures.core.gguf_sources import GgufSource, Shape, Stacking
from lorafold.matching.experts import is_stack_transposed, stack_refs
from lorafold.matching.gguf_modules import unknown_order, with_columns
from lorafold.matching.names import WeightIndex, fit_placements
from lorafold.methods.views import transposed
from lorafold.models.model import Model
from lorafold.placement import Placement
from lorafold.storage.dtypes import FLOAT32
from lorafold.storage.tensors import TensorSpec

_NUMBER = re.compile(r"\.(\d{1,4})\.")  # a name's first is that of its block


class GgufTerm(NamedTuple):
    """One addend of the update of a GGUF tensor, or of one expert in it, as (out, in)."""

    placement: Placement  # names the tensor, its shape as a matrix, and the expert
    term: Term
    experts: int  # in the tensor; 0 if it is no stack


class GgufTargets:
    """The layout of the GGUF file that a base is, or that llama.cpp's converter makes of it."""

    def __init__(self, base: Model, mapping: GgufMapping) -> None:
        self._base, self._base_index = base, WeightIndex(base.weights, base.label)
        self._unknown: dict[str, UnknownOrderError] = {}
        self._layout = base.gguf_layout or self._converted(mapping)
        parameters = self._layout.by_parameter.items()
        specs = {name: TensorSpec(FLOAT32, parts[0].shape) for name, parts in parameters}
        self._index = WeightIndex(
            dict.fromkeys(self._unknown, TensorSpec(FLOAT32, ())) | specs, base.label
        )

    def terms(self, change: WeightUpdate) -> list[GgufTerm]:
        """Returns an update in llama.cpp's places, or nothing if llama.cpp would not apply it."""
        place, is_transposed = change.in_stack, change.is_conv1d
        if not (ref := self._index.ref_by_tables(place.stack if place else change.name)):
            return []
        if error := self._unknown.get(ref.targets[0]):
            raise unknown_order(change.name, error, self._base)
        ref = replace(ref, expert=place.expert) if place else ref
        if ref.expert is not None:
            is_transposed = self._layout.by_parameter[ref.targets[0]][0].source.transposed
            if is_transposed and ref.part:  # its outputs need not be one half of the stack's
                return []
        found: list[GgufTerm] = []
        for whole in fit_placements(ref, change.matrix, is_transposed, self._index):
            for term in change.terms:
                placement = replace(whole, rows=chained(term.rows, whole.rows))
                for part, stored in self._layout.stored(placement):
                    if not part.source.takes_adapter:
                        return []
                    found.append(
                        GgufTerm(stored, _placed(term, stored), part.is_stack * part.shape[0])
                    )
        return found

    def _converted(self, mapping: GgufMapping) -> GgufLayout:
        """Returns the layout of those tensors that can take an adapter, from the base's shapes."""
        settings = llama_cpp.settings_of(self._base.language_configs)
        numbers = filter(None, map(_NUMBER.search, self._base.weights))
        layers = 1 + max((int(number[1]) for number in numbers), default=0)
        shapes: dict[str, Shape] = {}
        for key, source in mapping.written(layers, settings):
            if source.takes_adapter and (shape := self._shape_of(source)):
                try:
                    own = stored_shape(source, shape, settings)
                    shapes |= {key: own} if mapping.parts(key, own, settings) else {}
                except UnknownOrderError as error:
                    self._unknown[source.name] = error
        return GgufLayout.of(mapping, shapes, settings)

    def _shape_of(self, source: GgufSource) -> Shape | None:
        """Returns the shape of a matrix or a stack of the base, the way round that `source` is."""
        index = self._base_index
        if source.stacking is not Stacking.EXPERTS:
            name = index.name(source.name)
            return index.specs[name].shape if name and len(index.specs[name].shape) == 2 else None
        if not (refs := stack_refs(source.name, index)):
            return None
        shapes = [index.specs[name].shape[-2:] for name in refs[0].targets]
        matrix = sum(shape[0] for shape in shapes), shapes[0][-1]
        is_flipped = is_stack_transposed(refs[0], index) != source.transposed
        return len(refs), *(matrix[::-1] if is_flipped else matrix)


def _placed(term: Term, placement: Placement) -> Term:
    """Returns a term with its rows and columns where a placement puts them in the stored matrix."""
    update, rows, columns = term.update, placement.rows, placement.columns
    if placement.transposed:
        update, rows, columns = transposed(update), columns, rows
    return replace(term, update=with_columns(update, columns, placement.shape[1]), rows=rows)
