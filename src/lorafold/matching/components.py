"""Finds a diffusion model's weights under any trainer's prefix, flattening and layout."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from lorafold.errors import MismatchError
from lorafold.layouts.diffusion.components import (
    DENOISER,
    ENCODERS,
    UNSAID,
    Address,
    address_of,
    split_ending,
)
from lorafold.layouts.diffusion.families import Survey
from lorafold.layouts.diffusion.links import Link, flat
from lorafold.matching.sites import Site
from lorafold.storage.tensors import Spec
from lorafold.wording import some


class _Holder(NamedTuple):
    """The base's weight that has a diffusers module's rows, as one part of its link."""

    name: str
    link: Link
    part: int


class Components:
    def __init__(self, weights: Mapping[str, Spec], label: str) -> None:
        self._label = label
        self.survey = survey = Survey.of(weights, label)
        self._named: dict[Address, list[str]] = defaultdict(list)
        self._holders: dict[Address, _Holder] = {}
        for name, address in survey.addresses.items():
            component, module, is_bias = address
            self._named[Address(component or DENOISER, flat(module), is_bias)].append(name)
            if not survey.naming and component not in ENCODERS:  # it may be any component
                self._named[Address(UNSAID, flat(split_ending(name)[0]), is_bias)].append(name)
            naming = survey.naming_of(address)
            if naming and (link := naming.resolve(module)):
                for index, part in enumerate(link.parts):
                    place = Address(component or DENOISER, part, is_bias)
                    self._holders[place] = _Holder(name, link, index)

    def site(self, parameter: str) -> Site | None:
        address = address_of(parameter)
        if site := self._site(address._replace(component=address.component or DENOISER), parameter):
            return site
        others = (UNSAID,) if address.component else (UNSAID, *ENCODERS)
        found = {self._site(address._replace(component=c), parameter) for c in others} - {None}
        if len(found) > 1:
            raise self._doubt(parameter, [site.targets[0] for site in found if site])
        return next(iter(found), None)

    def _site(self, address: Address, parameter: str) -> Site | None:
        names = self._named.get(address._replace(module=flat(address.module)), [])
        if len(names) > 1:
            raise self._doubt(parameter, names)
        if names:
            return Site((names[0],))
        naming = self.survey.naming_of(address)
        if not naming or not (link := naming.resolve(address.module)):
            return None
        holders = [h for p in link.parts if (h := self._holders.get(address._replace(module=p)))]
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

    def _doubt(self, parameter: str, names: list[str]) -> MismatchError:
        return MismatchError(
            f"{parameter} could mean {some(sorted(names))} in {self._label}; merge into the one "
            "component that the adapter was trained on"
        )
