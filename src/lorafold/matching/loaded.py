"""Finds in a checkpoint what transformers loads under an in-memory name."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property

from lorafold.architectures.core.alternative_names import NameIndex
from lorafold.architectures.core.name_tables import RowSpan
from lorafold.architectures.registry import model_type_named
from lorafold.deferred import install_command
from lorafold.errors import UnsupportedError
from lorafold.matching.refs import WeightRef
from lorafold.models.loading.parameters import Parameter
from lorafold.models.loading.recorded import recorded_layouts
from lorafold.models.loading.skeleton import NoSkeletonError, Skeleton
from lorafold.models.loading.strips import StoredLayout, Strips, height_of, with_index_maps
from lorafold.models.model import Model


class _Layouts:
    """The stored rows of a model's parameters, searchable by any of their names."""

    def __init__(self, layouts: dict[str, StoredLayout], label: str) -> None:
        self.by_name, self.index = layouts, NameIndex(layouts, label)

    def find(self, name: str) -> StoredLayout | None:
        return self.by_name.get(self.index.find(name) or "")


class LoadedNames:
    """A model's parameters under their in-memory names, by transformers' conversion mapping.

    The record of that mapping is asked first. The installed transformers, which may be newer and
    takes seconds to import, is asked only about names that the record does not settle.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._is_plain = model_type_named(model.model_type).body_prefix is not None

    def parameter(self, name: str) -> Parameter | None:
        """Describes the parameter of that name, if the installed transformers knows it."""
        found, skeleton = self._installed.index.find(name), self._skeleton
        return skeleton.parameters[found] if found and skeleton else None

    def is_recorded(self, name: str) -> bool:
        """Tells whether the record has exactly this name, and knows its stored rows."""
        layout = self._recorded.by_name.get(name)
        return bool(layout and layout.matrices and not layout.is_stack)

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
    def _recorded(self) -> _Layouts:
        is_needed = not self._is_plain and not self._model.checkpoint.is_gguf
        return _Layouts(recorded_layouts(self._model) if is_needed else {}, self._model.label)

    @cached_property
    def _skeleton(self) -> Skeleton | None:
        with suppress(NoSkeletonError):  # the names then stay unmatched, which is an error
            return None if self._is_plain else Skeleton(self._model)
        return None

    @cached_property
    def _installed(self) -> _Layouts:
        if not (skeleton := self._skeleton):
            return _Layouts({}, self._model.label)
        stored = skeleton.layouts(self._model.weights)
        tied = {
            alias: layout
            for name, layout in stored.items()
            for alias in skeleton.parameters[name].aliases
            if _leaf(alias) == _leaf(name)  # one layer in several places, and not a tied head
        }
        return _Layouts(tied | stored, self._model.label)

    def _layout(self, name: str) -> StoredLayout | None:
        layout = self._recorded.find(name)
        if not layout or not layout.matrices:
            layout = self._installed.find(name) or layout
        if layout and not layout.matrices:
            raise self._unknown(name)
        return layout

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
        install = f"install a transformers that knows this model (`{install_command('calibrate')}`)"
        first = "" if self._skeleton else f"{install}, or "
        return UnsupportedError(
            f"transformers computes {name} from the tensors of {self._model.label} in a way that "
            f"lorafold cannot follow; {first}merge the adapter in PEFT, with merge_and_unload()"
        )


def _leaf(name: str) -> list[str]:
    return name.split(".")[-2:]
