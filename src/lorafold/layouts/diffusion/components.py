"""Which part of a diffusion model a name is in, be it a checkpoint's name or an adapter's."""

from __future__ import annotations

import re
from typing import NamedTuple

from lorafold.layouts.diffusion.text_encoders import BARE_PROJECTION

DENOISER, FIRST_ENCODER, SECOND_ENCODER, T5 = "denoiser", "text_encoder", "text_encoder_2", "t5"
SECOND_DENOISER, OTHER, UNSAID = "transformer_2", "other", ""
ENCODERS = (FIRST_ENCODER, SECOND_ENCODER, T5)

_PREFIXES = {
    DENOISER: r"(model\.)?diffusion_model\.|(unet|transformer|prior)\.|lora_(unet__?|transformer_)"
    r"|lora_prior_(unet_)?",
    SECOND_DENOISER: r"transformer_2\.",
    SECOND_ENCODER: r"conditioner\.embedders\.\d\.model\.|text_encoders\.clip_g\.(transformer\.)?"
    r"|text_encoder_2\.|lora_te2_",
    T5: r"text_encoders\.\w*t5\w*\.(transformer\.)?|text_encoder_3\.|lora_te3_",
    FIRST_ENCODER: r"cond_stage_model\.(transformer|model)\.|text_encoder\.|lora_te1?_"
    r"|conditioner\.embedders\.0\.transformer\.|text_encoders\.\w+\.(transformer\.)?",
    OTHER: r"(first_stage_model|vae|model_ema|safety_checker|image_encoder|controlnet)\.",
    UNSAID: r"(base_model\.model\.|lycoris_)?",
}
_PREFIX = re.compile(
    "|".join(f"(?P<{name or 'none'}>{regex})" for name, regex in _PREFIXES.items())
)
_IN_T5 = re.compile(r"encoder[._](block[._]\d|final_layer_norm)|shared\b")
_ENDING = re.compile(r"(?:\.|(?<=in_proj)_)(weight|bias|scale)$")


class Address(NamedTuple):
    component: str
    module: str  # dotted or flattened, as it was given
    is_bias: bool = False


def split_ending(path: str) -> tuple[str, bool]:
    """A norm's `scale`, and a parameter with no ending, count as the weight of a module."""
    if found := _ENDING.search(path):
        return path[: found.start()], found[1] == "bias"
    return BARE_PROJECTION if path == "text_projection" else path, False


def address_of(parameter: str) -> Address:
    """T5 is known by its layers, since trainers and pipelines number it differently."""
    found = _PREFIX.match(parameter)
    assert found
    component, path = (found.lastgroup or "").removesuffix("none"), parameter[found.end() :]
    if component in ENCODERS and _IN_T5.match(path):
        component = T5
    return Address(component, *split_ending(path))
