"""Turns a site into placements, where the shapes agree."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from lorafold.architectures.core.alternative_names import NameIndex, spellings
from lorafold.architectures.core.components import address_of
from lorafold.architectures.core.qkv_order import regrouped
from lorafold.architectures.core.rules import respell
from lorafold.architectures.generic import FUSIONS
from lorafold.errors import MismatchError
from lorafold.matching.components import Components
from lorafold.matching.loaded import LoadedNames
from lorafold.matching.refs import Site
from lorafold.models.model import Model
from lorafold.models.rotary import interleaving
from lorafold.placement import Placement, Run
from lorafold.storage.tensors import Spec
from lorafold.wording import shape_text, some

_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")


class Catalogue:
    """The weights that adapters can reach: the base's, and those that replacements bring."""

    def __init__(self, weights: Mapping[str, Spec], label: str, model: Model | None = None) -> None:
        self.label, self._model = label, model
        self.specs = dict(weights)
        self._index = NameIndex(weights, label)
        self.tops = self._index.tops
        self.loaded = LoadedNames(model) if model and model.model_type else None

    def put(self, name: str, spec: Spec) -> None:
        self._index.add(name)
        self.specs[name] = spec

    def name(self, parameter: str) -> str | None:
        return self._index.find(parameter)

    @cached_property
    def components(self) -> Components:
        return Components(self.specs, self.label)

    def site(self, parameter: str) -> Site | None:
        """Finds a parameter through the tables, or else by asking transformers."""
        site, model = self.site_by_tables(parameter), self._model
        if not model or not self.loaded:
            return site
        # A head that is only presumed to be tied may be stored under a name that no table has.
        is_presumed = site and site.targets[0] not in model.weights
        if site and not (is_presumed and model.setting("tie_word_embeddings") is None):
            return site
        return self.loaded.site(parameter) or site

    def site_by_tables(self, parameter: str) -> Site | None:
        """Finds a parameter without importing transformers."""
        site, model = self._site(parameter), self._model
        if not site or not model or not model.is_interleaved:
            return site
        return replace(
            site, rows=interleaving(site.targets[0], self.specs[site.targets[0]].shape[0], model)
        )

    def _site(self, parameter: str) -> Site | None:
        if parameter in self.specs:
            return Site((parameter,))
        if address_of(parameter).component:
            return self.components.site(parameter) or self._in_transformers(parameter)
        return self._in_transformers(parameter) or self.components.site(parameter)

    def _in_transformers(self, parameter: str) -> Site | None:
        if name := self.name(parameter):
            return Site((name,))
        return next((site for name in spellings(parameter) for site in self._indirect(name)), None)

    def _indirect(self, name: str) -> Iterator[Site]:
        yield from self._in_stack(name)
        for fusion in FUSIONS:
            if respell(name, fusion.whole, fusion.whole):
                parts = [self.name(respell(name, fusion.whole, p) or "") for p in fusion.parts]
                if all(parts):
                    yield Site(tuple(filter(None, parts)))
            for index, part in enumerate(fusion.parts):
                if whole := respell(name, part, fusion.whole):
                    found = self.name(whole)
                    for site in [Site((found,))] if found else self._in_stack(whole):
                        yield replace(site, part=(index, len(fusion.parts)))

    def _in_stack(self, name: str) -> Iterator[Site]:
        found = _ONE_EXPERT.fullmatch(name)
        if found and (stack := self.name(f"{found[1]}.{found[3]}")):
            yield Site((stack,), expert=int(found[2]))


def matrix_shape(spec: Spec, expert: int | None = None) -> tuple[int, int]:
    """Of a weight, or one expert in it, with every axis after the first flattened."""
    shape = spec.shape if expert is None else spec.shape[1:]
    return math.prod(shape[:1]), math.prod(shape[1:])


def fit(
    site: Site, shape: tuple[int, int], transposed: bool, catalogue: Catalogue
) -> tuple[Placement, ...]:
    """The placements of an (out, in) update; none if it does not fit that way round."""
    outs, ins = shape
    index, count = site.part or (0, 1)
    placements, done, transposed = [], 0, transposed != site.transposed
    for target in site.targets:
        spec = catalogue.specs[target]
        stored = matrix_shape(spec, site.expert)
        height, width = stored[::-1] if transposed else stored
        axes = len(spec.shape) - (site.expert is not None)
        if width != ins or height % count or (transposed and axes != 2):
            return ()
        if site.expert is not None and (axes != 2 or site.expert >= spec.shape[0]):
            return ()
        length, start = site.span * height // count, index * height // count
        rows: tuple[Run, ...] = site.rows or (Run.of(length, done, start),)
        if site.swapped:
            rows = (Run.of(length // 2, 0, length // 2), Run.of(length // 2, length // 2, 0))
        if site.orders:
            rows = tuple(regrouped(rows[0], site.orders, outs, height))
        placements.append(Placement(target, stored, rows, (Run.of(ins),), transposed, site.expert))
        done += length
    return tuple(placements) if done == outs else ()


def misfit(
    origin: str, name: str, shape: tuple[int, ...], site: Site, catalogue: Catalogue
) -> MismatchError:
    targets = [f"{name} ({shape_text(catalogue.specs[name].shape)})" for name in site.targets]
    rows, columns = matrix_shape(catalogue.specs[site.targets[0]])
    widens = len(shape) == 2 and shape[0] == rows and shape[1] > columns
    doubt = ", or does it widen that layer, which cannot be merged" if widens else ""
    return MismatchError(
        f"{origin}: {name} is {shape_text(shape)}, which does not fit {some(targets)} in "
        f"{catalogue.label}; was it trained on another model{doubt}?"
    )
