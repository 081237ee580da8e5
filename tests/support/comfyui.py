"""Runs the model classes and the LoRA loader of the ComfyUI checkout that COMFYUI_PATH names.

Models are built at their published sizes with no storage, and then given small random weights.
Nothing runs forward, so the weights only have to keep their names and proportions.
"""

import copy
import importlib
import logging
import os
import re
import sys
from contextlib import contextmanager
from functools import cache
from unittest import mock

import pytest
import torch

from tests.support.plain import noise

needs_checkout = pytest.mark.skipif(
    not os.environ.get("COMFYUI_PATH"), reason="COMFYUI_PATH names no checkout of ComfyUI"
)
META, CPU = torch.device("meta"), torch.device("cpu")
# ComfyUI imports these for images, sound and sampling, none of which loading a LoRA touches.
_UNUSED = "torchvision torchvision.transforms torchaudio torchaudio.transforms torchsde".split()


@cache
def library():
    """Returns ComfyUI's package `comfy`, set to use the CPU. Its server is never imported."""
    # transformers must look for its optional packages before there are stand-ins for them.
    from transformers import CLIPTokenizer  # noqa: F401

    absent = [name for name in _UNUSED if not importlib.util.find_spec(name.partition(".")[0])]
    sys.modules.update({name: mock.MagicMock() for name in absent})
    try:
        with mock.patch.object(sys, "path", [os.environ["COMFYUI_PATH"], *sys.path]):
            importlib.import_module("comfy.cli_args").args.cpu = True
            importlib.import_module("comfy.sd")
    finally:
        for name in absent:
            del sys.modules[name]
    return sys.modules["comfy"]


@contextmanager
def complaints():
    """Collects ComfyUI's warnings and errors, since it logs what it skips and goes on."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger().addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger().removeHandler(handler)


def _cut_short(model):
    """Keeps two blocks of each long stack, except in a UNet, which is detected by their number."""
    for name, module in list(model.named_modules()):
        is_long = isinstance(module, torch.nn.ModuleList) and len(module) > 8
        if is_long and not re.search("put_blocks|middle_block", name):
            del module[2:]
    return model


def _fill(model, kept):
    """Gives a model random weights that are 32 times narrower, apart from the lengths `kept`."""
    for seed, (name, tensor) in enumerate(model.state_dict().items()):
        owner, _, attribute = name.rpartition(".")
        shape = [n if n % 32 or n < 256 or n in kept else n // 32 for n in tensor.shape]
        values = noise(*shape, seed=seed) if shape else torch.ones(())
        setattr(model.get_submodule(owner), attribute, torch.nn.Parameter(values, False))


def _denoiser(config, tensors):
    config.set_inference_dtype(torch.float32, None)
    return _cut_short(config.get_model(tensors, "", device=META))


class Pipeline:
    """One of ComfyUI's supported models, with any text encoders, and its checkpoint file."""

    def __init__(self, name, settings, encoders=None, kept=(), kept_in_encoders=()):
        comfy = library()
        self.config = getattr(comfy.supported_models, name)(copy.deepcopy(settings))
        self.model = _denoiser(self.config, {})
        self._published = {n: t.shape for n, t in self.model.diffusion_model.state_dict().items()}
        _fill(self.model.diffusion_model, kept)
        if "hidden_size" in settings:  # by which ComfyUI finds the parts of a fused weight
            self.config.unet_config["hidden_size"] //= 32
        self.encoders = torch.nn.Module()
        if encoders:
            self.encoders = _cut_short(encoders(comfy)(device=META, dtype=torch.float32))
            _fill(self.encoders, kept + kept_in_encoders)

    def weights(self):
        """Returns every weight, under the name by which ComfyUI's own dialect finds it."""
        denoiser = self.model.diffusion_model.state_dict(prefix="diffusion_model.")
        return denoiser | self.encoders.state_dict(prefix="text_encoders.")

    def checkpoint(self):
        """Returns the tensors of the all-in-one file that ComfyUI would save."""
        saved = self.config.process_unet_state_dict_for_saving(
            self.model.diffusion_model.state_dict()
        )
        if encoders := self.encoders.state_dict():
            saved |= self.config.process_clip_state_dict_for_saving(encoders)
        return {name: tensor.contiguous() for name, tensor in saved.items()}

    def patched(self, adapter, strength=1.0):
        """Returns the weights under an adapter, and what ComfyUI's loader logged about it."""
        comfy = library()
        denoiser, encoders = (
            comfy.model_patcher.ModelPatcher(model, CPU, CPU)
            for model in (self.model, self.encoders)
        )
        clip = mock.Mock(cond_stage_model=self.encoders, clone=encoders.clone)
        with complaints() as logged:
            patchers = comfy.sd.load_lora_for_models(
                denoiser, clip, dict(adapter), strength, strength
            )
            try:
                for patcher in patchers:
                    for key in patcher.patches:
                        patcher.patch_weight_to_device(key)
                return self.weights(), logged
            finally:
                for patcher in patchers:
                    patcher.unpatch_model()

    def loaded(self, checkpoint):
        """Returns the weights that ComfyUI reads from a checkpoint, which it must take whole."""
        detection, tensors = library().model_detection, dict(checkpoint)
        prefix = detection.unet_prefix_from_state_dict(tensors)
        own = {n.removeprefix(prefix): tensors.pop(n) for n in checkpoint if n.startswith(prefix)}
        own = self.config.process_unet_state_dict(own)
        wide = {name: torch.empty(self._published[name], device=META) for name in own}
        detected = detection.model_config_from_unet(wide, "")
        assert type(detected) is type(self.config)
        with complaints() as logged, mock.patch("warnings.warn"):
            _denoiser(detected, {}).to(META).load_model_weights(wide)
        assert not logged

        encoders = self.config.process_clip_state_dict(tensors)
        assert not tensors
        weights = {f"diffusion_model.{name}": tensor for name, tensor in own.items()}
        return weights | {f"text_encoders.{name}": tensor for name, tensor in encoders.items()}


def _unet(context, depths, **settings):
    """Returns a UNet's settings. `depths` has the transformers' depth at each level."""
    return {
        "image_size": 32,
        "in_channels": 4,
        "out_channels": 4,
        "model_channels": 320,
        "channel_mult": [1, 2, 4, 4][: len(depths)],
        "num_res_blocks": [2] * len(depths),
        "transformer_depth": [depth for depth in depths for _ in range(2)],
        "transformer_depth_output": [depth for depth in depths for _ in range(3)],
        "transformer_depth_middle": max(depths),
        "context_dim": context,
        "use_spatial_transformer": True,
        "use_linear_in_transformer": context != 768,
        "adm_in_channels": None,
        "legacy": False,
    } | settings


_FLUX = {
    "in_channels": 16,
    "out_channels": 16,
    "patch_size": 2,
    "context_in_dim": 4096,
    "hidden_size": 3072,
    "mlp_ratio": 4.0,
    "num_heads": 24,
    "depth": 2,
    "depth_single_blocks": 2,
    "axes_dim": [16, 56, 56],
    "theta": 10000,
    "qkv_bias": True,
}
_GUIDED = _FLUX | {"vec_in_dim": 768, "guidance_embed": True}
WAN = {"dim": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 2}
_PIXART = {"hidden_size": 1152, "depth": 2, "in_channels": 4}
_SD3 = {
    "input_size": None,
    "in_channels": 16,
    "patch_size": 2,
    "depth": 3,
    "adm_in_channels": 2048,
    "context_embedder_config": {
        "target": "torch.nn.Linear",
        "params": {"in_features": 4096, "out_features": 192},
    },
    "num_patches": 16,
    "pos_embed_max_size": 4,
    "qk_norm": "rms",
    "x_block_self_attn_layers": [0],
}
_COSMOS = {
    **dict.fromkeys(["max_img_h", "max_img_w", "max_frames", "in_channels", "out_channels"], 16),
    "patch_spatial": 2,
    "patch_temporal": 1,
    "model_channels": 2048,
    "num_blocks": 28,
    "pos_emb_cls": "rope3d",
    "use_adaln_lora": True,
}
_LUMINA = {
    "in_channels": 16,
    "dim": 2304,
    "n_layers": 2,
    "n_heads": 24,
    "n_kv_heads": 8,
    "qk_norm": True,
    "cap_feat_dim": 2304,
    "axes_dims": [32, 32, 32],
}
_HIDREAM = {
    "patch_size": 2,
    "in_channels": 16,
    "out_channels": 16,
    "caption_channels": [4096, 4096],
    "llama_layers": list(range(48)),
}
# For each family: ComfyUI's name for it, the settings of its denoiser, the class of its text
# encoders, and the lengths that must stay because they tell the model from its relatives
# (in all of it, and in its encoders alone).
FAMILIES = {
    "SD1.5": ("SD15", _unet(768, [1, 1, 1, 0]), lambda c: c.sd1_clip.SD1ClipModel, (768,)),
    "SD2": (
        "SD20",
        _unet(1024, [1, 1, 1, 0]),
        lambda c: c.text_encoders.sd2_clip.SD2ClipModel,
        (1024,),
    ),
    "SDXL": (
        "SDXL",
        _unet(2048, [0, 2, 10], adm_in_channels=2816, num_classes="sequential"),
        lambda c: c.sdxl_clip.SDXLClipModel,
        (2048,),
    ),
    "SD3": (
        "SD3",
        _SD3,
        lambda c: c.text_encoders.sd3_clip.SD3ClipModel,
        (384, 576, 768, 1152, 1728),
    ),
    "PixArt-Alpha": ("PixArtAlpha", _PIXART, lambda c: c.text_encoders.pixart_t5.PixArtT5XXL),
    "PixArt-Sigma": (
        "PixArtSigma",
        _PIXART | {"micro_condition": False},
        lambda c: c.text_encoders.pixart_t5.PixArtT5XXL,
    ),
    "FLUX.1": ("Flux", _GUIDED, lambda c: c.text_encoders.flux.FluxClipModel),
    "Chroma": (
        "Chroma",
        _FLUX
        | dict.fromkeys(["in_channels", "out_channels", "in_dim"], 64)
        | {"out_dim": 3072, "hidden_dim": 5120, "n_layers": 5},
        lambda c: c.text_encoders.pixart_t5.PixArtT5XXL,
    ),
    "HunyuanVideo": (
        "HunyuanVideo",
        _GUIDED | {"patch_size": [1, 2, 2], "byt5": False, "meanflow": False},
        lambda c: c.text_encoders.hunyuan_video.HunyuanVideoClipModel,
    ),
    "AuraFlow": (
        "AuraFlow",
        {"n_double_layers": 2, "n_layers": 4},
        lambda c: c.text_encoders.aura_t5.AuraT5Model,
    ),
    "Wan": ("WAN21_T2V", WAN | {"model_type": "t2v"}, lambda c: c.text_encoders.wan.WanT5Model),
    "Wan I2V": (
        "WAN21_I2V",
        WAN | {"model_type": "i2v", "in_dim": 36, "flf_pos_embed_token_number": 514},
    ),
    "Wan VACE": ("WAN21_Vace", WAN | {"model_type": "vace", "vace_layers": 2, "vace_in_dim": 96}),
    "Lumina 2": ("Lumina2", _LUMINA, lambda c: c.text_encoders.lumina2.te(), (), (2304,)),
    "HiDream": ("HiDream", _HIDREAM, lambda c: c.text_encoders.hidream.HiDreamTEModel),
    "Cosmos 2": ("CosmosT2IPredict2", _COSMOS, lambda c: c.text_encoders.cosmos.CosmosT5XXL),
    "LTX-Video": ("LTXV", {"num_layers": 2}, lambda c: c.text_encoders.lt.ltxv_te()),
    "Qwen-Image": (
        "QwenImage",
        {"num_layers": 2},
        lambda c: c.text_encoders.qwen_image.QwenImageTEModel,
    ),
}


@cache
def pipeline(family):
    """Returns the pipeline of one of `FAMILIES`."""
    return Pipeline(*FAMILIES[family])
