"""Tells from a key's prefix which component of a diffusion model the key is in."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from lorafold.architectures.core.qkv_order import unmarked
from lorafold.architectures.core.text_encoders import BARE_PROJECTION

DENOISER, FIRST_ENCODER, SECOND_ENCODER, T5 = "denoiser", "text_encoder", "text_encoder_2", "t5"
OTHER, NO_COMPONENT = "other", ""
ENCODERS = (FIRST_ENCODER, SECOND_ENCODER, T5)
NAMED_ENCODER = "text_encoders."  # ComfyUI's name for any other encoder follows this
# These have the same layers as the first denoiser, so only a prefix tells them from it.
SECOND_DENOISERS = {
    "transformer_2": "Wan 2.2's low-noise model",
    "transformer_ref": "MiniMax H3's model for references",
    "unconditional_transformer": "Ideogram 4's unconditional model",
}
DENOISERS = (DENOISER, *SECOND_DENOISERS)

_BY_PREFIX = "by_prefix"  # a component that is called by its prefix
_PREFIXES = {
    DENOISER: r"(model\.)?diffusion_model\.|(unet|(conditional_)?transformer|prior)\."
    r"|lora_(unet__?|transformer_)|lora_prior_(?!te_)(unet_)?"
    r"|model\.model\.(?=((double|single)_blocks|(img|txt|time|vector|guidance)_in|final_layer)\.)"
    r"|model\.(?=(double|single)_layers\.|(cond_seq|init_x|final)_linear\.|modF\.|t_embedder\.mlp\."
    r"|positional_encoding$|register_tokens$)"
    r"|net\.(?=(blocks|[xt]_embed\w+|final_layer|llm_adapter)\.)",
    SECOND_ENCODER: r"conditioner\.embedders\.\d\.model\.|text_encoders\.clip_g\.(transformer\.)?"
    r"|text_encoder_2\.|lora_te2_|lora_prior_te_",
    T5: r"(text_encoders|cond_stage_model)\.(um)?t5xxl\.(transformer\.)?"
    r"|text_encoder_3\.|lora_te3_",
    FIRST_ENCODER: r"cond_stage_model\.(transformer|model)\.|text_encoder\.|lora_te1?_"
    r"|conditioner\.embedders\.0\.transformer\.|text_encoders\.(clip_[lh]\.(transformer\.)?"
    r"|transformer\.)",
    _BY_PREFIX: rf"({'|'.join(SECOND_DENOISERS)}|text_encoder_\d)\.|lora_te\d_"
    r"|text_encoders\.\w+\.(transformer\.)?",
    OTHER: r"(first_stage_model|vae|model_ema|safety_checker|image_encoder|controlnet"
    r"|connectors|audio_vae)\.",
    NO_COMPONENT: r"(base_model\.model\.|lycoris_)?",
}
_PREFIX = re.compile(
    "|".join(f"(?P<{name or 'none'}>{regex})" for name, regex in _PREFIXES.items())
)
_IN_T5 = re.compile(r"encoder[._](block[._]\d|final_layer_norm)|shared\b")
_ENDING = re.compile(r"(?:\.|(?<=in_proj)_)(weight|bias|scale)$")


class ModulePath(NamedTuple):
    """A parameter's name without any trainer's prefix: its component, and its module in that."""

    component: str
    module: str  # dotted or flattened, as it was given
    is_bias: bool = False


def is_encoder(component: str) -> bool:
    """Says whether a component is a text encoder, be it one of `ENCODERS` or any other."""
    return component == T5 or component.startswith(FIRST_ENCODER)


def split_ending(path: str) -> tuple[str, bool]:
    """Returns the module that a parameter belongs to, and whether the parameter is its bias.

    A norm's `scale`, and a parameter with no ending, count as the weight of a module.
    """
    if found := _ENDING.search(path):
        return path[: found.start()], found[1] == "bias"
    return BARE_PROJECTION if path == "text_projection" else path, False


def prefix_of(parameter: str) -> str:
    """Returns the part of a parameter's name that comes before its module."""
    found = _PREFIX.match(parameter)
    assert found
    return found[0]


@lru_cache(maxsize=8192)
def module_path_of(parameter: str) -> ModulePath:
    """Splits a parameter's name into its component and its module.

    T5 is known by the names of its layers, since trainers and pipelines number it differently.
    """
    parameter = unmarked(parameter)[0]
    found = _PREFIX.match(parameter)
    assert found
    component, path = (found.lastgroup or "").removesuffix("none"), parameter[found.end() :]
    if component == _BY_PREFIX:
        component = found[0][:-1].removesuffix(".transformer").replace("lora_te", "text_encoder_")
    elif component in ENCODERS and _IN_T5.match(path):
        component = T5
    return ModulePath(component, *split_ending(path))
