"""Configs and headers tell a family from the models that have the same blocks."""

import json

import pytest
from safetensors.torch import save_file

import lorafold
from lorafold.architectures.core.declarations import Declarations
from tests.support import denoisers, families
from tests.support.families import ONE, ONE_EACH, chosen, lora, skeleton, skeleton_of, updates

BLOCKS = r"blocks\.0\.(attentions\.0\.transformer_blocks\.0\.)?(attn|ff)"


def peft_folder(folder, shapes, **config):
    folder.mkdir()
    save_file(lora(shapes, "base_model.model.", alpha=None), folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": families.RANK, "lora_alpha": 3} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def modules(report):
    return {name.partition(".")[2] for name in updates(report.tensors, probed=True)}


@pytest.mark.one_case_in(5)
@pytest.mark.parametrize("evidence", ["class", "repository"])
@pytest.mark.parametrize(
    ("model", "config", "repository", "title"),
    [
        ("LongCatImageTransformer2DModel", ONE_EACH, "a/LongCat-Image-Dev", "LongCatImage"),
        ("BriaTransformer2DModel", ONE_EACH, "briaai/BRIA-3.2", "Bria"),
        ("MotifVideoTransformer3DModel", ONE_EACH, "a/Motif-Video-2B", "MotifVideo"),
        ("HeliosTransformer3DModel", ONE, "models/Helios-Base/transformer/", "Helios"),
        ("DiTTransformer2DModel", ONE, "facebook/DiT-XL-2-256", "DiT"),
        ("FluxControlNetModel", ONE_EACH, "a/FLUX.1-dev-Controlnet-Canny", "FluxControlNet"),
        ("ControlNetModel", {}, "lllyasviel/sd-controlnet-canny", "ControlNet"),
    ],
)
def test_a_twin_that_its_config_names_keeps_its_names(
    model, config, repository, title, evidence, tmp_path
):
    shapes = chosen(skeleton(model, **config)[1], BLOCKS)
    said = {"auto_mapping": {"base_model_class": model}}
    said = said if evidence == "class" else {"base_model_name_or_path": repository}
    folder = peft_folder(tmp_path / "lora", shapes, **said)
    report = lorafold.convert(folder, to="comfy")
    assert modules(report) == shapes.keys()
    assert any("does not know the model family" in warning for warning in report.warnings)
    assert lorafold.inspect(folder).families == (title,)


@pytest.mark.parametrize(
    ("version", "expected"),
    [("flux1", "single_blocks.0.linear1"), ("auraflow", "single_layers.0.attn.w1q")],
)
def test_a_header_settles_what_the_names_leave_open(version, expected, tmp_path):
    source = lora({"single_transformer_blocks.0.attn.to_q": (3072, 3072)})
    save_file(source, path := tmp_path / "a.safetensors", {"ss_base_model_version": version})
    assert modules(lorafold.convert(path, to="comfy")) == {expected}


@pytest.mark.parametrize("version", ["sd_1.5", "flux2", "helios", "bria"])
def test_a_header_that_the_layers_contradict_is_ignored(version, tmp_path):
    source = lora(chosen(skeleton_of("FLUX")[1], "time_text_embed|context_embedder|proj_mlp"))
    save_file(source, path := tmp_path / "a.safetensors", {"ss_base_model_version": version})
    assert lorafold.inspect(path).family == "FLUX"


@pytest.mark.parametrize(
    ("notes", "expected"),
    [
        (["black-forest-labs/FLUX.2-klein"], "FLUX.2"),
        (["flux-1-dev/lora", "networks.lora_flux"], "FLUX"),
        (["flux_2000_steps"], "FLUX"),
        (["/home/bria/models--a--FLUX.1-dev/snapshots/" + "0" * 40], "FLUX"),
        (["cumbria-edit"], None),
        (["flux1", "bria"], None),
    ],
)
def test_a_note_names_a_model_only_in_words_of_its_own(notes, expected):
    assert Declarations(None, tuple(notes)).mentioned(["FLUX", "FLUX.2", "Bria", "DiT"]) == expected


@pytest.mark.parametrize(
    ("model", "twin", "title"),
    [
        ("DiTTransformer2DModel", "PixArtTransformer2DModel", "DiT"),
        ("ControlNetModel", "UNet2DConditionModel", "ControlNet"),
    ],
)
def test_a_warning_says_when_the_choice_of_layers_suits_a_twin_better(model, twin, title):
    def warnings(name):
        shapes = chosen(skeleton(name)[1], r"(^[^.]+\.0|^mid_block|^up_blocks\.1)\..*to_[qv]$")
        return " ".join(lorafold.convert(lora(shapes), to="comfy").warnings)

    assert f"layers that {title} " in warnings(model)
    assert not warnings(twin)


@pytest.mark.parametrize("is_whole", [True, False])
def test_audioldm2_is_told_from_stable_diffusion_by_its_longer_levels(is_whole):
    model = denoisers.build("AudioLDM2UNet2DConditionModel")
    shapes = {name: layer.weight.shape for name, layer in denoisers.layers(model).items()}
    source, base = lora(shapes := chosen(shapes, "to_q"), "unet."), model.state_dict()
    assert modules(lorafold.convert(source, to="comfy", base=base if is_whole else None)) == {
        *shapes
    }
