"""Finds in a checkpoint what the installed transformers loads under an in-memory name."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property

from lorafold.architectures.core.alternative_names import NameIndex
from lorafold.architectures.core.name_tables import RowSpan
from lorafold.architectures.registry import model_type_named
from lorafold.errors import UnsupportedError
from lorafold.matching.refs import WeightRef
from lorafold.models.loading.parameters import Parameter
from lorafold.models.loading.skeleton import NoSkeletonError, Skeleton
from lorafold.models.loading.strips import StoredLayout, Strips, height_of, with_index_maps
from lorafold.models.model import Model


class LoadedNames:
    """A model's parameters under their in-memory names, for names that lorafold's tables lack.

    It imports transformers only when it is first asked.
    """

    def __init__(self, model: Model) -> None:
        self._model = model

    def parameter(self, name: str) -> Parameter | None:
        """Describes the parameter of that name, if transformers knows it."""
        found, skeleton = self._index.find(name), self._skeleton
        return skeleton.parameters[found] if found and skeleton else None

    def ref(self, name: str) -> WeightRef | None:
        """Returns where a parameter is stored, unless it is a stack that is put together."""
        layout = self._layout(name)
        return self._ref(name, layout.matrices[0]) if layout and not layout.is_stack else None

    def expert_refs(self, name: str) -> list[WeightRef]:
        """Returns where each expert of a stacked parameter is stored."""
        layout = self._layout(name)
        if layout and layout.is_copy:
            shape = self._model.weights[layout.sources[0]].shape
            return [
                WeightRef(layout.sources, expert=e) for e in range(shape[0] if shape[2:] else 0)
            ]
        return [self._ref(name, m) for m in layout.matrices] if layout and layout.is_stack else []

    @cached_property
    def _skeleton(self) -> Skeleton | None:
        if model_type_named(self._model.model_type).body_prefix is not None:
            return None
        with suppress(NoSkeletonError):  # the names then stay unmatched, which is an error
            return Skeleton(self._model)
        return None

    @cached_property
    def _layouts(self) -> dict[str, StoredLayout]:
        if not (skeleton := self._skeleton):
            return {}
        stored = skeleton.layouts(self._model.weights)
        tied = {
            alias: layout
            for name, layout in stored.items()
            for alias in skeleton.parameters[name].aliases
            if _leaf(alias) == _leaf(name)  # one layer in several places, and not a tied head
        }
        return tied | stored

    @cached_property
    def _index(self) -> NameIndex:
        return NameIndex(self._layouts, self._model.label)

    def _layout(self, name: str) -> StoredLayout | None:
        if not (found := self._index.find(name)):
            return None
        if not self._layouts[found].matrices:
            raise self._unknown(name)
        return self._layouts[found]

    def _ref(self, name: str, strips: Strips) -> WeightRef:
        first, tensors = strips[0], tuple(dict.fromkeys(strip.tensor for strip in strips))
        shapes = [self._model.weights[t].shape[first.expert is not None :] or (1,) for t in tensors]
        heights = [shape[first.transposed] for shape in shapes]
        if [strip.rows for strip in strips] == list(map(range, heights)):
            return WeightRef(tensors, expert=first.expert, transposed=first.transposed)
        if len(tensors) > 1:
            raise self._unknown(name)
        rows = tuple(run for _, run in with_index_maps(strips))
        part = RowSpan(0, height_of(strips), heights[0])  # each row counts as a share
        return WeightRef(
            tensors, part=part, expert=first.expert, transposed=first.transposed, rows=rows
        )

    def _unknown(self, name: str) -> UnsupportedError:
        return UnsupportedError(
            f"transformers computes {name} from the tensors of {self._model.label} in a way that "
            "lorafold cannot follow; merge the adapter in PEFT, with merge_and_unload()"
        )


def _leaf(name: str) -> list[str]:
    return name.split(".")[-2:]
