"""Finds a base's weights under the names that adapters give them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from lorafold.layouts.diffusion.components import address_of
from lorafold.layouts.rotary import interleaving
from lorafold.layouts.rules import respell
from lorafold.layouts.spellings import NameIndex, spellings
from lorafold.layouts.transformers import FUSIONS
from lorafold.matching.components import Components
from lorafold.matching.loaded import LoadedNames
from lorafold.matching.sites import Site
from lorafold.storage.tensors import Spec
from lorafold.weights.models import Model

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
