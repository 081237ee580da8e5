"""Each text encoder and each denoiser is written, and merged, under a name of its own."""

import pytest
import torch
from safetensors.torch import save_file

import lorafold
from lorafold.errors import LorafoldError
from tests.support import families, plain
from tests.support.families import lora, updates

Q = "layers.0.self_attn.q_proj"
CLIP = "text_model.encoder.layers.0.mlp.fc1"
T5 = "encoder.block.0.layer.0.SelfAttention.q"
Z_IMAGE = lora({"layers.0.attention.to_q": (3840, 3840)})
VIDEO = lora({"single_transformer_blocks.39.proj_mlp": (12288, 3072)})
KLEIN = lora({"single_transformer_blocks.0.attn.to_out": (8, 32)})
PIXART = lora({"transformer_blocks.0.attn2.to_k": (1152, 1152)})
WAN = lora({"blocks.0.attn1.to_q": (8, 8)})


def encoders(tensors):
    return {n: u for n, u in updates(tensors, True).items() if "text_enc" in n or "lora_te" in n}


@pytest.mark.parametrize(
    ("denoiser", "given", "width", "to", "expected"),
    [
        (Z_IMAGE, f"text_encoder.{Q}", 8, "comfy", f"text_encoders.qwen3_4b.transformer.model.{Q}"),
        (Z_IMAGE, f"text_encoder.model.{Q}", 8, "kohya", "lora_te_layers_0_self_attn_q_proj"),
        (
            KLEIN,
            f"text_encoder.{Q}",
            4096,
            "comfy",
            f"text_encoders.qwen3_8b.transformer.model.{Q}",
        ),
        (VIDEO, f"text_encoder_2.{CLIP}", 768, "comfy", f"text_encoders.clip_l.transformer.{CLIP}"),
        (PIXART, f"text_encoder.{T5}", 8, "kohya", f"lora_te1_{T5.replace('.', '_')}"),
        (WAN, f"text_encoder.{T5}", 8, "comfy", f"text_encoders.umt5xxl.transformer.{T5}"),
        ({}, f"text_encoder.{CLIP}", 1024, "comfy", f"text_encoders.clip_h.transformer.{CLIP}"),
        (
            {},
            f"text_encoders.new.transformer.{Q}",
            8,
            "comfy",
            f"text_encoders.new.transformer.{Q}",
        ),
        ({}, f"text_encoder_4.model.{Q}", 8, "diffusers", f"text_encoder_4.model.{Q}"),
    ],
)
def test_a_text_encoder_has_its_own_name_or_its_familys(denoiser, given, width, to, expected):
    source = lora({given: (12, width)}, "")
    converted = lorafold.convert(denoiser | source, to=to).tensors
    torch.testing.assert_close(encoders(converted), {expected: updates(source, True)[given]})


@pytest.mark.parametrize(
    ("denoiser", "given", "to"),
    [
        ({}, f"text_encoder.{Q}", "comfy"),
        (KLEIN, f"text_encoder.{Q}", "comfy"),
        (VIDEO, f"text_encoder.{Q}", "kohya"),
        (WAN, f"text_encoder.{T5}", "kohya"),
    ],
)
def test_a_text_encoder_that_has_no_known_name_is_refused(denoiser, given, to):
    with pytest.raises(LorafoldError, match=r"knows no name .*--skip"):
        lorafold.convert(denoiser | lora({given: (12, 8)}, ""), to=to)


def test_two_unknown_text_encoders_stay_apart():
    names = [f"text_encoders.{name}.transformer.model.{Q}" for name in ("first", "second")]
    source = lora(dict.fromkeys(names, (12, 8)), "")
    families.assert_same_updates(lorafold.combine([source]).tensors, source)
    for to in ("kohya", "diffusers"):
        with pytest.raises(LorafoldError, match="two text encoders"):
            lorafold.convert(source, to=to)

    base = {f"{name}.weight": torch.zeros(12, 8) for name in names}
    expected = {f"{name}.weight": update for name, update in updates(source).items()}
    plain.assert_same(lorafold.merge(base, source).tensors, expected)
    with pytest.raises(LorafoldError, match=r"no place in .*second"):
        lorafold.merge({f"{names[0]}.weight": torch.zeros(12, 8)}, source)


@pytest.mark.parametrize("prefix", ["model.", "text_encoder."])
def test_a_base_with_one_text_encoder_takes_only_one(prefix):
    layers = {"first": Q, "second": Q.replace("q_proj", "k_proj")}
    source = lora(
        {f"text_encoders.{n}.transformer.model.{m}": (12, 8) for n, m in layers.items()}, ""
    )
    base = {f"{prefix}{layer}.weight": torch.zeros(12, 8) for layer in layers.values()}
    with pytest.raises(LorafoldError, match=r"adapts both .*--only"):
        lorafold.merge(base, source)
    first, second = lorafold.merge(base, source, only=r"^text_encoders.first$").tensors.values()
    torch.testing.assert_close(first, next(iter(updates(source).values())).float())
    assert not second.any()


@pytest.fixture
def wan22(tmp_path):
    """A pipeline, and an adapter that changes one layer of each of its transformers."""
    state = {f"blocks.{n}.attn1.to_q.weight": torch.zeros(8, 8) for n in range(2)}
    for name in ("transformer", "transformer_2"):
        (tmp_path / "base" / name).mkdir(parents=True)
        save_file(state, tmp_path / "base" / name / "diffusion_pytorch_model.safetensors")
    (tmp_path / "base/model_index.json").write_text('{"transformer": [], "transformer_2": []}')
    layers = ["transformer.blocks.0.attn1.to_q", "transformer_2.blocks.1.attn1.to_q"]
    return tmp_path / "base", lora(dict.fromkeys(layers, (8, 8)), "")


def test_each_of_two_transformers_is_merged_and_extracted_by_itself(wan22, tmp_path):
    base, source = wan22
    lorafold.merge(base, source, tmp_path / "out")
    extracted = lorafold.extract(base, tmp_path / "out", rank=2)
    families.assert_same_updates(extracted.tensors, source)
    assert any("skips keys under transformer_2" in warning for warning in extracted.warnings)
    with pytest.raises(LorafoldError, match="two transformers"):
        lorafold.extract(base, tmp_path / "out", rank=2, to="kohya")
    alone = lorafold.extract(base / "transformer_2", tmp_path / "out/transformer_2", rank=2)
    assert any("low-noise" in warning for warning in alone.warnings)


def test_a_transformers_own_folder_takes_only_its_own_half(wan22):
    base, source = wan22
    high, low = (update.float() for update in updates(source).values())
    with pytest.raises(LorafoldError, match="is the other transformer"):
        lorafold.merge(base / "transformer", families.chosen(source, "^transformer_2"))
    merged = lorafold.merge(base / "transformer", source, only="^denoiser$").tensors
    torch.testing.assert_close(list(merged.values()), [high, 0 * low])
    with pytest.raises(LorafoldError, match=r"adapts both .*--only"):
        lorafold.merge(base / "transformer_2", source, allow_unmatched=True)
    merged = lorafold.merge(base / "transformer_2", source, only="^transformer_2$").tensors
    torch.testing.assert_close(list(merged.values()), [0 * high, low])


@pytest.mark.parametrize("folder", ["vae", "connectors", "transformer_ref"])
def test_another_component_keeps_its_folder(folder):
    source = WAN | lora({"blocks.0.attn1.to_q": (8, 8)}, f"{folder}.", alpha=1.0)
    families.assert_same_updates(lorafold.convert(source, to="diffusers").tensors, source)
    with pytest.raises(LorafoldError, match="cannot hold"):
        lorafold.convert(source, to="comfy")
