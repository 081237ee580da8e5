"""Every result says how it was made, in the same bytes each time, and without a local path."""

import json
import shlex
import shutil

import gguf
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import lorafold
from lorafold.operations.recording import provenance_of
from lorafold.publishing.provenance import Provenance
from lorafold.publishing.stamps import read_provenance
from lorafold.storage.hub import HubAccess
from lorafold.storage.opening import open_checkpoint
from tests.support import commands, plain, quantised, single_files

KEY, COMMIT = "lorafold.recipe", "c0ffee" * 6 + "abcd"


def stored(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()[KEY])


def recipe(path):
    return read_provenance(open_checkpoint(path, HubAccess()))


def test_a_merged_file_names_its_inputs_and_the_options_that_decide_it(job, tmp_path):
    out = tmp_path / "out.safetensors"
    lorafold.merge(job.base, (job.adapter, 0.5), out, dtype=torch.float16, seed=0, workers=1)
    found = stored(out)
    assert len(found["inputs"][1].pop("fingerprint")) == 16
    assert found == {
        "version": 1,
        "command": "merge",
        "inputs": [
            {"role": "base", "name": "base"},
            {"role": "adapter", "name": "adapter", "strength": 0.5},
        ],
        "options": {"dtype": "float16"},
    }


def test_every_command_records_itself_without_a_path(clean_run, tmp_path):
    inputs, _ = clean_run
    commands.run_all(inputs, tmp_path)
    names = ["merged", "lit.safetensors", "small", "extracted", "both", "adapter.gguf", "narrow"]
    found = [recipe(tmp_path / name).command for name in names]
    assert found == ["merge", "merge", "resize", "extract", "combine", "convert", "shrink"]
    (tmp_path / "extracted/adapter_config.json").unlink()  # loaders find the base by its path
    for data in filter(None, plain.listing(tmp_path).values()):
        assert inputs.name.encode() not in data and tmp_path.name.encode() not in data


def test_the_bytes_do_not_depend_on_places_spellings_or_how_the_work_ran(
    job, tmp_path, monkeypatch
):
    lorafold.merge(job.base, [(job.adapter, 0.5)], job.out, strength="1..2", dtype=torch.bfloat16)
    for folder in (job.base, job.adapter):
        shutil.copytree(folder, tmp_path / "elsewhere" / folder.name)
    monkeypatch.chdir(tmp_path / "elsewhere/base")
    options = {"strength": "0:1,1:2.0", "dtype": "bf16", "resume": True, "workers": 1}
    lorafold.merge(".", iter(["../adapter/:.50"]), tmp_path / "again", **options)
    assert plain.listing(tmp_path / "again") == plain.listing(job.out)


def test_the_command_in_the_card_makes_the_same_result(job, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(job.adapter, "it's mine")
    adapters = [(job.adapter, "0:1,0.5:2,1:0", 7), ("it's mine", -0.25)]
    options = {"skip": [r"layers\.1", "x y"], "block_weights": [1, 2, 3], "fan_in_fan_out": False}
    lorafold.merge(job.base, adapters, job.out, max_shard_size="2kB", **options)
    (line,) = (x for x in (job.out / "README.md").read_text().splitlines() if "-o OUT" in x)
    assert cli(*shlex.split(line)[1:]).status == 0
    assert plain.listing(tmp_path / "OUT") == plain.listing(job.out)


def test_a_base_that_the_adapter_names_is_recorded_as_if_it_were_given(job, tmp_path):
    named = plain.save_peft(tmp_path / "a", job.pairs, base_model_name_or_path=str(job.base))
    lorafold.merge(named, output=job.out)
    lorafold.merge(job.base, named, tmp_path / "given")
    assert plain.listing(job.out) == plain.listing(tmp_path / "given")


def test_a_path_into_the_hubs_cache_counts_as_its_repository(job, tmp_path):
    cached = shutil.copytree(job.base, tmp_path / f"models--org--toy/snapshots/{COMMIT}")
    lorafold.merge(cached, job.adapter, job.out)
    base = stored(job.out / "model.safetensors")["inputs"][0]
    assert base == {"role": "base", "repo": "org/toy", "commit": COMMIT}


def test_a_gguf_file_has_one_recipe_which_is_the_latest(job, tmp_path):
    tensors = {name: t for name, t in job.tensors.items() if t.is_floating_point()}
    base = quantised.write(tmp_path / "base.gguf", tensors, "flux")
    lorafold.merge(base, job.adapter, first := tmp_path / "first.gguf")
    lorafold.merge(first, job.adapter, second := tmp_path / "second.gguf")
    found = json.loads(gguf.GGUFReader(second).fields[KEY].contents())
    assert found["inputs"][0] == {"role": "base", "name": "first.gguf"}


def test_a_folder_of_torch_archives_has_the_recipe_in_its_card(job):
    torch.save(load_file(job.base / "model.safetensors"), job.base / "pytorch_model.bin")
    (job.base / "model.safetensors").unlink()
    lorafold.merge(job.base, job.adapter, job.out)
    assert recipe(job.out).text == "lorafold merge base adapter"


def test_the_recipe_counts_toward_a_size_limit(tmp_path):
    save_file(single_files.adapter(), source := tmp_path / "in.safetensors")
    limit = source.stat().st_size // 2
    report = lorafold.resize(source, out := tmp_path / "out.safetensors", max_size=limit)
    assert out.stat().st_size == report.size_bytes <= limit
    assert stored(out)["options"] == {"max_size": limit}


def test_a_call_can_be_told_from_another_without_being_made(job, tmp_path):
    lorafold.resize(job.adapter, job.out, rank=2)
    assert provenance_of(lorafold.resize, job.adapter, rank=2, force=True) == recipe(job.out)
    assert provenance_of(lorafold.resize, job.adapter, rank=1) != recipe(job.out)
    other = plain.save_peft(tmp_path / "b/adapter", plain.factors(plain.projections(), seed=1))
    assert provenance_of(lorafold.resize, other, rank=2) != recipe(job.out)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"version": 2}', "newer"),
        ("{", "damaged"),
        ('{"version": 1, "command": "merge", "inputs": [3], "options": {}}', "damaged"),
    ],
)
def test_a_recipe_that_cannot_be_read_says_why(text, problem):
    assert problem in Provenance.from_json(text).problem
