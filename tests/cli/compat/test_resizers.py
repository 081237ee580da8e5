"""The flags of the scripts that resize adapters."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import lorafold
from tests.support import plain
from tests.support.single_files import adapter, updates


def ranks(tensors):
    ending = ".lora_down.weight"
    return {k.removesuffix(ending): len(t) for k, t in tensors.items() if k.endswith(ending)}


@pytest.mark.parametrize(
    ("flags", "method"),
    [([], "gaussian"), (["--use_sparse=False"], "gaussian"), (["--use_sparse"], "sparse")],
)
def test_low_rank_lora_projects(cli, tmp_path, flags, method):
    save_file(old := adapter("comfy"), tmp_path / "in.safetensors")
    source, out = ["--repo_id", tmp_path, "--filename=in.safetensors"], tmp_path / "o.safetensors"
    options = ["--new_rank", 2, "--new_lora_path", out, "--check_error=True", *flags]
    assert "SVD's" in cli("compat", "low-rank-lora", *source, *options).out
    plain.assert_same(load_file(out), lorafold.resize(old, rank=2, method=method).tensors, 0)


def test_kohya_resize_takes_one_more_than_a_rule_needs_and_saves_float32(cli, tmp_path):
    save_file(old := adapter(alpha=4.0, dtype=torch.float16), tmp_path / "in.safetensors")
    files = ["--model", tmp_path / "in.safetensors", "--save_to", tmp_path / "out.safetensors"]
    rule = ["--dynamic_method", "sv_fro", "--dynamic_param", "0.9"]
    assert cli("compat", "kohya-resize", *files, "--new_rank", 8, *rule).status == 0
    new, least = load_file(files[-1]), lorafold.resize(old, rule="sv_fro=0.9").tensors
    assert ranks(new) == {name: rank + 1 for name, rank in ranks(least).items()}
    assert {tensor.dtype for tensor in new.values()} == {torch.float32}
    assert cli("compat", "kohya-resize", *files, *rule[:2]).status == 2
    for flag in ("--new_rank", "--new_conv_rank"):
        assert f"{flag} is a whole number" in cli("compat", "kohya-resize", *files, flag, 0).err


def test_kohya_resize_takes_the_iterations_flag_and_warns_if_the_file_grows(cli, tmp_path):
    save_file(adapter(dtype=torch.float16), tmp_path / "in.safetensors")
    files = ["--model", tmp_path / "in.safetensors", "--save_to", tmp_path / "out.safetensors"]
    done = cli("compat", "kohya-resize", *files, "--new_rank", 8, "--svd_lowrank_niter", 2)
    assert done.status == 0
    assert "is larger than" in done.err
    done = cli("compat", "kohya-resize", *files, "--new_rank", 1, "--save_precision", "fp16")
    assert (done.status, done.err) == (0, "")


@pytest.mark.reference
def test_kohya_resize_gives_what_kohya_gave(cli, shared, tmp_path):
    folder, out = shared / "golden/kohya-resize", tmp_path / "out.safetensors"
    case = json.loads((folder / "case.json").read_text())
    for run in case["runs"]:
        flags = [f"--{name}={value}" for name, value in run["flags"].items()]
        cli("compat", "kohya-resize", "--model", folder / case["adapter"], "--save_to", out, *flags)
        new = load_file(out)
        assert ranks(new) == run["ranks"]
        assert {name: new[f"{name}.alpha"].item() for name in run["alphas"]} == run["alphas"]
        expected = updates(load_file(folder / run["expected"]))
        torch.testing.assert_close(updates(new), expected, **case["tolerance"])
