"""Tiny diffusers models, each with the converter by which diffusers reads its original layout."""

import diffusers as d
import torch
from diffusers.loaders import single_file_utils as single

from tests.support.widths import randomised


def flux():
    sizes = {"num_layers": 1, "num_single_layers": 2, "attention_head_dim": 8}
    sizes |= {"num_attention_heads": 2, "joint_attention_dim": 12, "pooled_projection_dim": 10}
    return d.FluxTransformer2DModel(in_channels=4, axes_dims_rope=(2, 2, 4), **sizes)


def sd3():
    sizes = {"sample_size": 8, "num_layers": 2, "attention_head_dim": 8, "num_attention_heads": 2}
    sizes |= {"joint_attention_dim": 12, "caption_projection_dim": 16, "pooled_projection_dim": 10}
    return d.SD3Transformer2DModel(
        in_channels=4, out_channels=4, dual_attention_layers=(0,), qk_norm="rms_norm", **sizes
    )


def wan():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 10, "freq_dim": 8}
    sizes |= {"ffn_dim": 20, "num_layers": 2, "image_dim": 6, "added_kv_proj_dim": 24}
    return d.WanTransformer3DModel(in_channels=4, out_channels=4, **sizes)


def unet(**settings):
    return d.UNet2DConditionModel(
        block_out_channels=(8, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        **{"norm_num_groups": 4, "cross_attention_dim": 12, "attention_head_dim": 2} | settings,
    )


def pixart():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 6, "cross_attention_dim": 12}
    return d.PixArtTransformer2DModel(num_layers=2, caption_channels=10, **sizes)


MODELS = {"flux": flux, "sd3": sd3, "wan": wan, "unet": unet, "pixart": pixart}


def build(family):
    return randomised(MODELS[family]())


def from_original(family, tensors, model):
    prefixed = {f"model.diffusion_model.{name}": tensor for name, tensor in tensors.items()}
    if family == "unet":
        return single.convert_ldm_unet_checkpoint(prefixed, dict(model.config))
    convert = {
        "sd3": single.convert_sd3_transformer_checkpoint_to_diffusers,
        "wan": single.convert_wan_transformer_to_diffusers,
    }
    return convert[family](prefixed)


def layers(model):
    kinds = (torch.nn.Linear, torch.nn.Conv2d)
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}


def adapter(model, prefix, ranks=(2, 3), chosen=lambda name: True, seed=0):
    """Pairs with alphas on the layers, and each one's update in float64."""
    torch.manual_seed(seed)
    tensors, updates = {}, {}
    for index, (name, layer) in enumerate(layers(model).items()):
        if chosen(name):
            shape, rank, alpha = layer.weight.shape, ranks[index % len(ranks)], 1.5 + index % 3
            down = torch.randn(rank, *shape[1:]) / 4
            up = torch.randn(shape[0], rank, *[1] * (len(shape) - 2)) / 4
            own = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(alpha)}
            tensors |= {f"{prefix}{name}.{role}": tensor for role, tensor in own.items()}
            product = up.double().flatten(1) @ down.double().flatten(1)
            updates[f"{name}.weight"] = (alpha / rank * product).view(shape)
    return tensors, updates


def plus(state, updates):
    return {name: (t + updates.get(name, 0)).to(t.dtype) for name, t in state.items()}
