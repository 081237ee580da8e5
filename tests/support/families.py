"""Diffusion families as diffusers defines them, by names and shapes at their published widths."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import diffusers
import torch
from diffusers.loaders import lora_conversion_utils as loras
from diffusers.loaders import single_file_utils as single

from tests.support.plain import noise

RANK, ALPHA = 2, 3.0
_FACTOR = re.compile(r"(.+)\.lora_(?:A|down)(\.default)?\.weight")


class Family(NamedTuple):
    model: str  # diffusers' class
    config: dict
    to_diffusers: Callable  # diffusers' converter of a checkpoint in the original layout
    scales: str = "$^"  # a regex for the original norms whose parameter is called `scale`


def _hunyuan_video(tensors):
    """diffusers reads Tencent's spelling, and lorafold writes ComfyUI's."""
    for pattern, new in {
        r"_attn\.norm\.(q|k)\w+": r"_attn_\1_norm",
        r"\.norm\.(q|k)\w+": r".\1_norm",
        r"_attn\.(qkv|proj)": r"_attn_\1",
        r"mlp\.0": "mlp.fc1",
        r"mlp\.2": "mlp.fc2",
        r"\.lin\.": ".linear.",
        r"c_embedder\.in_layer": "c_embedder.linear_1",
        r"c_embedder\.out_layer": "c_embedder.linear_2",
        r"(?<!vector_in)\.in_layer": ".mlp.0",
        r"(?<!vector_in)\.out_layer": ".mlp.2",
    }.items():
        tensors = {re.sub(pattern, new, name): tensor for name, tensor in tensors.items()}
    return single.convert_hunyuan_video_transformer_to_diffusers(tensors)


def _ideogram4(tensors):
    """diffusers has only a converter of LoRAs, which knows the layers in blocks."""
    layers = {n: t for n, t in tensors.items() if n.startswith("layers.") and t.ndim == 2}
    pairs = {n.replace(".weight", ".lora_B.weight"): t for n, t in layers.items()}
    pairs |= {n.replace(".weight", ".lora_A.weight"): t for n, t in layers.items()}
    converted = loras._convert_non_diffusers_ideogram4_lora_to_diffusers(pairs)
    return {n: t for n, t in tensors.items() if n not in layers} | {
        name.removeprefix("transformer.").replace(".lora_B", ""): tensor
        for name, tensor in converted.items()
        if ".lora_B" in name
    }


def _ltx2(tensors):
    """The converter of LoRAs also knows the layers that LTX-2.3 added."""
    tensors = {f"diffusion_model.{name}": tensor for name, tensor in tensors.items()}
    converted = loras._convert_non_diffusers_ltx2_lora_to_diffusers(tensors)
    return {name.removeprefix("transformer."): tensor for name, tensor in converted.items()}


ONE, ONE_EACH = {"num_layers": 1}, {"num_layers": 1, "num_single_layers": 1}
_QK = "(query|key)_norm$"
FAMILIES = {
    "FLUX": Family(
        "FluxTransformer2DModel",
        ONE_EACH | {"guidance_embeds": True},
        single.convert_flux_transformer_checkpoint_to_diffusers,
        _QK,
    ),
    "Chroma": Family(
        "ChromaTransformer2DModel",
        ONE_EACH,
        single.convert_chroma_transformer_checkpoint_to_diffusers,
        _QK + r"|norms\.\d$",
    ),
    "FLUX.2": Family(
        "Flux2Transformer2DModel",
        ONE_EACH,
        single.convert_flux2_transformer_checkpoint_to_diffusers,
        _QK,
    ),
    "FLUX.3": Family(
        "Flux3Transformer2DModel",
        ONE_EACH,
        single.convert_flux3_transformer_checkpoint_to_diffusers,
        _QK,
    ),
    "HunyuanVideo": Family("HunyuanVideoTransformer3DModel", ONE_EACH, _hunyuan_video),
    "FramePack": Family(
        "HunyuanVideoFramepackTransformer3DModel",
        ONE_EACH | {"has_image_proj": True, "has_clean_x_embedder": True},
        dict,
    ),
    "AuraFlow": Family(
        "AuraFlowTransformer2DModel",
        {"num_mmdit_layers": 1, "num_single_dit_layers": 1, "pos_embed_max_size": 4},
        single.convert_auraflow_transformer_checkpoint_to_diffusers,
    ),
    "HiDream": Family(
        "HiDreamImageTransformer2DModel",
        ONE_EACH | {"patch_size": 2, "caption_channels": [4096, 4096], "llama_layers": [0, 1]},
        single.convert_hidream_transformer_to_diffusers,
    ),
    "Qwen-Image": Family("QwenImageTransformer2DModel", ONE, dict),
    "Qwen-Image 2.1": Family(
        "QwenImage21Transformer2DModel",
        ONE,
        single.convert_qwen_image21_transformer_checkpoint_to_diffusers,
    ),
    "Wan": Family(
        "WanVACETransformer3DModel",
        ONE | {"vace_layers": [0]},
        single.convert_wan_transformer_to_diffusers,
    ),
    "Lumina 2": Family("Lumina2Transformer2DModel", ONE, single.convert_lumina2_to_diffusers),
    "Z-Image": Family(
        "ZImageTransformer2DModel",
        {"n_layers": 1, "n_refiner_layers": 1},
        single.convert_z_image_transformer_checkpoint_to_diffusers,
    ),
    "Ideogram 4": Family("Ideogram4Transformer2DModel", ONE, _ideogram4),
    "Cosmos 2": Family(
        "CosmosTransformer3DModel",
        ONE | {"num_attention_heads": 16, "extra_pos_embed_type": None},
        single.convert_cosmos_transformer_checkpoint_to_diffusers,
    ),
    "Krea 2": Family(
        "Krea2Transformer2DModel",
        ONE,
        single.convert_krea2_transformer_checkpoint_to_diffusers,
        r"norm$|txtmlp\.0$",
    ),
    "MiniMax H3": Family(
        "MiniMaxH3Transformer3DModel",
        ONE,
        partial(single.convert_minimax_h3_transformer_checkpoint_to_diffusers, config={}),
    ),
    "LTX-Video": Family(
        "LTXVideoTransformer3DModel", ONE, single.convert_ltx_transformer_checkpoint_to_diffusers
    ),
    "LTX-2": Family(
        "LTX2VideoTransformer3DModel",
        ONE | dict.fromkeys(["gated_attn", "audio_gated_attn", "cross_attn_mod"], True),
        _ltx2,
    ),
}


def skeleton(model, **config):
    """The shapes of a diffusers model's parameters, and of its linear layers by their names."""
    with torch.device("meta"):
        built = getattr(diffusers, model)(**config)
    modules = built.named_modules()
    linears = {n: tuple(m.weight.shape) for n, m in modules if isinstance(m, torch.nn.Linear)}
    return {name: tuple(t.shape) for name, t in built.state_dict().items()}, linears


@cache
def skeleton_of(title):
    return skeleton(FAMILIES[title].model, **FAMILIES[title].config)


def narrowed(shapes, by=64):
    """The same proportions, at a width that is cheap to hold."""
    return {n: tuple(d if d % by else d // by for d in shape) for n, shape in shapes.items()}


def movable(title, shapes):
    """Krea 2's table has another shape in each layout, and only Cosmos 1 learns positions."""
    unmovable = {"Krea 2": r"blocks\.\d+\.scale_shift_table", "Cosmos 2": "learnable_pos_embed"}
    return {n: shape for n, shape in shapes.items() if not re.search(unmovable.get(title, "$^"), n)}


def chosen(shapes, pattern):
    return {name: shape for name, shape in shapes.items() if re.search(pattern, name)}


def weights(shapes):
    return {name: noise(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def lora(shapes, prefix="transformer.", down="lora_A", up="lora_B", alpha=ALPHA):
    """Pairs for layers that are given as {name: (out, in)}. kohya's prefixes flatten the names."""
    tensors = {}
    for seed, (name, (rows, columns)) in enumerate(shapes.items()):
        stem = prefix + (name.replace(".", "_") if prefix.endswith("_") else name)
        tensors[f"{stem}.{down}.weight"] = noise(RANK, columns, seed=2 * seed)
        tensors[f"{stem}.{up}.weight"] = noise(rows, RANK, seed=2 * seed + 1)
        tensors |= {f"{stem}.alpha": torch.tensor(alpha)} if alpha else {}
    return tensors


def updates(tensors, probed=False):
    """Each pair's scaled product in float64, or if `probed`, that times two fixed vectors."""
    found = {}
    for key, down in tensors.items():
        if match := _FACTOR.fullmatch(key):
            up = tensors[key.replace(".lora_A.", ".lora_B.").replace(".lora_down.", ".lora_up.")]
            scale = float(tensors.get(f"{match[1]}.alpha", len(down))) / len(down)
            down = down.double().flatten(1)
            down = (
                down @ noise(down.shape[1], 2).double() / down.shape[1] ** 0.5 if probed else down
            )
            found[match[1]] = scale * up.double().flatten(1) @ down
    return found


def assert_same_updates(actual, expected):
    torch.testing.assert_close(updates(actual, True), updates(expected, True), atol=1e-4, rtol=1e-4)


def as_differences(state):
    """An adapter that adds these tensors to a model's."""
    stems = {name: re.sub(r"\.(weight|bias)$", "", name) for name in state}
    ending = {name: "diff_b" if name.endswith(".bias") else "diff" for name in state}
    return {f"transformer.{stems[name]}.{ending[name]}": t for name, t in state.items()}


def as_checkpoint(adapter, scales="$^", probed=False):
    """What an adapter in ComfyUI's dialect adds, under the names of the model's parameters."""
    bare = r"(?<!adaln_)modulation$|last\.modulation\.lin$|_table|_tokens?$|_encoding$|\.scale$"
    found = {f"{stem}.weight": update for stem, update in updates(adapter, probed).items()}
    for key, tensor in adapter.items():
        stem, _, role = key.rpartition(".")
        if role == "diff_b":
            found[f"{stem}.bias"] = tensor
        elif role == "diff":
            ending = ".scale" if re.search(scales, stem) else ".weight"
            found[stem if re.search(bare, stem) else stem + ending] = tensor
    return {name.removeprefix("diffusion_model."): tensor for name, tensor in found.items()}
