"""Gives changes the names of a dialect's layout, cutting and fusing their rows on the way."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from lorafold.adapters.output_dialects import OutputDialect
from lorafold.adapters.weight_updates import WeightUpdate, group_by_weight
from lorafold.architectures.core.components import (
    DENOISER,
    DENOISERS,
    is_encoder,
    module_path_of,
    prefix_of,
)
from lorafold.architectures.core.detection import DetectedLayout
from lorafold.architectures.core.name_tables import NameMapping, flat, unchanged
from lorafold.architectures.core.qkv_order import is_single_file
from lorafold.converting import name_warnings
from lorafold.converting.inferred_base import base_required
from lorafold.converting.output_names import InputName, OutputNames, OutputPlace
from lorafold.converting.prefixes import PrefixChooser
from lorafold.errors import MismatchError, UnsupportedError
from lorafold.placement import IndexMap
from lorafold.wording import shape_text, some

_WRAPPED = re.compile(r"(model\.)?diffusion_model\.|text_encoders\.")


@dataclass
class Renamer:
    """This moves changes between layouts: first `split` them, and then have them `spelled`."""

    label: str
    detected: DetectedLayout
    target: OutputDialect
    has_base: bool
    _given: list[InputName] = field(default_factory=list, init=False)
    _warnings: list[str] = field(default_factory=list, init=False)

    def split(self, changes: Sequence[WeightUpdate]) -> list[WeightUpdate]:
        """Gives changes diffusers' names, which fuse nothing, wherever the family settles them."""
        changes = [self._unwrapped(change) for change in changes]
        for change in changes:
            if change.module_path.component in DENOISERS:
                is_layer = len(change.shape) > 1 and not change.parameter
                self._given += [
                    InputName(
                        module_path_of(parameter).module, dialect == self.target.name, is_layer
                    )
                    for dialect, parameter in change.sources
                ] or [InputName(change.module_path.module, False, is_layer)]
        self._warnings += self._qkv_warnings(changes)
        return group_by_weight(part for change in changes for part in self._parts(change))

    def spelled(self, changes: Sequence[WeightUpdate]) -> list[WeightUpdate]:
        """Gives changes that are split the names and the prefixes of the target."""
        tables = [OutputNames(n, self.target, self._given) for n in self.detected.candidates]
        stays = any(table.may_stay for table in tables)
        placed = group_by_weight(self._placed(change, tables, stays) for change in changes)
        if self._given:
            self._warnings += self._name_warnings(placed, tables, stays)
        prefixes = PrefixChooser(self.label, self.detected, self.target.name, self._warnings)
        return prefixes.added([self._in_own_folder(change) for change in placed])

    def warnings(self) -> Iterator[str]:
        yield from self._warnings

    def _qkv_warnings(self, changes: Sequence[WeightUpdate]) -> list[str]:
        """Nothing marks the order of fused rows in the difference of two models."""
        mappings = (
            self.detected.mapping_of(change.module_path) for change in changes if not change.sources
        )
        if not (
            fused := next((mapping for mapping in mappings if mapping and mapping.head_rows), None)
        ):
            return []
        if not is_single_file(self.detected.folder):
            raise UnsupportedError(
                f"{self.label} does not show whether the rows of {fused.original} are stacked or "
                "interleaved; extract from single files or from diffusers' folders, or pass "
                "--skip qkv_proj"
            )
        return [
            f"the fused QKV rows of {self.label} are taken to be stacked, as in every published "
            "single file; the result is wrong if it was made from the makers' shards"
        ]

    def _unwrapped(self, change: WeightUpdate) -> WeightUpdate:
        """Takes a single file's prefix off the name of a model that has no table."""
        component, module, is_bias = change.module_path
        if component != DENOISER or not _WRAPPED.match(module):
            return change
        module_path = module_path_of(f"{module}.weight")._replace(is_bias=is_bias)
        return replace(
            change, module_path=module_path, parameter=change.parameter and module_path.module
        )

    def _mapping_of(self, change: WeightUpdate) -> NameMapping | None:
        component, module, _ = change.module_path
        if self.target.name == "peft" and module.startswith("encoder.layers."):
            return None  # CLIP as this release of transformers has it
        mapping = self.detected.mapping_of(change.module_path)
        if mapping and is_encoder(component) and self.target.name != "peft":
            given = {(d, module_path_of(p).module) for d, p in change.sources}
            if given == {(self.target.name, module)} and not mapping.changes_rows:
                return unchanged(mapping.original)
        return mapping

    def _parts(self, change: WeightUpdate) -> Iterator[WeightUpdate]:
        module = change.module_path.module
        if not (mapping := self._mapping_of(change)):
            yield change
            return
        unit, rest = divmod(change.matrix[0], sum(mapping.shares))
        width = unit * mapping.shares[0]  # Q is square wherever the parts differ in height
        is_uneven = len(set(mapping.shares)) > 1 and change.shape[1:] not in ((), (width,))
        is_odd = mapping.swapped and unit % 2
        if rest or is_uneven or is_odd or (mapping.transposed and not change.is_conv1d):
            raise MismatchError(
                f"{self.label}: {module} is {shape_text(change.shape)}, which is not the shape of "
                f"{some(mapping.parts, 4)}; lorafold has no table for this variant, so leave it "
                "out with --skip"
            )
        for index, part in enumerate(mapping.parts):
            rows = mapping.to_part(index, change.matrix[0])
            moved = _moved(change, part, unit * mapping.shares[index], rows)
            if moved.terms:
                yield replace(moved, is_conv1d=change.is_conv1d and not mapping.transposed)

    def _placed(
        self, change: WeightUpdate, tables: Sequence[OutputNames], stays: bool
    ) -> WeightUpdate:
        component, module, _ = change.module_path
        place = self._place(module, tables, stays) if component in DENOISERS else None
        if not place:
            is_flattened = "." not in module and any(map(str.isdigit, module.split("_")))
            is_flattened &= any(prefix_of(name).endswith("_") for _, name in change.sources)
            if is_flattened and not self.has_base and self.target.needs_dots:
                raise base_required(self.label, f"no table restores the name of {module}")
            return change
        mapping, index = place
        unit, rest = divmod(change.matrix[0], mapping.shares[index])
        if rest:
            raise self._unsettled(f"{module} is {shape_text(change.shape)}, unlike its family's")
        height = unit * sum(mapping.shares)
        return _moved(change, mapping.original, height, mapping.to_original(index, height))

    def _place(self, module: str, tables: Sequence[OutputNames], stays: bool) -> OutputPlace | None:
        """Finds the one place on which all candidates agree; None if the name is to be kept."""
        places = [table.place(module, stays) for table in tables]
        if not any(places):
            is_lost = any(t.changes_layout(stays) or t.name_table.resolve(module) for t in tables)
            if is_lost and not (stays or self._is_taken_anyway(module, tables)):
                raise self._unmapped(module, tables)
            return None
        first = places[0]
        if first and all(place and place.agrees_with(first) for place in places):
            is_kept = (
                flat(first.mapping.original) == flat(module) and not first.mapping.changes_rows
            )
            if is_kept or self.detected.is_known:
                given = (p for p in places if p and p.mapping.original in self._given_names)
                return next(given, first)
        raise self._unsettled(
            f"its names could be those of {self._titles(tables)}, or of a like model"
        )

    @cached_property
    def _given_names(self) -> set[str]:
        return {entry.module for entry in self._given}

    def _is_taken_anyway(self, module: str, tables: Sequence[OutputNames]) -> bool:
        is_listed = all(table.name_table.resolve(module) for table in tables)
        takes_both = all(table.name_table.kohya_takes_both_layouts for table in tables)
        return is_listed and takes_both and self.target.name == "kohya"

    def _unmapped(self, module: str, tables: Sequence[OutputNames]) -> UnsupportedError:
        if not self.detected.is_known:
            return self._unsettled(f"its names could be those of {self._titles(tables)}")
        if not self.has_base and not all(table.name_table.resolve(module) for table in tables):
            remedy = "leave it out with --skip, or pass the model that it is for as --base"
        elif not self.has_base and (len(tables) > 1 or tables[0].name_table.names_depend_on_sizes):
            return self._unsettled(
                f"its names do not show what {module} is called in the other layout"
            )
        else:
            remedy = "leave it out with --skip"
        return UnsupportedError(
            f"{self.label}: lorafold's table for {self.detected.title} cannot move {module} to the "
            f"layout of --to {self.target.name}; {remedy}"
        )

    def _unsettled(self, cause: str) -> UnsupportedError:
        if not self.has_base:
            return base_required(self.label, cause)
        return UnsupportedError(
            f"{self.label}: {cause}, and the base does not settle it; use a whole model in the "
            f"layout that --to {self.target.name} is for as the base"
        )

    def _titles(self, tables: Sequence[OutputNames]) -> str:
        return " or ".join(table.name_table.title for table in tables[:3])

    def _in_own_folder(self, change: WeightUpdate) -> WeightUpdate:
        """Moves what a pipeline keeps beside the denoiser to a component of its own."""
        component, module, _ = change.module_path
        folder, _, rest = module.partition(".")
        is_own = any(folder in name_table.own_folders for name_table in self.detected.candidates)
        other = self.detected.module_paths.get(change.name)
        is_beside = (
            other and self.detected.is_beside_denoiser(other.component) and self.detected.name_table
        )
        if component != DENOISER or not rest or not (is_own or is_beside):
            return change
        return replace(
            change, module_path=change.module_path._replace(component=folder, module=rest)
        )

    def _name_warnings(
        self, changes: Sequence[WeightUpdate], tables: Sequence[OutputNames], stays: bool
    ) -> Iterator[str]:
        if not self.detected.is_known:
            yield from name_warnings.of_unknown_family(
                self.label, changes, self.target, self.has_base
            )
            return
        if tables[0].changes_layout(stays):
            yield from name_warnings.of_family(self.label, self.detected, self.has_base)
        if not (self.target.keeps_layout and stays):
            yield from name_warnings.of_names(changes, self.detected, self.target)


def _moved(
    change: WeightUpdate, module: str, height: int, moves: Sequence[IndexMap]
) -> WeightUpdate:
    terms = (term.moved(moves) for term in change.terms)
    return replace(
        change,
        module_path=change.module_path._replace(module=module),
        shape=(height, *change.shape[1:]),
        terms=tuple(term for term in terms if term.rows),
        parameter=change.parameter and module,
    )
