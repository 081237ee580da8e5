"""`inspect` with `each=True`."""

import json
import random
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import lorafold
from lorafold.operations.each import duplicates, survey
from tests.support import manifests, plain, single_files
from tests.support.libraries import save_kohya


def by_name(folder, field, **options):
    report = lorafold.inspect(folder, each=True, **options)
    return {item.name: getattr(item, field) for item in report.items}


def assert_rows_agree_with_inspect(folder):
    for item in lorafold.inspect(folder, each=True).items:
        alone = lorafold.inspect(item.source)
        assert item.ranks == tuple(sorted({module.rank for module in alone.modules} - {None}))
        for field in ("family", "dialect", "size_bytes", "trained_on"):
            assert getattr(item, field) == getattr(alone, field), item.name


def test_a_row_says_what_inspect_says_of_that_adapter(tmp_path):
    pick = random.Random(0)
    for index in range(30):
        spelling = pick.choice(["kohya", "diffusers", "comfy", "xlabs"])
        dtype, rank = pick.choice([torch.float16, torch.float32]), pick.randint(1, 4)
        tensors = single_files.adapter(spelling, single_files.SHAPES[:2], rank, dtype=dtype)
        notes = {"ss_base_model_version": pick.choice(["flux1", "sdxl_base_v1-0"])}
        save_file(tensors, tmp_path / f"{index}.safetensors", pick.choice([None, notes]))
        pairs = plain.factors(["a"], rank=rank)
        plain.save_peft(tmp_path / str(index), pairs, base_model_name_or_path=pick.choice("xy"))
    assert_rows_agree_with_inspect(tmp_path)


@pytest.mark.reference
def test_published_adapters_are_listed_as_inspect_describes_them(shared):
    assert_rows_agree_with_inspect(shared / "real")


def test_a_known_layout_is_not_read_again_and_only_samples_of_values_are(tmp_path, monkeypatch):
    for index in range(20):
        save_kohya(
            tmp_path / f"{index}.safetensors", index, 4 + index % 2, metadata={"n": "x" * index}
        )
    opened, hashed = [], []
    read, hash_of = survey.open_adapter, duplicates.StoredValues.hash_of
    monkeypatch.setattr(survey, "open_adapter", lambda *a: opened.append(a) or read(*a))
    monkeypatch.setattr(
        duplicates.StoredValues, "hash_of", lambda *a: hashed.append(a) or hash_of(*a)
    )
    assert set(by_name(tmp_path, "ranks").values()) == {(4,), (5,)}
    assert (len(opened), len(hashed)) == (1, 20)


@pytest.mark.parametrize("cut", [slice(-1), slice(40), slice(0)])
def test_a_cut_copy_of_a_known_layout_fails_by_name(tmp_path, cut):
    save_kohya(whole := tmp_path / "a.safetensors")
    (tmp_path / "b.safetensors").write_bytes(whole.read_bytes()[cut])
    problems = by_name(tmp_path, "problem")
    assert problems["a.safetensors"] is None and "b.safetensors" in problems["b.safetensors"]


def test_duplicates_have_equal_tensors_whatever_their_names_headers_and_containers(tmp_path):
    save_kohya(tmp_path / "a.safetensors")
    save_kohya(tmp_path / "b.safetensors", metadata={"ss_output_name": "renamed"})
    save_kohya(tmp_path / "c.pt")
    (tmp_path / "d.safetensors").symlink_to("b.safetensors")
    save_kohya(tmp_path / "other-alpha.safetensors", alpha=4.0)
    save_kohya(tmp_path / "other-values.safetensors", seed=1)
    found = {name: first for name, first in by_name(tmp_path, "duplicate_of").items() if first}
    assert found == dict.fromkeys(["b.safetensors", "c.pt", "d.safetensors"], "a.safetensors")


def test_one_differing_byte_anywhere_is_no_duplicate(tmp_path):
    shapes = {"lora_unet_a.lora_down.weight": (64, 3000), "lora_unet_a.lora_up.weight": (9000, 64)}
    data = manifests.hollow(tmp_path / "0.safetensors", shapes).read_bytes()
    for index, place in enumerate(random.Random(0).sample(range(1000, len(data)), 8), 1):
        (tmp_path / f"{index}.safetensors").write_bytes(data[:place] + b"\1" + data[place + 1 :])
    (tmp_path / "copy.safetensors").write_bytes(data)
    found = by_name(tmp_path, "duplicate_of")
    assert [name for name in found if found[name]] == ["copy.safetensors"]


def test_peft_folders_with_another_alpha_are_no_duplicates(tmp_path):
    shutil.copytree(plain.save_peft(tmp_path / "a", plain.factors(["x"])), tmp_path / "b")
    plain.save_peft(tmp_path / "c", plain.factors(["x"]), lora_alpha=9)
    assert by_name(tmp_path, "duplicate_of") == {"a": None, "b": "a", "c": None}


TAGS = json.dumps({"1_a": {"ink": 9, "sky": 2, " cat": 3, "dog": 1}, "2_b": {"cat": 8}})


@pytest.mark.parametrize(
    ("metadata", "notes", "expected"),
    [
        ({"modelspec.trigger_phrase": "ink, wash", "ss_tag_frequency": TAGS}, {}, ("ink", "wash")),
        ({"trainedWords": '["a b", "c"]'}, {}, ("a b", "c")),
        ({"ss_tag_frequency": TAGS, "instance_prompt": "None"}, {}, ("cat", "ink", "sky")),
        ({"ss_tag_frequency": TAGS}, {"a.json": '{"activation text": "zwx"}'}, ("zwx",)),
        (None, {"a.civitai.info": '{"trainedWords": ["x, y", "x"]}'}, ("x", "y")),
        (None, {"a.md": "---\ninstance_prompt: 'a sks dog'\n---"}, ("a sks dog",)),
        ({"ss_tag_frequency": '{"a": [1]}'}, {"a.json": "{cut"}, ()),
    ],
)
def test_trigger_words_come_from_the_header_or_the_notes(tmp_path, metadata, notes, expected):
    save_kohya(tmp_path / "a.safetensors", metadata=metadata)
    for name, text in notes.items():
        (tmp_path / name).write_text(text)
    assert by_name(tmp_path, "trigger_words") == {"a.safetensors": expected}


def test_a_base_shows_which_adapters_fit(job, tmp_path):
    plain.save_peft(tmp_path / "other", plain.factors(["no.such.layer"]))
    details = by_name(tmp_path, "details", base=job.base)
    assert [details[name]["fit"]["fits"] for name in ("adapter", "other")] == [True, False]


@pytest.mark.slow
def test_torch_is_not_imported(tmp_path):
    for name in ("a.safetensors", "copy.safetensors", "b.pt"):
        save_kohya(tmp_path / name)
    plain.save_peft(tmp_path / "peft", plain.factors(["a"]))
    plain.save_model(tmp_path / "base", plain.base_tensors())
    command = [sys.executable, "-X", "importtime", "-m", "lorafold", "inspect", tmp_path, "--each"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "4 adapters" in done.stdout and "duplicate of a.safetensors" in done.stdout
    assert " lorafold.cli\n" in done.stderr and " torch\n" not in done.stderr


def test_inspect_shows_the_recipe_of_one_file(tmp_path, cli):
    save_kohya(source := tmp_path / "a.safetensors")
    lorafold.resize(source, small := tmp_path / "b.safetensors", rank=2)
    assert lorafold.inspect(source).recipe is None
    assert json.loads(cli("inspect", small, "--json").out)["recipe"]["options"] == {"rank": 2}
    printed = cli("inspect", small).out
    assert "lorafold resize a.safetensors --rank 2" in printed and "lorafold.recipe" not in printed
