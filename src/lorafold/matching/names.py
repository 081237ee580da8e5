"""Finds a base's weights under the names that adapters give them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache

from lorafold.errors import MismatchError
from lorafold.layouts.diffusion.components import address_of
from lorafold.layouts.rotary import interleaving
from lorafold.layouts.rules import respell
from lorafold.layouts.transformers import FUSIONS, RENAMES, TOWER_WORDS
from lorafold.matching.components import Components
from lorafold.matching.sites import Site
from lorafold.storage.tensors import Spec
from lorafold.weights.models import Model
from lorafold.wording import some

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")


class Catalogue:
    """The weights that adapters can reach: the base's, and those that replacements bring."""

    def __init__(self, weights: Mapping[str, Spec], label: str, model: Model | None = None) -> None:
        self.label, self._model = label, model
        self.specs: dict[str, Spec] = {}
        self.tops = {name.partition(".")[0] for name in weights}
        self._by_tail: dict[str, list[str]] = defaultdict(list)
        for name, spec in weights.items():
            self.put(name, spec)

    def put(self, name: str, spec: Spec) -> None:
        if name not in self.specs:
            self._by_tail[name.partition(".")[2]].append(name)
        self.specs[name] = spec

    def name(self, parameter: str) -> str | None:
        if parameter in self.specs:
            return parameter
        names = spellings(parameter)
        return self._only(parameter, names) or self._only(parameter, self._reprefixed(names))

    @cached_property
    def components(self) -> Components:
        return Components(self.specs, self.label)

    def site(self, parameter: str) -> Site | None:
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

    def _only(self, parameter: str, names: Iterable[str]) -> str | None:
        found = sorted({name for name in names if name in self.specs})
        if len(found) > 1:
            raise MismatchError(
                f"{parameter} could mean {some(found)} in {self.label}; "
                "merge into the model that the adapter was trained on"
            )
        return found[0] if found else None

    def _reprefixed(self, names: Iterable[str]) -> Iterator[str]:
        """A head puts the body under a prefix. One is added or dropped, but never exchanged."""
        for name in names:
            top, _, tail = name.partition(".")
            if top not in self.tops:
                yield from self._by_tail.get(name, ())
                if not any(word in top for word in TOWER_WORDS):
                    yield tail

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


def spellings(name: str) -> list[str]:
    """The name, and every other that the naming tables give it."""
    numbers = _NUMBER.findall(name)
    places = iter(range(len(numbers)))
    # No rule depends on a number's value, so all blocks share one search of the tables.
    pattern = _NUMBER.sub(lambda _: str(next(places)), name)
    return [_NUMBER.sub(lambda n: numbers[int(n[0])], other) for other in _spellings(pattern)]


@lru_cache(maxsize=4096)
def _spellings(name: str) -> tuple[str, ...]:
    names = [name]
    for stage in RENAMES:
        names += [other for known in names for rule in stage for other in rule.spellings(known)]
    return tuple(dict.fromkeys(names))
