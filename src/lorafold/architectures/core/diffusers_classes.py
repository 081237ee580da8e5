"""Knows the layers of each denoiser class of diffusers, those that have no name table too.

The facts are in `diffusers_classes.json`, which `python -m tests.support.class_list` writes from
the installed diffusers. They name a model, and restore the dots of its flattened names.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from lorafold.architectures.core.name_tables import flat, pattern_of

FILE = Path(__file__).with_suffix(".json")

_ENDING = re.compile(r"(?<=.)(Transformer(\dD)?(Model)?|Model)$")


@dataclass(frozen=True, kw_only=True, eq=False)
class DiffusersClass:
    """One model class. Its layers have dotted names, with `#` in place of each number."""

    name: str
    family: str | None  # the title of the name table that its blocks follow
    lengths: frozenset[int]  # the rows and columns of its layers, under its default config
    layers: tuple[str, ...]  # under its default config
    optional_layers: tuple[str, ...]  # that other settings add
    embeddings: tuple[
        str, ...
    ]  # those of them that are tables, or other matrices that take no LoRA

    @property
    def title(self) -> str:
        """The model's name in messages."""
        return title_of(self.name)

    def has_all(self, patterns: Iterable[str]) -> bool:
        """Says whether it can have all these layers, as `pattern_of` gives their names."""
        return all(pattern in self._templates for pattern in patterns)

    def has_embedding(self, pattern: str) -> bool:
        """Says whether the layer with this pattern of name is neither linear nor a convolution."""
        return pattern in map(flat, self.embeddings)

    def dotted(self, module: str) -> list[str]:
        """Returns the names of its layers that flatten to this one."""
        numbers = [word for word in module.split("_") if word.isdecimal()]
        templates = self._templates.get(pattern_of(module), ())
        return [template.replace("#", "{}").format(*numbers) for template in templates]

    @cached_property
    def _templates(self) -> Mapping[str, list[str]]:
        templates = defaultdict(list)
        for layer in (*self.layers, *self.optional_layers):
            templates[flat(layer)].append(layer)
        return dict(templates)


def title_of(class_name: str) -> str:
    """Returns a model's name from its class's, such as `Mochi` from `MochiTransformer3DModel`."""
    return _ENDING.sub("", class_name)


@cache
def by_name() -> Mapping[str, DiffusersClass]:
    """Returns every class, which is read from the file on first use."""
    return {
        name: DiffusersClass(
            name=name,
            family=entry["family"],
            lengths=frozenset(entry["lengths"]),
            layers=tuple(entry["layers"].split()),
            optional_layers=tuple(entry["optional_layers"].split()),
            embeddings=tuple(entry["embeddings"].split()),
        )
        for name, entry in json.loads(FILE.read_text("utf-8")).items()
    }


def having(layers: Iterable[str]) -> list[DiffusersClass]:
    """Returns the classes that have all of these flattened names, of which there must be some."""
    patterns = set(map(pattern_of, layers))
    return [own for own in by_name().values() if own.has_all(patterns)] if patterns else []
