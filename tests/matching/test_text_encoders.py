"""A LoRA's text encoders can be left out of a merge into a file that has only the denoiser."""

import pytest
import torch

import lorafold
from lorafold.errors import LorafoldError
from tests.support import plain
from tests.support.families import lora, updates

PROJ = "double_blocks.0.img_attn.proj"
CLIP = "text_model.encoder.layers.0.mlp.fc1"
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
