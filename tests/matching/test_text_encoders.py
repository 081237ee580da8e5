"""A LoRA's text encoders can be left out of a merge into a file that has only the denoiser."""

import pytest
import torch

import lorafold
from lorafold.errors import LorafoldError
from tests.support import plain
from tests.support.families import lora, updates

PROJ = "double_blocks.0.img_attn.proj"
CLIP = "text_model.encoder.layers.0.mlp.fc1"
OPEN_CLIP = "transformer.resblocks.0.mlp.c_fc"
T5 = "encoder.block.0.layer.0.SelfAttention.q"
KOHYA = ("lora_down", "lora_up")
BASE = {f"{PROJ}.weight": torch.zeros(8, 8)}
DENOISER = lora({PROJ: (8, 8)}, "lora_unet_", *KOHYA)


@pytest.mark.parametrize(
    ("prefix", "layer"),
    [("lora_te1_", CLIP), ("lora_te3_", T5), ("text_encoders.t5xxl.transformer.", T5)],
)
def test_the_error_names_the_option_that_leaves_out_any_text_encoder(prefix, layer):
    adapter = DENOISER | lora({layer: (12, 8)}, prefix, *KOHYA)
    with pytest.raises(LorafoldError, match=r"for a text encoder.* --skip text_encoder"):
        lorafold.merge(BASE, adapter)
    (update,) = updates(DENOISER).values()
    merged = lorafold.merge(BASE, adapter, skip="text_encoder")
    plain.assert_same(merged.tensors, {f"{PROJ}.weight": update})


def test_skipping_is_not_advised_if_it_would_drop_an_encoder_that_fits():
    base = BASE | {f"text_encoders.clip_l.transformer.{CLIP}.weight": torch.zeros(12, 8)}
    clip, t5 = lora({CLIP: (12, 8)}, "lora_te1_", *KOHYA), lora({T5: (12, 8)}, "lora_te3_", *KOHYA)
    with pytest.raises(LorafoldError, match="leave them out with --allow-unmatched"):
        lorafold.merge(base, DENOISER | clip | t5)


@pytest.mark.parametrize(
    ("denoiser", "encoders"),
    [
        (
            PROJ,
            [
                ("lora_te1_", CLIP, f"text_encoders.clip_l.transformer.{CLIP}"),
                ("lora_te3_", T5, f"text_encoders.t5xxl.transformer.{T5}"),
            ],
        ),
        (
            "input_blocks.4.1.transformer_blocks.0.attn1.to_q",
            [
                ("lora_te1_", CLIP, f"conditioner.embedders.0.transformer.{CLIP}"),
                ("lora_te2_", CLIP, f"conditioner.embedders.1.model.{OPEN_CLIP}"),
            ],
        ),
    ],
    ids=["flux", "sdxl"],
)
def test_two_merges_give_the_text_encoders_another_strength(denoiser, encoders):
    parts = [("lora_unet_", denoiser, f"model.diffusion_model.{denoiser}"), *encoders]
    base, adapter, expected = {}, {}, {}
    for index, (prefix, layer, stored) in enumerate(parts):
        shape = (12 + index, 8)
        adapter |= (part := lora({layer: shape}, prefix, *KOHYA))
        base[f"{stored}.weight"] = torch.zeros(shape)
        (update,) = updates(part).values()
        expected[f"{stored}.weight"] = (0.5 if index else 0.8) * update
    half = lorafold.merge(base, adapter, strength=0.8, skip="text_encoder").tensors
    baked = lorafold.merge(half, adapter, strength=0.5, only="text_encoder").tensors
    plain.assert_same(baked, expected)
