"""Decides what a denoiser's modules are called in the output, under one family's table."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from lorafold.adapters.output_dialects import OutputDialect
from lorafold.architectures.core.name_tables import (
    DIFFUSERS,
    ORIGINAL,
    NameMapping,
    NameTable,
    flat,
    unchanged,
)


class InputName(NamedTuple):
    """A module of the denoiser, as an input adapter names it."""

    module: str
    is_in_target_dialect: bool
    is_layer: bool


class OutputPlace(NamedTuple):
    """The output module that takes an update, and which of its parts the update is."""

    mapping: NameMapping
    part: int = 0

    def agrees_with(self, other: OutputPlace) -> bool:
        """Says whether both places are the same rows of one module, apart from flattening."""
        ours, theirs = (
            (flat(mapping.original), mapping.shares, mapping.swapped, part)
            for mapping, part in (self, other)
        )
        return ours == theirs


class OutputNames:
    """The output's layout under one family's table, and the input's names that carry over."""

    def __init__(
        self, name_table: NameTable, target: OutputDialect, given: Sequence[InputName]
    ) -> None:
        self.name_table, self._target, self._given = name_table, target, given
        self._layouts = {name_table.layout_of(entry.module) for entry in given} - {None}

    @property
    def may_stay(self) -> bool:
        """Whether the input is already in the output's dialect, and in a layout that suits it."""
        is_in_dialect = any(entry.is_in_target_dialect for entry in self._given)
        takes_both = self._target.name == "kohya" and self.name_table.kohya_takes_both_layouts
        is_taken = self._target.keeps_layout or takes_both or self._layouts <= {self._usual_layout}
        return is_in_dialect and len(self._layouts) < 2 and is_taken

    @cached_property
    def _usual_layout(self) -> str:
        is_taken = self._target.name == "comfy" and self.name_table.comfy_takes_diffusers_layers
        if is_taken and self._layouts == {DIFFUSERS} and all(g.is_layer for g in self._given):
            return DIFFUSERS
        return ORIGINAL if self._target.has_original_names(self.name_table) else DIFFUSERS

    def layout(self, stays: bool) -> str:
        """Returns the layout of the output. If the input `stays`, that is the input's own."""
        return (
            next(iter(self._layouts)) or ""
            if stays and len(self._layouts) == 1
            else self._usual_layout
        )

    def changes_layout(self, stays: bool) -> bool:
        """Says whether some of the input's names are not those of the output's layout."""
        return not self._layouts <= {self.layout(stays)}

    def place(self, module: str, stays: bool) -> OutputPlace | None:
        """Returns the output module for a name, or None if the table cannot move it there."""
        layout = self.layout(stays)
        if found := self.name_table.from_diffusers(module):
            mapping, index = found
            if mapping.only_in not in (None, layout):
                return None
            if layout == DIFFUSERS:
                return OutputPlace(unchanged(mapping.parts[index]))
            return self._spellings.get(mapping.parts[index], OutputPlace(mapping, index))
        whole = self.name_table.from_original(module)  # it was left uncut
        return OutputPlace(unchanged(whole.original)) if whole and layout == ORIGINAL else None

    @cached_property
    def _spellings(self) -> dict[str, OutputPlace]:
        """The input's own name for each module that has several in the original layout."""
        mappings: dict[str, set[NameMapping]] = {}
        for module, is_in_dialect, _ in self._given:
            if not (mapping := self.name_table.from_original(module)):
                found = self.name_table.from_diffusers(module)
                mapping = found[0] if found else None
            elif not is_in_dialect and (usual := self.name_table.from_diffusers(mapping.parts[0])):
                mapping = mapping if usual[0].parts == mapping.parts else usual[0]
            for part in mapping.parts if mapping else ():
                mappings.setdefault(part, set()).update(filter(None, [mapping]))
        agreed = {part: own.pop() for part, own in mappings.items() if len(own) == 1}
        return {
            part: OutputPlace(mapping, mapping.parts.index(part))
            for part, mapping in agreed.items()
            if all(other in agreed for other in mapping.parts)
        }
