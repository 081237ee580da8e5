"""Pipelines, text encoders and depth, without the reference files."""

import pytest
import torch
from safetensors.torch import save_file

import lorafold
from lorafold.errors import LorafoldError
from tests.support import pipelines, plain


@pytest.fixture
def pipeline(tmp_path):
    root, model = tmp_path / "pipeline", pipelines.build("unet")
    model.save_pretrained(root / "unet", safe_serialization=False)
    model.save_pretrained(root / "unet", variant="fp16")
    (root / "vae").mkdir()
    for name in ("diffusion_pytorch_model", "diffusion_pytorch_model.fp16"):
        save_file({"conv_in.weight": plain.noise(8, 4, 3, 3)}, root / "vae" / f"{name}.safetensors")
    (root / "model_index.json").write_text('{"unet": [], "vae": []}')
    return root


def test_a_pipeline_keeps_untouched_components_and_no_stale_variant(pipeline, tmp_path):
    model, out = pipelines.build("unet"), tmp_path / "out"
    source, updates = pipelines.adapter(model, "unet.")
    report = lorafold.merge(pipeline, source, out)
    assert report.left_out == ("unet/diffusion_pytorch_model.fp16.safetensors",)
    for file in (pipeline / "vae").iterdir():
        assert (out / "vae" / file.name).read_bytes() == file.read_bytes()
    merged = type(model).from_pretrained(out / "unet", use_safetensors=False)
    plain.assert_same(merged.state_dict(), pipelines.plus(model.state_dict(), updates))
    with pytest.raises(LorafoldError, match="must be a folder"):
        lorafold.merge(pipeline, source, tmp_path / "out.safetensors")


def test_a_lone_sharded_variant_is_read(tmp_path):
    model = pipelines.build("flux")
    model.save_pretrained(tmp_path / "base", variant="fp16", max_shard_size="40kB")
    source, updates = pipelines.adapter(model, "transformer.")
    lorafold.merge(tmp_path / "base", source, tmp_path / "out")
    merged = type(model).from_pretrained(tmp_path / "out", variant="fp16")
    plain.assert_same(merged.state_dict(), pipelines.plus(model.state_dict(), updates))


@pytest.mark.parametrize(
    ("encoder", "prefix"),
    [("cond_stage_model.model.", "lora_te_"), ("conditioner.embedders.1.model.", "lora_te2_")],
)
def test_open_clip_has_a_fused_and_a_transposed_projection(encoder, prefix):
    attention = f"{encoder}transformer.resblocks.0.attn.in_proj_"
    base = {f"{attention}weight": torch.zeros(18, 6), f"{attention}bias": torch.zeros(18)}
    base[f"{encoder}text_projection"] = torch.zeros(6, 6)
    key, values = f"{prefix}text_model_encoder_layers_0_self_attn_k_proj", plain.noise(6, 6)
    adapter = {
        f"{key}.diff": values,
        f"{key}.diff_b": values[0],
        f"{prefix}text_projection.diff": values,
    }
    weight, bias, projection = lorafold.merge(base, adapter).tensors.values()
    assert torch.equal(weight, torch.cat([0 * values, values, 0 * values]))
    assert torch.equal(bias, torch.cat([0 * values[0], values[0], 0 * values[0]]))
    assert torch.equal(projection, values.T)
    tuned = base | {f"{encoder}text_projection": projection}
    extracted = lorafold.extract(base, tuned, to="kohya", rank=6).tensors
    plain.assert_same(lorafold.merge(base, extracted).tensors, tuned, 1e-4)


def test_depth_is_the_same_in_both_layouts_and_lbw_names_ldm_blocks():
    model = pipelines.build("unet")
    source, _ = pipelines.adapter(model, "unet.", chosen=lambda name: name.endswith("conv1"))

    def strengths(**options):
        report = lorafold.merge(model.state_dict(), source, dry_run=True, **options)
        return {module.block: module.strength for module in report.modules}

    assert strengths(strength="0..1")["input_blocks.4"] == pytest.approx(4 / 5)
    by_list = strengths(block_weights=range(26))
    assert [by_list[b] for b in ("input_blocks.2", "middle_block.0", "output_blocks.5")] == [
        3,
        13,
        19,
    ]
    assert strengths(block_weights=range(10, 27))["output_blocks.0"] == 1


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"oft_blocks": (2, 2, 2)}, "is OFT"),
        ({"a1.weight": (2, 2)}, "is GLoRA"),
        ({"lokr_w1": (2, 2)}, "two forms"),
        ({"lora_down.weight": (2, 12)}, "does it widen that layer"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(extra, words):
    shapes = {"lora_up.weight": (8, 2), "lora_down.weight": (2, 6)} | extra
    adapter = {f"lora_unet_img_in.{role}": plain.noise(*shape) for role, shape in shapes.items()}
    with pytest.raises(LorafoldError, match=words):
        lorafold.merge({"img_in.weight": plain.noise(8, 6)}, adapter)
