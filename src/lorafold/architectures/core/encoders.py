"""Lists what each loader calls a text encoder, and picks the one that an adapter is for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum


class EncoderKind(Enum):
    """The kind of a text encoder, as the names of its layers show it."""

    CLIP = "CLIP"
    T5 = "T5"
    OTHER = "other"  # in today's families, a language model


@dataclass(frozen=True, kw_only=True)
class TextEncoder:
    """One text encoder of a family, with its name in each dialect."""

    kind: EncoderKind
    folder: str  # in a diffusers pipeline
    comfy: str  # ComfyUI's name, after `text_encoders.`
    kohya: str | None  # kohya's prefix; None where no loader has one
    width: int = 0  # of the published model, where that tells it from another


def clip(
    name: str, width: int, folder: str = "text_encoder", kohya: str = "lora_te1_"
) -> TextEncoder:
    """Describes a CLIP text encoder."""
    return TextEncoder(kind=EncoderKind.CLIP, folder=folder, comfy=name, kohya=kohya, width=width)


def t5(folder: str = "text_encoder", kohya: str = "lora_te1_") -> TextEncoder:
    """Describes T5-XXL. ComfyUI numbers it 1 in kohya's dialect where it is the only encoder."""
    return TextEncoder(kind=EncoderKind.T5, folder=folder, comfy="t5xxl", kohya=kohya)


def language_model(name: str, width: int) -> TextEncoder:
    """Describes a language model that is a family's only text encoder."""
    return TextEncoder(
        kind=EncoderKind.OTHER, folder="text_encoder", comfy=name, kohya="lora_te_", width=width
    )


CLIP_L, CLIP_G = clip("clip_l", 768), clip("clip_g", 1280, "text_encoder_2", "lora_te2_")
LONE_CLIP_L, LONE_CLIP_H = (
    clip("clip_l", 768, kohya="lora_te_"),
    clip("clip_h", 1024, kohya="lora_te_"),
)
# These have the same names in most families, and so are the best guess where the family is open.
USUAL = (LONE_CLIP_L, LONE_CLIP_H, CLIP_G, t5(kohya="lora_te3_"))


def choose(
    encoders: Sequence[TextEncoder], kind: EncoderKind, width: int, folder: str
) -> TextEncoder | None:
    """Picks the encoder of this kind, by its width and else by its place in the pipeline.

    Returns None if there is none, or if several language models are left.
    """
    found = list(dict.fromkeys(encoder for encoder in encoders if encoder.kind is kind))
    found = [encoder for encoder in found if encoder.width == width] or found
    if kind is EncoderKind.OTHER:
        return found[0] if len(found) == 1 else None
    return next((encoder for encoder in found if encoder.folder == folder), next(iter(found), None))
