"""Finds a diffusion model's weights under any trainer's prefix, flattening and layout."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from lorafold.architectures.core import text_encoders
from lorafold.architectures.core.components import (
    DENOISER,
    DENOISERS,
    ENCODERS,
    FIRST_ENCODER,
    NAMED_ENCODER,
    NO_COMPONENT,
    SECOND_DENOISERS,
    SECOND_ENCODER,
    ModulePath,
    is_encoder,
    module_path_of,
    split_ending,
)
from lorafold.architectures.core.detection import DetectedLayout
from lorafold.architectures.core.encoders import EncoderKind
from lorafold.architectures.core.name_tables import NameMapping, NameTable, RowSpan, flat
from lorafold.architectures.core.qkv_order import OPEN, divides, unmarked
from lorafold.errors import MismatchError
from lorafold.matching.refs import WeightRef
from lorafold.storage.tensors import TensorSpec
from lorafold.wording import some

_CLIPS = (FIRST_ENCODER, SECOND_ENCODER)


class _Holder(NamedTuple):
    """The base's weight that holds a diffusers module's rows, as one part of its mapping."""

    name: str
    mapping: NameMapping
    part: int


class ComponentIndex:
    """The weights of a diffusion model, searchable by their names in any dialect and layout."""

    def __init__(self, weights: Mapping[str, TensorSpec], label: str) -> None:
        self._weights, self._label = weights, label
        self.detected = detected = DetectedLayout.of(weights, label)
        self._named: dict[ModulePath, list[str]] = defaultdict(list)
        self._holders: dict[NameTable, dict[ModulePath, _Holder]] = {}
        self._encoders: dict[str, bool] = {}  # whether ComfyUI's name for each is in its keys
        for name, (component, module, is_bias) in detected.module_paths.items():
            self._named[_key(ModulePath(component or DENOISER, module, is_bias))].append(name)
            if is_encoder(component):
                self._encoders[component] = name.startswith(NAMED_ENCODER)
            elif not detected.name_table:  # it may be any component
                self._named[_key(ModulePath(NO_COMPONENT, split_ending(name)[0], is_bias))].append(
                    name
                )

    def ref(self, parameter: str) -> WeightRef | None:
        """Returns where an adapter's parameter is in the base, or None if it has no place there."""
        parameter, orders = unmarked(parameter)
        ref = (
            WeightRef((parameter,))
            if parameter in self._weights
            else self._in_any_component(parameter)
        )
        if not ref and (module := split_ending(parameter)[0]).endswith(".to_out"):
            # Some tools drop the index by which most of diffusers' models have this layer.
            ref = self._in_any_component(f"{module}.0{parameter[len(module) :]}")
        if not ref or orders.adapter == orders.base:
            return ref
        if orders.base == OPEN:
            raise MismatchError(
                f"{self._label} does not show the order of the rows in {ref.targets[0]}; pass "
                "--qkv-order interleaved if it is the makers' shards or was made from them, or "
                "--qkv-order stacked if it was made from a single file for ComfyUI"
            )
        if not divides(sum(self._weights[name].shape[0] for name in ref.targets), max(orders)):
            raise MismatchError(
                f"{some(ref.targets)} in {self._label} cannot be cut into heads of {max(orders)} "
                f"rows, as the interleaved order of {parameter} needs; check that it is MiniMax "
                "H3, and give a whole model as the base"
            )
        return replace(ref, orders=orders)

    def _in_any_component(self, parameter: str) -> WeightRef | None:
        module_path = module_path_of(parameter)
        if ref := self._in_component(
            module_path._replace(component=module_path.component or DENOISER), parameter
        ):
            return ref
        others = self._other_components(module_path.component, parameter)
        found = {
            self._in_component(module_path._replace(component=c), parameter) for c in others
        } - {None}
        if len(found) > 1:
            raise self._ambiguity(parameter, [ref.targets[0] for ref in found if ref])
        return next(iter(found), None)

    def _other_components(self, component: str, parameter: str) -> list[str]:
        """Lists the base's components that may be an adapter's component under another name."""
        if component == NO_COMPONENT:
            return [NO_COMPONENT, *self._encoders]
        if component in SECOND_DENOISERS:
            return [] if self.detected.is_pipeline else [DENOISER]
        if component in _CLIPS and self._has_lone_clip_second():
            named = (c for c in self._encoders if c.startswith(NAMED_ENCODER))
            return [NO_COMPONENT, *_CLIPS, *named]
        if not is_encoder(component) or (component in self._encoders and component not in ENCODERS):
            return [NO_COMPONENT]
        if not parameter.startswith(NAMED_ENCODER):  # its place in a pipeline, against a name
            return [NO_COMPONENT, *(c for c in self._encoders if c.startswith(NAMED_ENCODER))]
        name_table = self.detected.name_table
        names = [
            NAMED_ENCODER + encoder.comfy for encoder in (name_table.encoders if name_table else ())
        ]
        if component in ENCODERS or (names and component not in names):
            return [NO_COMPONENT]
        return [NO_COMPONENT, *(c for c, is_named in self._encoders.items() if not is_named)]

    def _has_lone_clip_second(self) -> bool:
        """Says whether the only CLIP is second in a pipeline, though first in other dialects."""
        encoders = self.detected.name_table.encoders if self.detected.name_table else ()
        return [e.folder for e in encoders if e.kind is EncoderKind.CLIP] == [SECOND_ENCODER]

    def _in_component(self, module_path: ModulePath, parameter: str) -> WeightRef | None:
        names = self._named.get(_key(module_path), [])
        if len(names) > 1:
            raise self._ambiguity(parameter, names)
        if names:
            return WeightRef((names[0],))
        name_tables = self.detected.candidates if module_path.component in DENOISERS else []
        name_tables = (
            [text_encoders.NAME_TABLE] if is_encoder(module_path.component) else name_tables
        )
        found = {self._through_table(name_table, module_path) for name_table in name_tables} - {
            None
        }
        if len(found) > 1:
            raise self._ambiguity(parameter, [ref.targets[0] for ref in found if ref])
        return next(iter(found), None)

    def _through_table(self, name_table: NameTable, module_path: ModulePath) -> WeightRef | None:
        if not (mapping := name_table.resolve(module_path.module)):
            return None
        held = self._held(name_table)
        holders = [h for p in mapping.parts if (h := held.get(module_path._replace(module=p)))]
        if len(holders) < len(mapping.parts):
            return None
        first, targets = holders[0], tuple(dict.fromkeys(holder.name for holder in holders))
        span = first.mapping.span(first.part, holders[-1].part)
        if span.stop - span.start < span.total:
            return WeightRef(targets, part=span)
        return WeightRef(
            targets,
            part=RowSpan(swapped=True) if mapping.swapped != span.swapped else None,
            transposed=mapping.transposed != first.mapping.transposed,
        )

    def _held(self, name_table: NameTable) -> dict[ModulePath, _Holder]:
        """Returns the base's weights by the diffusers modules that a table finds in them."""
        if name_table not in self._holders:
            self._holders[name_table] = held = {}
            for name, (component, module, is_bias) in self.detected.module_paths.items():
                is_its = is_encoder(component) == (name_table is text_encoders.NAME_TABLE)
                if is_its and (mapping := name_table.resolve(module)):
                    for index, part in enumerate(mapping.parts):
                        place = ModulePath(component or DENOISER, part, is_bias)
                        held[place] = _Holder(name, mapping, index)
        return self._holders[name_table]

    def _ambiguity(self, parameter: str, names: list[str]) -> MismatchError:
        return MismatchError(
            f"{parameter} could mean {some(sorted(names))} in {self._label}; merge into the one "
            "component that the adapter was trained on"
        )


@lru_cache(maxsize=8192)
def _key(module_path: ModulePath) -> ModulePath:
    """Returns a path in which flattening, and the class around a text encoder, do not show."""
    module = flat(module_path.module)
    if is_encoder(module_path.component):
        module = text_encoders.rewrapped(module)
    return module_path._replace(module=module)
