"""`inspect` names the family and the layout, and does not choose between families that fit."""

import json

import gguf
import pytest
from safetensors.torch import save_file

import lorafold
from tests.support import denoisers, families, manifests, plain
from tests.support.families import FAMILIES, ONE, chosen, lora, skeleton, skeleton_of

ONE_LAYOUT = ("Qwen-Image", "HiDream", "FramePack")


def named(source):
    report = lorafold.inspect(source)
    return report.family, report.layout


@pytest.mark.one_case_in(12)
@pytest.mark.parametrize("title", FAMILIES)
def test_an_adapter_is_named_in_both_layouts(title):
    source = lora(skeleton_of(title)[1])
    kohya = lorafold.convert(source, to="kohya").tensors
    layouts = ("shared", "shared") if title in ONE_LAYOUT else ("diffusers", "original")
    assert (named(source), named(kohya)) == ((title, layouts[0]), (title, layouts[1]))


def test_families_that_fit_equally_are_all_listed(cli, tmp_path):
    source = lora({"single_transformer_blocks.0.attn.to_q": (3072, 3072)})
    save_file(source, path := tmp_path / "lora.safetensors")
    printed = json.loads(cli("inspect", path, "--json").out)
    assert {"FLUX", "FLUX.3", "AuraFlow"} <= {*printed["families"]}
    assert "LongCatImage" in printed["lookalikes"]
    assert printed["family"] == " or ".join(printed["families"])
    assert all(word in cli("inspect", path).out for word in ("FLUX or ", "AuraFlow", "diffusers"))


def test_names_of_both_layouts_are_called_mixed():
    names = ("blocks.0.self_attn.q", "blocks.1.attn1.to_q")
    assert named(lora(dict.fromkeys(names, (1536, 1536)))) == ("Wan", "mixed")


def test_a_model_with_no_table_is_named_by_its_layers():
    assert named(lora(skeleton("MochiTransformer3DModel", num_layers=2)[1])) == (
        "Mochi",
        "diffusers",
    )
    attention = chosen(skeleton("CogVideoXTransformer3DModel", **ONE)[1], "attn1")
    assert "CogVideoX" in lorafold.inspect(lora(attention)).families


@pytest.mark.parametrize(
    ("name", "title"),
    [("AllegroTransformer3DModel", "Allegro"), ("PixArtTransformer2DModel", "PixArt")],
)
def test_a_folder_and_a_pipeline_are_named_by_their_config(name, title, tmp_path):
    denoisers.build(name).save_pretrained(tmp_path / "transformer")
    (tmp_path / "model_index.json").write_text(json.dumps({"transformer": []}))
    assert named(tmp_path) == named(tmp_path / "transformer") == (title, "diffusers")
    assert lorafold.inspect(tmp_path).architecture == name


@pytest.mark.parametrize(
    ("architecture", "shapes", "expected"),
    [
        ("flux", {"single_blocks.0.linear1": (72, 8)}, ("FLUX.2", "original")),
        ("wan", {"blocks.0.self_attn.q": (8, 8)}, ("Wan", "original")),
        ("qwen2", {"blk.0.attn_q": (8, 8)}, ("qwen2", "llama.cpp")),
        ("novel", {"stages.0.mix": (8, 8)}, ("novel", None)),
    ],
)
def test_a_gguf_file_is_named(architecture, shapes, expected, tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "model.gguf", architecture)
    for name, tensor in families.weights(shapes).items():
        writer.add_tensor(f"{name}.weight", tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert named(path) == expected


def test_a_language_model_is_named_by_its_config_and_so_is_its_adapter(job, tmp_path):
    (job.base / "config.json").write_text(json.dumps({"model_type": "qwen3"}))
    assert named(job.base) == ("qwen3", "transformers")
    assert named(job.adapter)[0] is None
    mapping = {"base_model_class": "Qwen3Model", "parent_library": "transformers"}
    folder = plain.save_peft(tmp_path / "a", job.pairs, auto_mapping=mapping, task_type="SEQ_CLS")
    assert named(folder) == ("Qwen3Model", "transformers")
    assert lorafold.inspect(folder).task == "SEQ_CLS"


@pytest.mark.one_case_in(5)
@pytest.mark.reference
@pytest.mark.parametrize(
    ("manifest", "expected"),
    [
        ("bases/flux1-dev-comfy-all-in-one", ("FLUX", "original")),
        ("bases/sdxl-diffusers", ("SDXL", "diffusers")),
        ("bases/sd15-ldm", ("SD1.5", "original")),
        ("adapters/sdxl-kohya", ("SDXL", "original")),
        ("adapters/sd15-kohya", ("SD1.5", "diffusers")),
        ("adapters/wan21-t2v-musubi", ("Wan", "original")),
    ],
)
def test_full_size_files_are_named(manifest, expected, shared, tmp_path):
    shapes = manifests.read(shared / "manifests" / f"{manifest}.json.gz")["tensors"]
    assert named(manifests.base(tmp_path, shapes)) == expected
