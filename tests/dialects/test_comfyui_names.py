"""Families that are newer than ComfyUI's tested checkout get the names that its source has."""

import pytest
import torch

import lorafold
from lorafold.errors import UnsupportedError
from tests.support.families import lora, updates
from tests.support.plain import noise

Q = "layers.0.self_attn.q_proj"
KREA = lora({"transformer_blocks.0.attn.to_gate": (8, 8)})
LTX = lora({"transformer_blocks.0.audio_attn1.to_q": (8, 8)})
DENOISERS = {
    "Krea 2": (KREA, "qwen3vl_4b"),
    "FLUX.3": (lora({"txt_mode_blocks.0.attn.to_q": (8, 8)}), "qwen3vl_4b"),
    "Ideogram 4": (lora({"layers.0.adaln_modulation": (32, 4)}), "qwen3vl_8b"),
    "Qwen-Image 2.1": (lora({"transformer_blocks.0.img_mlp.out": (8, 24)}), "qwen3vl_8b"),
    "MiniMax H3": (lora({"transformer_blocks.0.adaln_proj.linear": (144, 4)}), "qwen3vl_32b"),
    "LTX-2": (LTX, "gemma3_12b"),
}


@pytest.mark.parametrize("family", DENOISERS)
@pytest.mark.parametrize("wrapper", ["language_model.", "model.language_model."])
def test_a_language_model_goes_under_comfyuis_name_and_back_into_a_pipeline(family, wrapper):
    (denoiser, name), layer = DENOISERS[family], f"text_encoder.{wrapper}{Q}"
    source = lora({layer: (12, 8)}, "")
    converted = lorafold.convert(denoiser | source, to="comfy").tensors
    written = updates(converted)[f"text_encoders.{name}.transformer.model.{Q}"]
    torch.testing.assert_close(written, updates(source)[layer])

    base = {f"{n}.weight": torch.zeros(u.shape) for n, u in updates(denoiser | source).items()}
    merged = lorafold.merge(base, converted).tensors
    torch.testing.assert_close(merged[f"{layer}.weight"], written.float())


def test_kohyas_dialect_has_a_lone_language_model_but_not_ltx2s():
    source = lora({f"text_encoder.language_model.{Q}": (12, 8)}, "")
    assert "lora_te_layers_0_self_attn_q_proj" in updates(
        lorafold.convert(KREA | source, to="kohya").tensors
    )
    with pytest.raises(UnsupportedError, match="use --to comfy"):
        lorafold.convert(LTX | source, to="kohya")


def test_an_image_tower_is_written_as_comfyui_holds_it():
    source = lora({"text_encoder.model.visual.blocks.0.attn.qkv": (24, 8)}, "")
    converted = updates(lorafold.convert(KREA | source, to="comfy").tensors)
    assert "text_encoders.qwen3vl_4b.transformer.visual.blocks.0.attn.qkv" in converted


def test_krea2s_norms_are_named_with_their_scale_and_merge_again():
    difference = noise(8)
    source = KREA | {"transformer.transformer_blocks.0.norm1.diff": difference}
    converted = lorafold.convert(source, to="comfy").tensors
    assert converted["diffusion_model.blocks.0.prenorm.scale.diff"].equal(difference)
    assert lorafold.convert(converted, to="comfy").tensors.keys() == converted.keys()
    base = {
        "blocks.0.attn.gate.weight": torch.zeros(8, 8),
        "blocks.0.prenorm.scale": torch.zeros(8),
    }
    base["blocks.0.attn.wq.weight"] = torch.zeros(8, 8)
    assert lorafold.merge(base, converted).tensors["blocks.0.prenorm.scale"].equal(difference)
    assert any("skips Krea 2's norms" in w for w in lorafold.convert(source, to="kohya").warnings)


def test_a_fused_qkv_of_flux3_is_warned_about_and_the_remedy_cuts_it():
    source = lora({"txt_mode_blocks.0.qkv": (24, 8)}, "diffusion_model.")
    assert any("fused qkv" in w for w in lorafold.convert(source, to="comfy").warnings)
    report = lorafold.convert(lorafold.convert(source, to="diffusers").tensors, to="comfy")
    assert [n.rpartition(".")[2] for n in sorted(updates(report.tensors))] == [
        "k_proj",
        "q_proj",
        "v_proj",
    ]


@pytest.mark.parametrize("prefix", ["lora_te1_", "text_encoders.clip_l.transformer."])
def test_hunyuan_videos_clip_is_found_second_in_its_pipeline(prefix):
    clip = "text_model.encoder.layers.0.mlp.fc1"
    base = {
        "transformer.single_transformer_blocks.0.proj_mlp.weight": torch.zeros(32, 8),
        "transformer.context_embedder.token_refiner.refiner_blocks.0.attn.to_q.weight": noise(8, 8),
        f"text_encoder.{Q}.weight": torch.zeros(12, 8),
        f"text_encoder_2.{clip}.weight": torch.zeros(12, 8),
    }
    source = lora({clip: (12, 8)}, prefix)
    merged = lorafold.merge(base, source).tensors[f"text_encoder_2.{clip}.weight"]
    torch.testing.assert_close([merged], [u.float() for u in updates(source).values()])


def test_an_embedding_is_refused_for_diffusers():
    source = lora(
        {"text_encoders.clip_l.transformer.text_model.embeddings.token_embedding": (20, 8)}, ""
    )
    with pytest.raises(UnsupportedError, match=r"the embedding .*--skip"):
        lorafold.convert(source, to="diffusers")
