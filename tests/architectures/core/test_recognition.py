"""A family is told from its neighbours, and no other model goes through its table."""

import pytest

import lorafold
from lorafold.architectures.core.detection import DetectedLayout
from lorafold.errors import LorafoldError
from tests.support import families, plain
from tests.support.families import ONE, ONE_EACH, chosen, lora, skeleton, skeleton_of, updates

# diffusers' classes that share many names with a family, and have no table.
STRANGERS = {
    "AllegroTransformer3DModel": ONE,
    "BriaTransformer2DModel": ONE_EACH,
    "CogVideoXTransformer3DModel": ONE,
    "CogView4Transformer2DModel": ONE,
    "Cosmos3OmniTransformer": {},
    "FluxControlNetModel": ONE_EACH,
    "HunyuanDiT2DModel": {"num_layers": 2, "in_channels": 4, "patch_size": 2},
    "HunyuanImageTransformer2DModel": ONE_EACH,
    "HunyuanVideo15Transformer3DModel": ONE,
    "LongCatImageTransformer2DModel": ONE_EACH,
    "MochiTransformer3DModel": {"num_layers": 2},
    "MotifVideoTransformer3DModel": ONE_EACH,
    "OvisImageTransformer2DModel": ONE_EACH,
    "SanaTransformer2DModel": ONE,
    "WanAnimate2Transformer3DModel": ONE,
}


def modules(report):
    return set(updates(report.tensors, probed=True))


@pytest.mark.one_case_in(6)
@pytest.mark.parametrize("model", STRANGERS)
def test_a_model_with_no_table_keeps_its_names_with_a_warning(model):
    shapes, linears = skeleton(model, **STRANGERS[model])
    assert not DetectedLayout(shapes, is_whole=True).is_known
    linears = chosen(linears, r"^(?!.*(blocks|layers|refiner)\.[1-9])")  # first blocks only
    report = lorafold.convert(lora(linears), to="comfy")
    assert modules(report) == {f"diffusion_model.{name}" for name in linears}
    assert any("does not know the model family" in w and "--base" in w for w in report.warnings)


def test_a_unet_with_no_table_keeps_its_prefix():
    name = "down_blocks.0.motion_modules.0.transformer_blocks.0.attn1.to_q"
    for prefix in ("unet.", "diffusion_model."):
        converted = lorafold.convert(lora({name: (8, 6)}, prefix), to="diffusers")
        assert modules(converted) == {f"unet.{name}"}


@pytest.mark.parametrize("prefix", ["", "base_model.model."])
def test_a_vision_transformer_is_not_taken_for_pixart(prefix):
    source = lora({"blocks.0.attn.qkv": (3456, 1152)}, prefix)
    assert modules(lorafold.convert(source, to="peft")) == {"base_model.model.blocks.0.attn.qkv"}


@pytest.mark.parametrize("width", [16, 3072])
@pytest.mark.parametrize(
    ("layer", "rows", "columns", "expected"),
    [
        ("double_blocks.2.img_mlp.0", 4, 1, "transformer_blocks.2.ff.net.0.proj"),
        ("double_blocks.2.img_mlp.0", 6, 1, "transformer_blocks.2.ff.linear_in"),
        ("single_blocks.7.linear2", 1, 5, "single_transformer_blocks.7.proj_out"),
        ("single_blocks.7.linear2", 1, 4, "single_transformer_blocks.7.attn.to_out"),
        ("double_blocks.2.img_attn.proj", 1, 1, "transformer_blocks.2.attn.to_out.0"),
    ],
)
def test_proportions_tell_flux2_from_flux1(width, layer, rows, columns, expected):
    source = lora({layer: (rows * width, columns * width)}, "lora_unet_")
    assert modules(lorafold.convert(source, to="diffusers")) == {f"transformer.{expected}"}


@pytest.mark.parametrize(
    ("name", "width"),
    [
        ("single_transformer_blocks.0.attn.to_q", 3072),  # FLUX.1, FLUX.3 or AuraFlow
        ("layers.0.attention.to_out.0", 16),  # Z-Image or Ideogram 4
        ("transformer_blocks.0.attn1.to_q", 2048),  # LTX-Video or Cosmos 2
    ],
)
def test_families_that_disagree_are_not_chosen_between(name, width):
    source = lora({name: (width, width)})
    assert modules(lorafold.convert(source, to="diffusers")) == {f"transformer.{name}"}
    with pytest.raises(LorafoldError, match=r"could be those of .* or .*--base"):
        lorafold.convert(source, to="kohya")


def test_a_base_settles_what_the_adapter_leaves_open():
    shapes, linears = map(families.narrowed, skeleton_of("AuraFlow"))
    source = lora(chosen(linears, r"^single.*to_q$"))
    converted = lorafold.convert(source, to="comfy", base=families.weights(shapes))
    assert modules(converted) == {"diffusion_model.single_layers.0.attn.w1q"}


def test_ovis_is_told_from_flux_by_its_block_counts():
    def source(double, single):
        names = [f"transformer_blocks.{double}", f"single_transformer_blocks.{single}"]
        return lora({f"{name}.attn.to_q": (3072, 3072) for name in names})

    assert len(modules(lorafold.convert(source(18, 37), to="kohya"))) == 2
    with pytest.raises(LorafoldError, match="--base"):
        lorafold.convert(source(5, 26), to="kohya")


def test_a_module_that_the_table_lacks_does_not_cross_layouts():
    shapes = {"blocks.0.self_attn.q": (8, 8), "face_adapter.fuser_blocks.0.linear1_q": (8, 6)}
    source = lora(shapes, "diffusion_model.")
    with pytest.raises(LorafoldError, match=r"calls face_adapter.*--skip"):
        lorafold.convert(source, to="diffusers")
    converted = lorafold.convert(source, to="diffusers", skip="face_adapter")
    assert modules(converted) == {"transformer.blocks.0.attn1.to_q"}


def test_an_adapter_is_not_merged_into_a_family_that_has_the_same_names():
    def shapes(last_double, last_single):
        names = [f"double_blocks.{n}.img_attn.proj" for n in {0, 18, last_double}]
        names += [f"single_blocks.{n}.norm.key_norm" for n in {37, last_single}]
        return {name: (3072, 3072) if "attn" in name else (128,) for name in names}

    hollow = plain.noise(1).bfloat16()
    flux = families.as_differences(
        {f"{n}.weight": hollow.expand(s) for n, s in shapes(18, 37).items()}
    )
    video = {f"{name}.weight": hollow.expand(shape) for name, shape in shapes(19, 39).items()}
    with pytest.raises(LorafoldError, match="a FLUX adapter; the base is HunyuanVideo"):
        lorafold.merge(video, flux, dry_run=True)


def test_chroma_takes_the_blocks_of_a_flux_adapter():
    base = families.weights(families.narrowed(skeleton_of("Chroma")[0]))
    source = lora(chosen(families.narrowed(skeleton_of("FLUX")[1]), r"to_q$|\.norm\.linear$"))
    merged = lorafold.merge(base, source, allow_unmatched=True)
    assert sum(not tensor.equal(base[name]) for name, tensor in merged.tensors.items()) == 2
