"""Each family's table, against diffusers' model classes and its converters of checkpoints."""

import pytest
import torch
from safetensors.torch import save_file

import lorafold
from lorafold.architectures.core.detection import DetectedLayout
from tests.support import families, plain
from tests.support.families import FAMILIES, lora, movable, skeleton_of, updates

each_family = pytest.mark.parametrize("title", FAMILIES)


@pytest.mark.one_case_in(3)
@each_family
def test_the_original_layout_is_the_one_that_diffusers_converts(title):
    """Converters only move rows, so a layer's update times two vectors stands in for its weight."""
    shapes, linears = skeleton_of(title)
    others = {n: s for n, s in movable(title, shapes).items() if n[:-7] not in linears}
    pairs, rest = lora(linears), families.weights(others)
    expected = rest | {f"{n.partition('.')[2]}.weight": t for n, t in updates(pairs, True).items()}

    report = lorafold.convert(pairs | families.as_differences(rest), to="comfy")
    original = families.as_checkpoint(report.tensors, FAMILIES[title].scales, probed=True)
    assert DetectedLayout(shapes, is_whole=True).title == title
    plain.assert_same(FAMILIES[title].to_diffusers(original), expected, 1e-4)


@pytest.mark.one_case_in(12)
@each_family
def test_flattened_original_names_come_back_as_diffusers_has_them(title):
    source = lora(skeleton_of(title)[1])
    kohya = lorafold.convert(source, to="kohya").tensors
    assert all(key.startswith("lora_unet_") for key in kohya)
    families.assert_same_updates(lorafold.convert(kohya, to="diffusers").tensors, source)


@pytest.mark.one_case_in(12)
@each_family
def test_a_narrowed_model_merges_and_extracts_across_layouts(title, tmp_path):
    shapes, linears = map(families.narrowed, skeleton_of(title))
    base, source = families.weights(movable(title, shapes)), lora(linears)
    added = {f"{name.partition('.')[2]}.weight": t for name, t in updates(source).items()}
    tuned = {name: (tensor + added.get(name, 0)).float() for name, tensor in base.items()}

    def as_original(state):
        converted = lorafold.convert(families.as_differences(state), to="comfy", base=state)
        return families.as_checkpoint(converted.tensors, FAMILIES[title].scales)

    kohya = lorafold.convert(source, to="kohya", base=base).tensors
    plain.assert_same(lorafold.merge(base, kohya).tensors, tuned, 1e-4)
    merged = lorafold.merge(old := as_original(base), source, qkv_order="stacked").tensors
    plain.assert_same(merged, as_original(tuned), 1e-4)
    save_file(dict(merged), path := tmp_path / "merged.safetensors")
    save_file({n: t.float().clone() for n, t in old.items()}, first := tmp_path / "old.safetensors")
    extracted = lorafold.extract(first, path, to="diffusers", rank=6, only="blocks|layers").tensors
    found, wanted = updates(extracted), updates(source)
    assert found
    torch.testing.assert_close(found, {name: wanted[name] for name in found}, atol=1e-3, rtol=1e-3)


def test_hunyuan_video_is_read_in_tencents_spelling_too():
    base = families.weights(families.narrowed(skeleton_of("HunyuanVideo")[0]))
    source = lora({"double_blocks.0.img_mlp.fc1": (192, 48)}, "transformer.")
    (update,), name = updates(source).values(), "transformer_blocks.0.ff.net.0.proj.weight"
    plain.assert_same(lorafold.merge(base, source).tensors, base | {name: base[name] + update})


def test_flux3_merges_into_a_base_whose_attention_is_fused():
    base = {"single_blocks.0.qkv.weight": plain.noise(48, 16)}
    source = lora({"single_blocks.0.k_proj": (16, 16)}, "diffusion_model.")
    (update,), (merged,) = updates(source).values(), lorafold.merge(base, source).tensors.values()
    expected = plain.noise(48, 16) + torch.nn.functional.pad(update, (0, 0, 16, 16))
    torch.testing.assert_close(merged, expected.float())


def test_animas_llm_adapter_is_a_component_of_its_own_in_diffusers():
    shapes = {"blocks.0.mlp.layer1": (32, 8), "llm_adapter.blocks.1.cross_attn.o_proj": (6, 4)}
    source = lora(shapes, "diffusion_model.", alpha=None)
    expected = families.loras._convert_non_diffusers_anima_lora_to_diffusers(dict(source))
    families.assert_same_updates(lorafold.convert(source, to="diffusers").tensors, expected)
    families.assert_same_updates(lorafold.convert(expected, to="comfy").tensors, source)


def test_a_tensor_whose_shape_differs_between_layouts_is_refused():
    source = lora({"blocks.0.attn.wq": (8, 8)}, "diffusion_model.")
    source["diffusion_model.blocks.0.mod.lin.diff"] = plain.noise(48)
    assert "diffusion_model.blocks.0.mod.lin.diff" in lorafold.convert(source, to="comfy").tensors
    with pytest.raises(lorafold.LorafoldError, match=r"calls blocks\.0\.mod\.lin of.*--skip"):
        lorafold.convert(source, to="diffusers")
