"""Detects the diffusion family and the components of a model or an adapter."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property

from lorafold.architectures import registry
from lorafold.architectures.core import diffusers_classes, text_encoders
from lorafold.architectures.core.components import (
    DENOISERS,
    FIRST_ENCODER,
    NO_COMPONENT,
    SECOND_DENOISERS,
    SECOND_ENCODER,
    T5,
    ModulePath,
    is_encoder,
    module_path_of,
    prefix_of,
)
from lorafold.architectures.core.declarations import UNDECLARED, Declarations
from lorafold.architectures.core.name_tables import NameMapping, NameTable, flat, pattern_of
from lorafold.architectures.core.recognition import FamilyVerdict, ShapeSample, recognise
from lorafold.storage.tensors import TensorSpec

_LONE_ENCODERS = {
    FIRST_ENCODER: re.compile(r"(text_model\.)?embeddings\.token_embedding$"),
    T5: re.compile(r"encoder\.block\.0\.layer\.0\.SelfAttention\.q$"),
}
_CLIP_G_WIDTH = 1280
_ORIGINAL_PREFIXES = ("lora_unet_", "diffusion_model.")


class DetectedLayout:
    """The model family and components that are detected from parameter names and shapes.

    `is_whole` is true for a full model, and false for the parameters that an adapter changes.
    `module_paths` gives each parameter's component and module, and `shapes` the denoiser's modules
    as matrices, by flattened name. `layers` has those of them that are linear layers or
    convolutions. `declared` is what configs and headers say that the model is.
    """

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        is_whole: bool,
        label: str = "",
        declared: Declarations = UNDECLARED,
    ) -> None:
        self.module_paths = {name: module_path_of(name) for name in shapes}
        self.is_whole, self.declared = is_whole, declared
        self.folder = re.split(r"[/\\]", label.rstrip("/\\"))[-1]  # if it is one, of a component
        if is_whole and (encoder := self._lone_encoder(shapes)):
            self.module_paths = {
                name: path if path.component else path._replace(component=encoder)
                for name, path in self.module_paths.items()
            }
        self._keep_t5s_apart()
        self.has_prefix = any(a.component in DENOISERS for a in self.module_paths.values())
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.layers: set[str] = set()
        for name, (component, module, is_bias) in self.module_paths.items():
            if component in (*DENOISERS, NO_COMPONENT) and (shape := shapes[name]):
                matrix = (shape[0], math.prod(shape[1:])) if len(shape) > 1 else shape
                if not is_bias or flat(module) not in self.shapes:
                    self.shapes[flat(module)] = matrix[: 2 - is_bias]
                is_layer = name.endswith(".weight") and len(matrix) > 1 and min(matrix) > 1
                if is_layer and not self.is_beside_denoiser(component):
                    self.layers.add(flat(module))

    @staticmethod
    def of(
        weights: Mapping[str, TensorSpec],
        label: str = "",
        is_whole: bool = True,
        declared: Declarations = UNDECLARED,
    ) -> DetectedLayout:
        """Returns the layout that the names and shapes of some weights show."""
        shapes = {name: weight.shape for name, weight in weights.items()}
        return DetectedLayout(shapes, is_whole, label, declared)

    def without_family(self) -> DetectedLayout:
        """Returns the same modules and components, as those of a model that has no table."""
        bare = copy(self)
        for derived in ("candidates", "is_known", "is_published", "name_table"):
            vars(bare).pop(derived, None)
        bare.verdict = replace(self.verdict, likely=(), possible=())
        return bare

    @cached_property
    def is_pipeline(self) -> bool:
        """Whether the keys tell which of a pipeline's transformers each is in."""
        folders = tuple(f"{name}." for name in ("transformer", *SECOND_DENOISERS))
        return any(name.startswith(folders) for name in self.module_paths)

    def is_beside_denoiser(self, component: str) -> bool:
        """Says whether a component is an unnamed part of a model whose denoiser has a prefix."""
        return self.is_whole and self.has_prefix and component == NO_COMPONENT

    @cached_property
    def verdict(self) -> FamilyVerdict:
        """The evidence for each family that is not ruled out."""
        has_original_prefix = any(name.startswith(_ORIGINAL_PREFIXES) for name in self.module_paths)
        sample = ShapeSample(
            shapes=self.shapes,
            layers=frozenset(self.layers),
            is_whole=self.is_whole,
            has_prefix=self.has_prefix,
            has_original_prefix=has_original_prefix,
            declared=self.declared,
        )
        return recognise(sample, registry.ARCHITECTURES)

    @cached_property
    def candidates(self) -> list[NameTable]:
        """The name tables of the families that fit best."""
        return [evidence.name_table for evidence in self.verdict.likely]

    @cached_property
    def is_known(self) -> bool:
        """Whether it is surely one of the candidates, and not just named like many other models."""
        return any(evidence.is_convincing for evidence in self.verdict.likely)

    @cached_property
    def is_published(self) -> bool:
        """Whether the family is known, and the sizes are those of a published model."""
        return self.is_known and bool(self.verdict.likely[0].published)

    @cached_property
    def name_table(self) -> NameTable | None:
        """The table to follow, which is None unless all candidates map every module here alike."""
        if not self.is_known:
            return None
        first, *others = self.candidates
        for name in self.verdict.likely[0].known:
            if any(_both_ways(other, name) != _both_ways(first, name) for other in others):
                return None
        return first

    @cached_property
    def classes(self) -> list[diffusers_classes.DiffusersClass]:
        """diffusers' classes that have all of the layers, under these very names."""
        return diffusers_classes.having(self.layers)

    def is_linear(self, parameter: str) -> bool:
        """Says whether diffusers has a denoiser's weight in a linear layer or a convolution.

        Without a bias, only this tells such a layer as `x_embedder` from an embedding table.
        """
        module_path = self.module_paths.get(parameter)
        if not module_path or module_path.component not in (*DENOISERS, NO_COMPONENT):
            return False
        mapping = self.mapping_of(module_path)
        layer = flat(mapping.parts[0] if mapping else module_path.module)
        classes = [
            own
            for own in diffusers_classes.having([layer])
            if (own.family == self.candidates[0].title if mapping else own in self.classes)
        ]
        return bool(classes) and not any(own.has_embedding(pattern_of(layer)) for own in classes)

    @property
    def title(self) -> str:
        """The family's name for a message, or the first few families that it could be."""
        return " or ".join(
            n.title for n in ([self.name_table] if self.name_table else self.candidates[:3])
        )

    @property
    def article(self) -> str:
        """The word "a" or "an", whichever goes before the title. There must be a candidate."""
        return self.candidates[0].article

    def may_be(self, other: DetectedLayout) -> bool:
        """Says whether one family could have the parameters of both."""
        ours, theirs = self.verdict.possible, other.verdict.possible
        return any(a.name_table.may_be(b.name_table) for a in ours for b in theirs)

    def name_table_of(self, module_path: ModulePath) -> NameTable | None:
        """Returns the name table for the component that a module is in, if one is known."""
        if is_encoder(module_path.component):
            return text_encoders.NAME_TABLE
        return self.name_table if module_path.component in (*DENOISERS, NO_COMPONENT) else None

    def mapping_of(self, module_path: ModulePath) -> NameMapping | None:
        """Returns the diffusers modules that a module holds, if all candidates agree on them."""
        if name_table := self.name_table_of(module_path):
            return name_table.resolve(module_path.module)
        if not self.is_known or module_path.component not in (*DENOISERS, NO_COMPONENT):
            return None
        first, *others = (name_table.resolve(module_path.module) for name_table in self.candidates)
        return first if all(_rows(mapping) == _rows(first) for mapping in others) else None

    def _lone_encoder(self, shapes: Mapping[str, tuple[int, ...]]) -> str | None:
        """Returns the component that the model is, if it is a text encoder without a prefix."""
        for name, (component, module, _) in self.module_paths.items():
            for encoder, pattern in _LONE_ENCODERS.items() if not component else ():
                if pattern.match(module):
                    is_named = self.folder.endswith(SECOND_ENCODER)
                    is_second = encoder != T5 and (is_named or shapes[name][-1] == _CLIP_G_WIDTH)
                    return SECOND_ENCODER if is_second else encoder
        return None

    def _keep_t5s_apart(self) -> None:
        """Names each T5 after its folder, where a pipeline has several."""
        prefixes = {n: prefix_of(n) for n, a in self.module_paths.items() if a.component == T5}
        folders = {n: p[:-1] for n, p in prefixes.items() if re.match(r"text_encoder[._]", p)}
        if len(set(folders.values())) > 1:
            for name, folder in folders.items():
                self.module_paths[name] = self.module_paths[name]._replace(component=folder)


def _rows(mapping: NameMapping | None) -> object:
    return mapping and (mapping.parts, mapping.shares, mapping.swapped)


def _both_ways(name_table: NameTable, module: str) -> object:
    """Returns what a table makes of a module in each direction, for comparing two tables."""
    found = name_table.from_diffusers(module)
    return _rows(name_table.resolve(module)), found and (flat(found[0].original), _rows(found[0]))
