"""Gives updates the names of the output's layout, and splits and fuses their rows on the way."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from lorafold.adapters.output_dialects import OutputDialect
from lorafold.adapters.weight_updates import WeightUpdate, group_by_weight
from lorafold.architectures.core import diffusers_classes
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


@dataclass(kw_only=True)
class Renamer:
    """A converter of updates from the inputs' layouts to the output dialect's, in two steps.

    `split` brings all updates to diffusers' names, under which they can be combined. `renamed` then
    gives them the names of the output.
    """

    label: str
    detected: DetectedLayout
    target: OutputDialect
    has_base: bool
    _given: list[InputName] = field(default_factory=list, init=False)
    _warnings: list[str] = field(default_factory=list, init=False)

    def split(self, updates: Sequence[WeightUpdate]) -> list[WeightUpdate]:
        """Returns the updates under diffusers' names, which fuse nothing, where those are known."""
        updates = [self._unwrapped(update) for update in updates]
        for update in updates:
            if update.module_path.component in DENOISERS:
                is_layer = len(update.shape) > 1 and not update.parameter
                self._given += [
                    InputName(
                        module_path_of(parameter).module, dialect == self.target.name, is_layer
                    )
                    for dialect, parameter in update.sources
                ] or [InputName(update.module_path.module, False, is_layer)]
        if self._is_beyond_its_table():
            self.detected = self.detected.without_family()
        self._warnings += self._qkv_warnings(updates)
        return group_by_weight(part for update in updates for part in self._parts(update))

    def renamed(self, updates: Sequence[WeightUpdate]) -> list[WeightUpdate]:
        """Returns updates that were split under the names and the prefixes of the output."""
        tables = [OutputNames(n, self.target, self._given) for n in self.detected.candidates]
        stays = any(table.may_stay for table in tables)
        placed = group_by_weight(self._placed(update, tables, stays) for update in updates)
        if self._given:
            self._warnings += self._name_warnings(placed, tables, stays)
        prefixes = PrefixChooser(self.label, self.detected, self.target.name, self._warnings)
        return prefixes.added([self._in_own_folder(update) for update in placed])

    def warnings(self) -> Iterator[str]:
        """Yields the warnings that the two steps have collected."""
        yield from self._warnings

    @cached_property
    def _classes(self) -> list[diffusers_classes.DiffusersClass]:
        """diffusers' classes that have all of the input's layers, under the input's names."""
        return diffusers_classes.having({flat(g.module) for g in self._given if g.is_layer})

    def _is_beyond_its_table(self) -> bool:
        """Says whether the input has layers that no table can move, and is all diffusers' own.

        That is so for a relative of a family, such as a UNet with motion modules. To rename only
        the layers that the two share would give a layout that no loader has.
        """
        name_tables = self.detected.candidates
        has_others = bool(name_tables) and any(
            given.is_layer and not any(table.resolve(given.module) for table in name_tables)
            for given in self._given
        )
        return has_others and bool(self._classes)

    def _qkv_warnings(self, updates: Sequence[WeightUpdate]) -> list[str]:
        """Warns or refuses for extracted QKV updates, whose order of rows nothing marks."""
        mappings = (
            self.detected.mapping_of(update.module_path) for update in updates if not update.sources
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
            "single file; the result is wrong if it was made from the model's original shards"
        ]

    def _unwrapped(self, update: WeightUpdate) -> WeightUpdate:
        """Takes a single file's prefix off the name of a model that has no table."""
        component, module, is_bias = update.module_path
        if component != DENOISER or not _WRAPPED.match(module):
            return update
        module_path = module_path_of(f"{module}.weight")._replace(is_bias=is_bias)
        return replace(
            update, module_path=module_path, parameter=update.parameter and module_path.module
        )

    def _mapping_of(self, update: WeightUpdate) -> NameMapping | None:
        component, module, _ = update.module_path
        if self.target.name == "peft" and module.startswith("encoder.layers."):
            return None  # CLIP as this release of transformers has it
        mapping = self.detected.mapping_of(update.module_path)
        if mapping and is_encoder(component) and self.target.name != "peft":
            given = {(d, module_path_of(p).module) for d, p in update.sources}
            if given == {(self.target.name, module)} and not mapping.changes_rows:
                return unchanged(mapping.original)
        return mapping

    def _parts(self, update: WeightUpdate) -> Iterator[WeightUpdate]:
        """Yields an update's rows for each diffusers module that its weight holds."""
        module = update.module_path.module
        if not (mapping := self._mapping_of(update)):
            yield update
            return
        unit, rest = divmod(update.matrix[0], sum(mapping.shares))
        width = unit * mapping.shares[0]  # Q is square wherever the parts differ in height
        is_uneven = len(set(mapping.shares)) > 1 and update.shape[1:] not in ((), (width,))
        is_odd = mapping.swapped and unit % 2
        if rest or is_uneven or is_odd or (mapping.transposed and not update.is_conv1d):
            raise MismatchError(
                f"{self.label}: {module} is {shape_text(update.shape)}, which is not the shape of "
                f"{some(mapping.parts, 4)}; lorafold does not know this variant of the model, so "
                "leave it out with --skip"
            )
        for index, part in enumerate(mapping.parts):
            rows = mapping.to_part(index, update.matrix[0])
            moved = _moved(update, part, unit * mapping.shares[index], rows)
            if moved.terms:
                yield replace(moved, is_conv1d=update.is_conv1d and not mapping.transposed)

    def _placed(
        self, update: WeightUpdate, tables: Sequence[OutputNames], stays: bool
    ) -> WeightUpdate:
        """Returns an update at its rows in the output's module, under that module's name."""
        component, module, _ = update.module_path
        place = self._place(module, tables, stays) if component in DENOISERS else None
        if not place:
            if not self.has_base and self.target.needs_dots and "." not in module:
                return self._with_dots(update)
            return update
        mapping, index = place
        unit, rest = divmod(update.matrix[0], mapping.shares[index])
        if rest:
            raise self._unsettled(
                f"{module} is {shape_text(update.shape)}, which is not its shape in this model "
                "family"
            )
        height = unit * sum(mapping.shares)
        return _moved(update, mapping.original, height, mapping.to_original(index, height))

    def _with_dots(self, update: WeightUpdate) -> WeightUpdate:
        """Restores a flattened name that no table has, from diffusers' classes that fit."""
        component, module, _ = update.module_path
        if not any(prefix_of(name).endswith("_") for _, name in update.sources):
            return update
        classes = self._classes if component in DENOISERS else []
        names = {name for own in classes for name in own.dotted(module)}
        if len(names) == 1:
            return replace(update, module_path=update.module_path._replace(module=names.pop()))
        if names or any(map(str.isdigit, module.split("_"))):
            raise base_required(
                self.label, f"the files do not show where the dots belong in the name {module}"
            )
        return update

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
            f"its names could be those of {self._titles(tables)}, or of a similar model"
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
            return self._unsettled(
                f"its names could be those of {self._titles(tables)}, or of a similar model"
            )
        if not self.has_base and not all(table.name_table.resolve(module) for table in tables):
            remedy = "leave it out with --skip, or pass the model that it is for as --base"
        elif not self.has_base and (len(tables) > 1 or tables[0].name_table.names_depend_on_sizes):
            return self._unsettled(
                f"its names do not show what {module} is called in the other layout"
            )
        else:
            remedy = "leave it out with --skip"
        return UnsupportedError(
            f"{self.label}: lorafold does not know what --to {self.target.name} calls {module} of "
            f"{self.detected.title}; {remedy}"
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

    def _in_own_folder(self, update: WeightUpdate) -> WeightUpdate:
        """Moves what a pipeline keeps beside the denoiser to a component of its own."""
        component, module, _ = update.module_path
        folder, _, rest = module.partition(".")
        is_own = any(folder in name_table.own_folders for name_table in self.detected.candidates)
        other = self.detected.module_paths.get(update.name)
        is_beside = (
            other and self.detected.is_beside_denoiser(other.component) and self.detected.name_table
        )
        if component != DENOISER or not rest or not (is_own or is_beside):
            return update
        return replace(
            update, module_path=update.module_path._replace(component=folder, module=rest)
        )

    def _name_warnings(
        self, updates: Sequence[WeightUpdate], tables: Sequence[OutputNames], stays: bool
    ) -> Iterator[str]:
        if not self.detected.is_known:
            yield from name_warnings.of_unknown_family(
                self.label, updates, self.target, self.has_base
            )
            return
        if tables[0].changes_layout(stays):
            yield from name_warnings.of_family(self.label, self.detected, self.has_base)
        if not (self.target.keeps_layout and stays):
            yield from name_warnings.of_names(updates, self.detected, self.target)


def _moved(
    update: WeightUpdate, module: str, height: int, moves: Sequence[IndexMap]
) -> WeightUpdate:
    terms = (term.moved(moves) for term in update.terms)
    return replace(
        update,
        module_path=update.module_path._replace(module=module),
        shape=(height, *update.shape[1:]),
        terms=tuple(term for term in terms if term.rows),
        parameter=update.parameter and module,
    )
