"""Tells from names and shapes which table a model, or an adapter, follows."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Protocol

from lorafold.layouts.diffusion import flux, pixart, qwen_image, sd3, text_encoders, unet, wan
from lorafold.layouts.diffusion.components import (
    DENOISER,
    ENCODERS,
    FIRST_ENCODER,
    SECOND_DENOISER,
    SECOND_ENCODER,
    T5,
    UNSAID,
    Address,
    address_of,
)
from lorafold.layouts.diffusion.links import Naming, Shapes, flat, usual_width
from lorafold.storage.tensors import Spec


class Family(Protocol):
    @property
    def WIDTHS(self) -> tuple[int, ...]:
        """Of its published models."""

    def recognises(self, shapes: Shapes) -> bool:
        """By names that only it has."""

    def naming(self, shapes: Shapes, is_whole: bool) -> Naming: ...


FAMILIES: tuple[Family, ...] = (unet, flux, sd3, wan, pixart, qwen_image)

_LONE_ENCODERS = {
    FIRST_ENCODER: re.compile(r"(text_model\.)?embeddings\.token_embedding$"),
    T5: re.compile(r"encoder\.block\.0\.layer\.0\.SelfAttention\.q$"),
}
_CLIP_G_WIDTH = 1280


class Survey:
    """Of a base's parameters (`is_whole`), or of those that an adapter changes."""

    def __init__(
        self, shapes: Mapping[str, tuple[int, ...]], is_whole: bool, label: str = ""
    ) -> None:
        self.addresses = {name: address_of(name) for name in shapes}
        self._is_whole = is_whole
        if is_whole and (encoder := self._lone_encoder(shapes, label)):
            self.addresses = {
                name: a if a.component else a._replace(component=encoder)
                for name, a in self.addresses.items()
            }
        self.shapes: dict[str, tuple[int, ...]] = {}
        for name, (component, module, is_bias) in self.addresses.items():
            if component in (DENOISER, SECOND_DENOISER, UNSAID) and (shape := shapes[name]):
                matrix = (shape[0], math.prod(shape[1:])) if len(shape) > 1 else shape
                if not is_bias or flat(module) not in self.shapes:
                    self.shapes[flat(module)] = matrix[: 2 - is_bias]

    @staticmethod
    def of(weights: Mapping[str, Spec], label: str = "", is_whole: bool = True) -> Survey:
        return Survey({name: weight.shape for name, weight in weights.items()}, is_whole, label)

    @cached_property
    def candidates(self) -> list[Naming]:
        """The one family that the names show, or else those that know all of an adapter's."""
        for family in FAMILIES:
            if family.recognises(self.shapes):
                return [family.naming(self.shapes, self._is_whole)]
        return [naming for _, naming in self._knowing]

    @cached_property
    def naming(self) -> Naming | None:
        """Names that several models share are told apart by the width."""
        if not self.candidates or any(family.recognises(self.shapes) for family in FAMILIES):
            return next(iter(self.candidates), None)
        width = usual_width(self.shapes)
        fitting = [naming for family, naming in self._knowing if width in family.WIDTHS]
        return fitting[0] if len(fitting) == 1 else None

    def naming_of(self, address: Address) -> Naming | None:
        if address.component in ENCODERS:
            return text_encoders.NAMING
        return self.naming if address.component in (DENOISER, SECOND_DENOISER, UNSAID) else None

    @cached_property
    def _knowing(self) -> list[tuple[Family, Naming]]:
        if self._is_whole or not self.shapes:
            return []
        namings = [(family, family.naming(self.shapes, False)) for family in FAMILIES]
        return [entry for entry in namings if all(map(entry[1].resolve, self.shapes))]

    def _lone_encoder(self, shapes: Mapping[str, tuple[int, ...]], label: str) -> str | None:
        for name, (component, module, _) in self.addresses.items():
            for encoder, pattern in _LONE_ENCODERS.items() if not component else ():
                if pattern.match(module):
                    is_named = label.rstrip("/\\").endswith(SECOND_ENCODER)
                    is_second = encoder != T5 and (is_named or shapes[name][-1] == _CLIP_G_WIDTH)
                    return SECOND_ENCODER if is_second else encoder
        return None
