"""Tiny cases whose results were made by each trainer's own merge."""

import json
import shutil
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.reference

NATIVE = {
    "rwkv": "const extras linear poly poly-perblock v7lora v7pissa",
    "litllama": "alpha default",
    "litgpt": "gqa gqa-all legacy-gqa legacy-qkv",
    "loralib": "conv embedding gpt2 merged",
    "mmpretrain": "resize targets vit",
}
CASES = [f"{family}-{name}" for family, names in NATIVE.items() for name in names.split()]


@pytest.fixture
def case(shared, tmp_path, monkeypatch, name):
    """In a copy of the case's folder, which becomes the working directory."""
    folder = shutil.copytree(
        shared / "golden" / name, tmp_path / name, copy_function=shutil.copyfile
    )
    folder.chmod(0o755)
    monkeypatch.chdir(folder)
    return json.loads(Path("case.json").read_text())


def assert_expected(case, output):
    actual, expected = (
        torch.load(path, weights_only=True) for path in (output, case["merge"]["expected"])
    )
    if "state_dict" in expected:
        assert actual.keys() == expected.keys()
        assert actual["meta"]["cfg"].startswith(expected["meta"]["cfg"])
        actual, expected = actual["state_dict"], expected["state_dict"]
    assert list(actual) == list(expected) or case["family"] == "litgpt"
    torch.testing.assert_close(dict(actual), dict(expected), atol=case["tolerance"]["atol"], rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_merge_gives_what_the_trainer_gave(cli, case):
    done = cli("merge", *case["merge"]["args"], "-o", "out.pth")
    assert done.status == 0, done.err
    assert_expected(case, "out.pth")


@pytest.mark.parametrize("name", CASES)
def test_an_adapter_resized_to_its_own_rank_merges_alike(cli, case):
    base, adapter, *options = case["merge"]["args"]
    facts = [option for option in options if not option.startswith(("--alpha", "--depth"))]
    small = "small/lit_model.pth.lora" if case["family"] == "litgpt" else "small/a.pth"
    output = "small" if case["family"] == "litgpt" else small
    settings = ["--rank=99", "--pad", "--dtype=float32", "--base", base]
    done = cli("resize", adapter, "-o", output, *settings, *facts)
    assert done.status == 0, done.err
    options = ["--alpha=4" if option.startswith("--initial") else option for option in options]
    assert cli("merge", base, small, *options, "-o", "out.pth").status == 0
    assert_expected(case, "out.pth")


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("rwkv-")][:5])
def test_the_rwkv_script(cli, case):
    flags = case["producer"].get("merge_args", "--lora_alpha 10").split()
    files = ["--base_model", "base.pth", "--lora_load", "adapter.pth", "--save", "out.pth"]
    assert cli("compat", "rwkv-merge", *files, *flags).status == 0
    assert_expected(case, "out.pth")


@pytest.mark.parametrize("name", ["litllama-default"])
def test_the_lit_llama_script(cli, case):
    cli("compat", "lit-llama", "--lora_path", "adapter.pth", "--checkpoint_path", "base.pth")
    assert_expected(case, "adapter-lora-merged-weights.pth")


@pytest.mark.parametrize("name", CASES[-3:])
def test_the_mmpretrain_script(cli, case):
    assert cli("compat", "mmpretrain", "configs/lora.py", "epoch_1.pth", "a/b.pth").status == 0
    assert_expected(case, "a/b.pth")
