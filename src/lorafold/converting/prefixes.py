"""Chooses the prefix under which a dialect's loaders look for each component."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from lorafold.adapters.weight_updates import WeightUpdate
from lorafold.architectures.core import encoders
from lorafold.architectures.core.components import (
    DENOISER,
    DENOISERS,
    NAMED_ENCODER,
    SECOND_DENOISERS,
    is_encoder,
    prefix_of,
)
from lorafold.architectures.core.detection import DetectedLayout
from lorafold.architectures.core.encoders import EncoderKind, TextEncoder
from lorafold.architectures.core.text_encoders import kind_of, rewrapped
from lorafold.errors import UnsupportedError

_DENOISER_PREFIXES = {"kohya": "lora_unet_", "comfy": "diffusion_model."}
_DIALECTS = (*_DENOISER_PREFIXES, "diffusers")  # that have prefixes
_FOLDERS = ("unet.", "transformer.", "prior.")
_IN_A_UNET = re.compile(r"(down_blocks|up_blocks|mid_block|(in|out)put_blocks|middle_block)[._]")
_OUTPUT_LAYER = re.compile(r"(o_proj|down_proj|fc2|c_proj|[._]w?o)$")  # its rows are the width


@dataclass
class PrefixChooser:
    """A chooser of each component's prefix in one dialect, which adds its doubts to `warnings`."""

    label: str
    detected: DetectedLayout
    dialect: str
    warnings: list[str] = field(default_factory=list)

    def added(self, updates: Sequence[WeightUpdate]) -> list[WeightUpdate]:
        """Returns the updates in their order, with prefixes.

        Refuses if two components share one.
        """
        groups = _by_component(updates)
        has_several = sum(is_encoder(component) for component, _ in groups) > 1
        owners: dict[str, str] = {}
        done: dict[WeightUpdate, WeightUpdate] = {}
        for (component, kind), own in groups.items():
            self._warn_of_second_denoiser(component)
            if self.dialect not in _DIALECTS:
                return list(updates)
            if kind:
                named = self._encoder(component, kind, own, has_several)
            else:
                named = [replace(update, prefix=self._prefix(component, own)) for update in own]
            if (other := owners.setdefault(named[0].prefix, component)) != component:
                what = "two text encoders" if kind else "two transformers"
                raise self._refusal(
                    f"{what}, since it gives both the same names",
                    f"write one file with --only '^{other}$', and one with --only '^{component}$'",
                )
            done |= zip(own, named, strict=True)
        return [done[update] for update in updates]

    def _prefix(self, component: str, updates: Sequence[WeightUpdate]) -> str:
        if self.dialect in _DENOISER_PREFIXES:
            if component not in DENOISERS:
                remedy = "use --to diffusers, or leave it out with --skip"
                raise self._refusal(f"{component}.{updates[0].name}", remedy)
            return _DENOISER_PREFIXES[self.dialect]
        if component != DENOISER:
            return f"{component}."
        if self.detected.is_known:
            return f"{self.detected.candidates[0].component}."
        given = [source.parameter for source in updates[0].sources] or list(
            self.detected.module_paths
        )
        is_unet = any(_IN_A_UNET.match(update.module_path.module) for update in updates)
        usual = "unet." if is_unet else "transformer."
        return next((p for p in map(prefix_of, given) if p in _FOLDERS), usual)

    def _warn_of_second_denoiser(self, component: str) -> None:
        if component == DENOISER and self.detected.folder in SECOND_DENOISERS:
            component = self.detected.folder  # the base is that component's folder
        elif component == "transformer_2" and self.dialect == "diffusers":
            self.warnings.append(
                "a diffusers pipeline's load_lora_weights skips keys under transformer_2; load "
                'them with pipeline.transformer_2.load_lora_adapter(..., prefix="transformer_2")'
            )
            return
        elif self.dialect == "diffusers":
            return
        if component in SECOND_DENOISERS:
            self.warnings.append(
                f"the result is for {component} ({SECOND_DENOISERS[component]}), which its keys "
                "do not show; load it into that one"
            )

    def _encoder(
        self, component: str, kind: EncoderKind, updates: Sequence[WeightUpdate], has_several: bool
    ) -> list[WeightUpdate]:
        if self.dialect == "diffusers" and kind is not EncoderKind.CLIP:
            what = "T5" if kind is EncoderKind.T5 else f"this family's {component}"
            self.warnings.append(
                f"diffusers' pipelines load no adapter into {what}; to apply that part, use "
                "`lorafold merge`"
            )
        if prefix := self._given_prefix(component, updates):
            return [replace(update, prefix=prefix) for update in updates]
        encoder = self._identified(component, kind, updates)
        if self.dialect == "diffusers":
            return [replace(update, prefix=f"{encoder.folder}.") for update in updates]
        if self.dialect == "comfy" and encoder.comfy:
            prefix, wrapper = f"{NAMED_ENCODER}{encoder.comfy}.transformer.", "model."
        elif self.dialect == "kohya" and encoder.kohya:
            is_numbered = has_several and kind is EncoderKind.CLIP and encoder.kohya == "lora_te_"
            prefix, wrapper = "lora_te1_" if is_numbered else encoder.kohya, ""
        else:
            other = "comfy" if encoder.comfy else "diffusers"
            base = "" if encoder.comfy or self.detected.is_whole else "pass the model as --base, "
            raise self._refusal(
                f"{component}, since lorafold knows no name under which its loaders find that "
                "text encoder",
                f"{base}use --to {other}, or leave it out with --skip '^{component}$'",
            )
        return [
            replace(update, prefix=prefix, module_path=update.module_path._replace(module=module))
            for update in updates
            for module in [rewrapped(update.module_path.module, wrapper)]
        ]

    def _given_prefix(self, component: str, updates: Sequence[WeightUpdate]) -> str | None:
        """Finds the prefix that an input, or the base, has for this encoder in this dialect."""
        sources = (source for update in updates for source in update.sources)
        given = [source.parameter for source in sources if source.dialect == self.dialect]
        if given:
            return prefix_of(given[0])
        start = {"comfy": NAMED_ENCODER, "diffusers": r"text_encoder(_\d)?\."}.get(self.dialect)
        names = (
            name for name, path in self.detected.module_paths.items() if path.component == component
        )
        name = next(names, "") if self.detected.is_whole else ""
        is_as_loaded = self.dialect == "diffusers" or prefix_of(name).endswith(".transformer.")
        return prefix_of(name) if start and re.match(start, name) and is_as_loaded else None

    def _identified(
        self, component: str, kind: EncoderKind, updates: Sequence[WeightUpdate]
    ) -> TextEncoder:
        """Takes the encoder from its name or the family, and warns where it has to assume one."""
        known = [e for name_table in self.detected.candidates for e in name_table.encoders]
        known = known if self.detected.is_known else []
        name = component.removeprefix(NAMED_ENCODER) if component.startswith(NAMED_ENCODER) else ""
        if name:
            encoder = next((e for e in known if e.comfy == name), None)
        else:
            encoder = encoders.choose(known, kind, _width(updates), component)
        if encoder:
            return encoder
        if not name and (
            usual := encoders.choose(encoders.USUAL, kind, _width(updates), component)
        ):
            encoder = usual
            if kind is EncoderKind.CLIP and not self.detected.shapes:
                return encoder
        else:
            kohya = "lora_te_" if kind is EncoderKind.OTHER else None
            encoder = TextEncoder(
                kind=kind, folder="text_encoder" if name else component, comfy=name, kohya=kohya
            )
        if called := {"kohya": encoder.kohya, "comfy": not name and encoder.comfy}.get(
            self.dialect, encoder.folder
        ):
            self.warnings.append(
                f"{self.label} does not show what loaders call its text encoder ({component}), so "
                f"it is written as {called}; check that yours finds it under that name"
            )
        return encoder

    def _refusal(self, what: str, remedy: str) -> UnsupportedError:
        return UnsupportedError(f"{self.label}: --to {self.dialect} cannot hold {what}; {remedy}")


def _by_component(
    updates: Sequence[WeightUpdate],
) -> dict[tuple[str, EncoderKind | None], list[WeightUpdate]]:
    """Groups updates by component, and a text encoder's also by its kind."""
    kinds: dict[str, EncoderKind] = {}
    for component, module, _ in (update.module_path for update in updates):
        if is_encoder(component) and (kind := kind_of(module)):
            kinds.setdefault(component, kind)
    groups: dict[tuple[str, EncoderKind | None], list[WeightUpdate]] = defaultdict(list)
    for update in updates:
        component, module, _ = update.module_path
        kind = kind_of(module) or kinds.get(component, EncoderKind.OTHER)
        groups[component, kind if is_encoder(component) else None].append(update)
    return groups


def _width(updates: Sequence[WeightUpdate]) -> int:
    """Returns the hidden size that most of a text encoder's updates show."""
    layers = (update for update in updates if len(update.shape) == 2)
    widths = Counter(
        update.shape[not _OUTPUT_LAYER.search(update.module_path.module)] for update in layers
    )
    return max(widths, key=widths.__getitem__, default=0)
