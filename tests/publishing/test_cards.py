"""A new model gets a card that the Hub's client reads, and an adapter keeps its own."""

import shutil

import pytest
from huggingface_hub import ModelCard
from safetensors.torch import save_file

import lorafold
from tests.support import plain, quantised

COMMIT = "a" * 40
BASE_CARD = """---
license: other
license_name: toy-1.0
license_link: LICENSE
base_model: org/grandparent
pipeline_tag: text-generation
model-index: [{name: toy, results: []}]
---
# The toy, which scores 99
"""
ADAPTER_CARD = f"""---
base_model: /home/ada/.cache/huggingface/hub/models--org--toy/snapshots/{COMMIT}
library_name: peft  # as trained
tags:
- base_model:adapter:/home/ada/toy
- lora
---
My adapter.
"""


def card(folder):
    return ModelCard.load(folder / "README.md")


def test_the_card_replaces_the_bases_and_keeps_its_licence(job, tmp_path):
    (job.base / "README.md").write_text(BASE_CARD)
    (job.base / "LICENSE").write_text("terms")
    base = shutil.copytree(job.base, tmp_path / f"models--org--toy/snapshots/{COMMIT}")
    lorafold.merge(base, (job.adapter, 0.7), job.out)
    assert card(job.out).data.to_dict() == {
        "base_model": "org/toy",
        "base_model_relation": "finetune",
        "license": "other",
        "license_name": "toy-1.0",
        "license_link": "LICENSE",
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["lorafold"],
    }
    text = card(job.out).text
    assert f"lorafold merge org/toy@{COMMIT} adapter:0.7" in text and "99" not in text
    assert (job.out / "LICENSE").read_text() == "terms"

    lorafold.merge(job.out, job.adapter, tmp_path / "twice")
    assert card(tmp_path / "twice").data.base_model == "org/toy"


@pytest.mark.parametrize(
    ("trained_on", "expected"),
    [("org/Base", "org/Base"), ("org/other", None), ("models/base", None), ("/a/base", None)],
)
def test_a_local_base_is_named_only_if_it_is_a_known_repository(job, trained_on, expected):
    (job.base / "README.md").write_text(BASE_CARD)
    named = plain.save_peft(job.out.with_name("a"), job.pairs, base_model_name_or_path=trained_on)
    lorafold.merge(job.base, named, job.out)
    assert card(job.out).data.base_model == expected


@pytest.mark.parametrize(
    ("data", "licence"),
    [
        (b"---\r\nlicense: mit\r\n---\r\ncaf\xe9", "mit"),
        ("---\nlicense: mit\n---\n".encode("utf-16"), "mit"),
        (b"---\ntags: [a\nlicense: mit\n---\n", "mit"),
        (b"---\nlicense: [mit, apache-2.0]\n---\n", ["mit", "apache-2.0"]),
        (b"---\nlicense: {a: 1}\n---\n", None),
        (b"license: mit", None),
        (b"", None),
    ],
)
def test_any_card_of_a_base_will_do(job, data, licence):
    (job.base / "readme.md").write_bytes(data)
    lorafold.merge(job.base, job.adapter, job.out)
    assert card(job.out).data.license == licence
    assert [path.name for path in job.out.glob("*.md")] == ["README.md"]


def test_a_gguf_base_gives_the_licence_in_its_header(job, tmp_path):
    tensors = {name: t for name, t in job.tensors.items() if t.is_floating_point()}
    base = tmp_path / "base.gguf"
    quantised.write(base, tensors, "flux", describe=lambda writer: writer.add_license("mit"))
    lorafold.merge(base, job.adapter, job.out)
    assert (card(job.out).data.license, card(job.out).data.library_name) == ("mit", "gguf")


def test_a_pipeline_has_one_card_at_its_top(job, tmp_path):
    (unet := tmp_path / "pipe/unet").mkdir(parents=True)
    save_file(job.tensors, unet / "diffusion_pytorch_model.safetensors")
    (unet.parent / "model_index.json").write_text('{"unet": ["diffusers", "Toy"]}')
    (unet.parent / "README.md").write_text("---\nlicense: openrail\n---\n")
    adapter = plain.save_peft(tmp_path / "a", plain.factors(["unet.layers.0.proj"]))
    lorafold.merge(unet.parent, adapter, job.out)
    assert list(job.out.rglob("*.md")) == [job.out / "README.md"]
    assert (card(job.out).data.license, card(job.out).data.library_name) == (
        "openrail",
        "diffusers",
    )


def test_a_name_is_not_read_as_markup(job):
    adapter = job.adapter.rename(job.adapter.with_name("a`--><b>\n```"))
    lorafold.merge(job.base, adapter, job.out)
    lines = card(job.out).text.splitlines()
    assert [line for line in lines if line.startswith("```")] == ["```sh", "```"]
    assert next(line for line in lines if "lorafold.recipe" in line).count("-->") == 1


def test_an_adapter_keeps_its_card_with_the_latest_recipe_and_no_path(job, tmp_path):
    (job.adapter / "README.md").write_text(ADAPTER_CARD)
    lorafold.resize(job.adapter, job.out, rank=2)
    lorafold.resize(job.out, twice := tmp_path / "twice", rank=1)
    expected = {"base_model": "org/toy", "library_name": "peft", "tags": ["lora"]}
    assert card(twice).data.to_dict() == expected
    text = (twice / "README.md").read_text()
    assert "My adapter." in text and "# as trained" in text and "/home" not in text
    assert text.count("## Recipe") == 1 and "lorafold resize out --rank 1" in text
