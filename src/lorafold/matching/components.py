"""Finds a diffusion model's weights under any trainer's prefix, flattening and layout."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from lorafold.architectures.core import text_encoders
from lorafold.architectures.core.components import (
    DENOISER,
    DENOISERS,
    ENCODERS,
    NAMED_ENCODER,
    SECOND_DENOISERS,
    UNSAID,
    Address,
    address_of,
    is_encoder,
    split_ending,
)
from lorafold.architectures.core.detection import Survey
from lorafold.architectures.core.name_tables import Link, Naming, flat
from lorafold.architectures.core.qkv_order import OPEN, divides, unmarked
from lorafold.errors import MismatchError
from lorafold.matching.refs import Site
from lorafold.storage.tensors import Spec
from lorafold.wording import some


class _Holder(NamedTuple):
    """The base's weight that has a diffusers module's rows, as one part of its link."""

    name: str
    link: Link
    part: int


class Components:
    def __init__(self, weights: Mapping[str, Spec], label: str) -> None:
        self._weights, self._label = weights, label
        self.survey = survey = Survey.of(weights, label)
        self._named: dict[Address, list[str]] = defaultdict(list)
        self._holders: dict[Naming, dict[Address, _Holder]] = {}
        self._encoders: dict[str, bool] = {}  # whether ComfyUI's name for each is in its keys
        for name, (component, module, is_bias) in survey.addresses.items():
            self._named[_key(Address(component or DENOISER, module, is_bias))].append(name)
            if is_encoder(component):
                self._encoders[component] = name.startswith(NAMED_ENCODER)
            elif not survey.naming:  # it may be any component
                self._named[_key(Address(UNSAID, split_ending(name)[0], is_bias))].append(name)

    def site(self, parameter: str) -> Site | None:
        """Finds where an adapter's parameter is in the base; None if it has no place there."""
        parameter, orders = unmarked(parameter)
        site = Site((parameter,)) if parameter in self._weights else self._anywhere(parameter)
        if not site and (module := split_ending(parameter)[0]).endswith(".to_out"):
            # Some tools drop the index by which most of diffusers' models have this layer.
            site = self._anywhere(f"{module}.0{parameter[len(module) :]}")
        if not site or orders.adapter == orders.base:
            return site
        if orders.base == OPEN:
            raise MismatchError(
                f"{self._label} does not show the order of the rows in {site.targets[0]}; pass "
                "--qkv-order interleaved if it is the makers' shards or was made from them, or "
                "--qkv-order stacked if it was made from a single file for ComfyUI"
            )
        if not divides(sum(self._weights[name].shape[0] for name in site.targets), max(orders)):
            raise MismatchError(
                f"{some(site.targets)} in {self._label} cannot be cut into heads of {max(orders)} "
                f"rows, as the interleaved order of {parameter} needs; check that it is MiniMax "
                "H3, and give a whole model as the base"
            )
        return replace(site, orders=orders)

    def _anywhere(self, parameter: str) -> Site | None:
        address = address_of(parameter)
        if site := self._site(address._replace(component=address.component or DENOISER), parameter):
            return site
        others = self._stand_ins_for(address.component, parameter)
        found = {self._site(address._replace(component=c), parameter) for c in others} - {None}
        if len(found) > 1:
            raise self._doubt(parameter, [site.targets[0] for site in found if site])
        return next(iter(found), None)

    def _stand_ins_for(self, component: str, parameter: str) -> list[str]:
        """Lists the base's components that may be an adapter's component under another name."""
        if component == UNSAID:
            return [UNSAID, *self._encoders]
        if component in SECOND_DENOISERS:
            return [] if self.survey.is_pipeline else [DENOISER]
        if not is_encoder(component) or (component in self._encoders and component not in ENCODERS):
            return [UNSAID]
        if not parameter.startswith(NAMED_ENCODER):  # its place in a pipeline, against a name
            return [UNSAID, *(c for c in self._encoders if c.startswith(NAMED_ENCODER))]
        naming = self.survey.naming
        names = [NAMED_ENCODER + encoder.comfy for encoder in (naming.encoders if naming else ())]
        if component in ENCODERS or (names and component not in names):
            return [UNSAID]
        return [UNSAID, *(c for c, is_named in self._encoders.items() if not is_named)]

    def _site(self, address: Address, parameter: str) -> Site | None:
        names = self._named.get(_key(address), [])
        if len(names) > 1:
            raise self._doubt(parameter, names)
        if names:
            return Site((names[0],))
        namings = self.survey.candidates if address.component in DENOISERS else []
        namings = [text_encoders.NAMING] if is_encoder(address.component) else namings
        found = {self._through(naming, address) for naming in namings} - {None}
        if len(found) > 1:
            raise self._doubt(parameter, [site.targets[0] for site in found if site])
        return next(iter(found), None)

    def _through(self, naming: Naming, address: Address) -> Site | None:
        if not (link := naming.resolve(address.module)):
            return None
        held = self._held(naming)
        holders = [h for p in link.parts if (h := held.get(address._replace(module=p)))]
        if len(holders) < len(link.parts):
            return None
        first, targets = holders[0], tuple(dict.fromkeys(holder.name for holder in holders))
        swapped = link.swapped != first.link.swapped
        transposed = link.transposed != first.link.transposed
        start, stop = first.link.span(first.part).start, first.link.span(holders[-1].part).stop
        total = sum(first.link.shares)
        if stop - start == total:
            return Site(targets, swapped=swapped, transposed=transposed)
        return Site(targets, (start, total), span=stop - start)

    def _held(self, naming: Naming) -> dict[Address, _Holder]:
        """Gives the base's weights by the diffusers modules that a table finds in them."""
        if naming not in self._holders:
            self._holders[naming] = held = {}
            for name, (component, module, is_bias) in self.survey.addresses.items():
                is_its = is_encoder(component) == (naming is text_encoders.NAMING)
                if is_its and (link := naming.resolve(module)):
                    for index, part in enumerate(link.parts):
                        place = Address(component or DENOISER, part, is_bias)
                        held[place] = _Holder(name, link, index)
        return self._holders[naming]

    def _doubt(self, parameter: str, names: list[str]) -> MismatchError:
        return MismatchError(
            f"{parameter} could mean {some(sorted(names))} in {self._label}; merge into the one "
            "component that the adapter was trained on"
        )


def _key(address: Address) -> Address:
    """Spells an address so that flattening, and the class around a text encoder, do not matter."""
    module = flat(address.module)
    if is_encoder(address.component):
        module = text_encoders.rewrapped(module)
    return address._replace(module=module)
