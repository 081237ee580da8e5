"""Every denoiser class of the installed diffusers, found by inspection and built at a tiny size."""

import inspect
import re
from functools import cache
from pathlib import Path

import diffusers
import torch
from diffusers.loaders import PeftAdapterMixin

from tests.support.widths import randomised

_PACKAGES = ("transformers.", "unets.", "controlnets.")
HEADS, HEAD_SIZE = 2, 8
WIDTH = HEADS * HEAD_SIZE
CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)

# Settings that a class has no usable default for, at any size.
_PATCHED = {"in_channels": 4, "out_channels": 4, "patch_size": 2}
REQUIRED = {
    "AudioLDM2UNet2DConditionModel": {
        "block_out_channels": (128, 256, 384, 640),
        "cross_attention_dim": [[None, 768, 1024]] * 4,
    },
    "ControlNetUnionModel": {"addition_time_embed_dim": 256},
    "DreamLiteTransformer2DModel": {"in_channels": 32},
    "EasyAnimateTransformer3DModel": _PATCHED,
    "HiDreamImageTransformer2DModel": {
        "patch_size": 2,
        "caption_channels": [4096, 4096],
        "llama_layers": [0, 1],
    },
    "HunyuanDiT2DControlNetModel": {"in_channels": 4, "patch_size": 2},
    "HunyuanDiT2DModel": {"in_channels": 4, "patch_size": 2},
    "HunyuanVideoFramepackTransformer3DModel": {
        "has_image_proj": True,
        "has_clean_x_embedder": True,
    },
    "LuminaNextDiT2DModel": {"num_kv_heads": 8},
    "OmniGenTransformer2DModel": {"rope_scaling": {"short_factor": [1], "long_factor": [1]}},
    "ZImageControlNetModel": {
        "control_layers_places": [0, 1],
        "control_refiner_layers_places": [0, 1],
        "control_in_dim": 16,
    },
    "LatteTransformer3DModel": _PATCHED
    | {"norm_type": "ada_norm_single", "caption_channels": 4096, "cross_attention_dim": 1152},
    "PixArtTransformer2DModel": {"caption_channels": 4096},
    "Transformer2DModel": {"in_channels": 32},
    "TransformerTemporalModel": {"in_channels": 32},
}
# Tiny settings that the rules of `_tiny` do not arrive at.
TINY = {
    "BriaFibo2Transformer2DModel": {"dim": 32, "axes_dims": (4, 4, 8)},
    "ControlNetUnionModel": {"num_trans_head": 2, "num_trans_channel": 8, "num_proj_channel": 8},
    "Lumina2Transformer2DModel": {"hidden_size": 36, "num_attention_heads": 3, "num_kv_heads": 1},
    "CosmosControlNetModel": {"attention_head_dim": 12, "model_channels": 24},
    "CosmosTransformer3DModel": {"attention_head_dim": 12},
    "Kandinsky3UNet": {"block_out_channels": (16, 32), "layers_per_block": 2},
    "NucleusMoEImageTransformer2DModel": {"attention_head_dim": 32, "axes_dims_rope": (8, 12, 12)},
    "OmniGenTransformer2DModel": {"pad_token_id": 0},
    "PRXTransformer2DModel": {"axes_dim": [4, 4]},
    "UNetSpatioTemporalConditionModel": {"block_out_channels": (32, 64)},
    "WanAnimateTransformer3DModel": {
        "in_channels": 36,
        "motion_encoder_size": 8,
        "motion_encoder_channel_sizes": {"4": 8, "8": 6},
        "inject_face_latents_blocks": 2,
    },
    "WanVACETransformer3DModel": {"vace_layers": [0, 1]},
}


def names():
    """The public model classes among diffusers' transformers, UNets and ControlNets."""
    modules = diffusers.models._import_structure
    found = {name for m, own in modules.items() if m.startswith(_PACKAGES) for name in own}
    found |= {name for name in dir(diffusers) if name.endswith("UNet2DConditionModel")}
    is_wrapper = re.compile("MultiControlNet|^DualTransformer").search  # it only holds other models
    return sorted(name for name in found if hasattr(diffusers, name) and not is_wrapper(name))


def defaults(name):
    parameters = inspect.signature(getattr(diffusers, name).__init__).parameters
    stated = {key: p.default for key, p in parameters.items() if p.default is not p.empty}
    return stated | REQUIRED.get(name, {})


def tiny_config(name):
    """The class's own settings, with few blocks and short axes. Equal lengths stay equal."""
    config = defaults(name)
    width = config.get("num_attention_heads"), config.get("attention_head_dim")
    lengths = {width[0] * width[1]: WIDTH} if all(isinstance(n, int) for n in width) else {}
    for key in ("hidden_size", "dim", "model_dim", "dit_dim", "embed_dim", "token_dim"):
        lengths |= {config[key]: WIDTH} if key in config else {}
    channels = config.get("block_out_channels")
    if isinstance(channels, tuple) and (levels := len(channels)) > 3:  # a UNet keeps its outer two
        by_level = (
            k for k, v in config.items() if isinstance(v, tuple | list) and len(v) == levels
        )
        config |= {key: (config[key][0], config[key][-1]) for key in by_level}
    tiny = {key: _tiny(key, value, lengths) for key, value in config.items()}
    return tiny | TINY.get(name, {})


def _tiny(key, value, lengths):
    if isinstance(value, tuple | list) and value and all(type(n) is int for n in value):
        if re.search("axes_dim|axes_dims|rope_dim|mrope", key):
            return [2] * (len(value) - 1) + [HEAD_SIZE - 2 * (len(value) - 1)]
        if key.endswith("out_channels"):
            return [8 * min(level + 1, 2) for level in range(len(value))]
        return [_tiny(key, n, lengths) for n in value]
    if type(value) is not int or re.search("theta|token_id", key):
        return value
    if re.search("heads$|groups$", key):
        return HEADS
    if re.search("head_dim$|dim_head$|d_kv", key):
        return HEAD_SIZE
    if key.endswith("layers_per_block"):
        return min(value, 1)
    if re.search("(layers|blocks|depth|experts)$", key):
        return min(value, 2)
    return lengths.setdefault(value, 20 + 4 * len(lengths)) if value > 32 else value


@cache
def _with_adapters(name):
    """The class, which is lent diffusers' own methods for adapters if it lacks them."""
    model = getattr(diffusers, name)
    return (
        model if issubclass(model, PeftAdapterMixin) else type(name, (model, PeftAdapterMixin), {})
    )


def build(name, **settings):
    return randomised(_with_adapters(name)(**tiny_config(name) | settings))


def skeleton(name, config):
    with torch.device("meta"):
        return getattr(diffusers, name)(**config)


def layers(model):
    """The linear layers and convolutions, but for the grouped ones, which PEFT cannot fuse."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, (torch.nn.Linear, *CONVOLUTIONS)) and getattr(layer, "groups", 1) == 1
    }


@cache
def loader_mixins():
    """The LoRA loader that pipelines use for each class, as their source declares it."""
    root, found = Path(diffusers.__file__).parent, {}
    sources = [path.read_text("utf-8") for path in sorted(root.glob("pipelines/**/pipeline_*.py"))]
    for folder in sorted(root.glob("modular_pipelines/*/")):
        sources.append("".join(path.read_text("utf-8") for path in sorted(folder.glob("*.py"))))
    for source in sources:
        bases = re.findall(r"^class \w+\([^)]*?(\w+LoraLoaderMixin)", source, re.MULTILINE)
        mixins = {b: getattr(diffusers.loaders, b) for b in bases if hasattr(diffusers.loaders, b)}
        declared = re.findall(r'(?:transformer|unet)(?:: |(?:"|_name),\s+)([\w |]+)', source)
        for name in re.findall(r"\w+", " ".join(declared)):
            found.setdefault(name, {}).update(mixins)
    del found["WanAnimate2Transformer3DModel"]  # Wan's loader reads a setting that this class lacks
    return {name: list(mixins.values()) for name, mixins in found.items() if mixins}
