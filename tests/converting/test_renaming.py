"""Module names stay as they are wherever the layout does."""

import pytest
import torch

import lorafold
from tests.support import families, plain
from tests.support.families import chosen, lora, skeleton_of, updates

W = 16
DOUBLE, SINGLE = "transformer_blocks.0.", "single_transformer_blocks.0."
# The prefix, its dialect, and layers that some table would rename or fuse.
CASES = {
    "FLUX.2's to_out": ("transformer.", "diffusers", {SINGLE + "attn.to_out": (W, 4 * W)}),
    "a stranger's to_out": ("transformer.", "diffusers", {"layers.0.self_attn.to_out": (W, 8)}),
    "an IP-Adapter": ("unet.", "diffusers", {"mid.attn2.processor.to_k_ip.0": (W, 8)}),
    "FramePack": (
        "lora_unet_",
        "kohya",
        {SINGLE + "attn.to_k": (W, W), SINGLE + "proj_mlp": (64, W)},
    ),
    "Z-Image, split": ("diffusion_model.", "comfy", {"layers.0.attention.to_k": (W, W)}),
    "Z-Image, musubi's": ("lora_unet_", "kohya", {"layers.0.attention.to_k": (W, W)}),
    "Lumina or Z-Image": ("lora_unet_", "kohya", {"layers.0.feed_forward.w1": (2048, 512)}),
    "XLabs' rows": ("diffusion_model.", "comfy", {"single_blocks.0.linear1_qkv": (3 * W, W)}),
    "Tencent's spelling": (
        "diffusion_model.",
        "comfy",
        {"double_blocks.0.img_attn_qkv": (3 * W, W), "double_blocks.0.img_mlp.fc1": (4 * W, W)},
    ),
    "SDXL, diffusers' names": (
        "lora_unet_",
        "kohya",
        {"down_blocks.1.attentions.0.transformer_blocks.1.attn2.to_k": (640, 2048)},
    ),
    "SD1.5, LDM's names": (
        "lora_unet_",
        "kohya",
        {"input_blocks.1.1.transformer_blocks.0.attn2.to_k": (320, 768)},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_conversion_within_a_layout_renames_nothing(case):
    prefix, dialect, shapes = CASES[case]
    source = lora(shapes, prefix)
    families.assert_same_updates(lorafold.convert(source, to=dialect).tensors, source)
    families.assert_same_updates(lorafold.combine([(source, 0.25), (source, 0.75)]).tensors, source)


def test_names_stay_when_the_base_has_the_other_layout():
    base = families.weights(families.narrowed(skeleton_of("HunyuanVideo")[0]))
    source = lora({"double_blocks.0.img_attn_qkv": (144, 48)}, "diffusion_model.")
    families.assert_same_updates(lorafold.convert(source, to="comfy", base=base).tensors, source)


def test_names_that_comfy_would_skip_are_mapped_only_when_it_is_asked_for():
    source = lora({"blocks.0.attn1.to_q": (W, W)}, "diffusion_model.")
    families.assert_same_updates(lorafold.combine([source]).tensors, source)
    converted = lorafold.convert(source, to="comfy").tensors
    assert list(updates(converted)) == ["diffusion_model.blocks.0.self_attn.q"]


@pytest.mark.parametrize("title", ["Z-Image", "Krea 2"])
def test_comfy_gets_diffusers_names_where_it_reads_them(title):
    layers = chosen(skeleton_of(title)[1], r"\.to_")
    converted = lorafold.convert(lora(layers), to="comfy").tensors
    families.assert_same_updates(converted, lora(layers, "diffusion_model."))


@pytest.mark.parametrize(
    ("prefix", "module", "to", "expected"),
    [
        ("model.diffusion_model.", "stages.0.mix", "comfy", "diffusion_model.stages.0.mix"),
        ("model.diffusion_model.", "stages.0.mix", "kohya", "lora_unet_stages_0_mix"),
        (
            "",
            "double_blocks.0.img_attn_proj",
            "comfy",
            "diffusion_model.double_blocks.0.img_attn_proj",
        ),
    ],
)
def test_extraction_keeps_the_names_of_its_models(prefix, module, to, expected):
    name, update = f"{prefix}{module}.weight", plain.noise(W, 2) @ plain.noise(2, W, seed=1)
    base = {name: plain.noise(W, W, seed=2)}
    extracted = lorafold.extract(base, {name: base[name] + update}, to=to, rank=2).tensors
    torch.testing.assert_close(updates(extracted), {expected: update.double()}, atol=1e-4, rtol=0)


def test_a_borrowed_peft_prefix_is_no_part_of_a_name():
    source = lora({"stages.0.mix": (W, 8)}, "base_model.model.")
    assert list(updates(lorafold.convert(source, to="comfy").tensors)) == [
        "diffusion_model.stages.0.mix"
    ]
