"""Tiny cases whose results were made by each trainer's own merge."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lorafold

pytestmark = pytest.mark.reference

NATIVE = {
    "rwkv": "const extras linear poly poly-perblock v7lora v7pissa",
    "litllama": "alpha default",
    "litgpt": "gqa gqa-all legacy-gqa legacy-qkv",
    "loralib": "conv embedding gpt2 merged",
    "mmpretrain": "resize targets vit",
}
CASES = [f"{family}-{name}" for family, names in NATIVE.items() for name in names.split()]
DIFFUSION = {
    "flux": "bfl-diffusers-lora bfl-dora-input bfl-kohya-lora bfl-xlabs-lora diffusers-kohya-lora "
    "diffusers-lora",
    "lycoris": "dora-input dora-output locon-tucker loha loha-tucker lokr lokr-dora-strength "
    "lokr-tucker",
    "sd15": "diffusers-kohya-locon ldm-kohya-locon",
    "sdxl": "sgm-kohya-lbw sgm-kohya-locon",
    "wan": "diffusers-comfy-diff",
}
DIFFUSION_CASES = [f"{kind}-{name}" for kind, names in DIFFUSION.items() for name in names.split()]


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


@pytest.mark.one_case_in(10)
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


@pytest.mark.one_case_in(4)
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


def assert_merges(cli, case, adapter=None, tolerance=1e-5):
    base, own, *options = case["merge"]["args"]
    expected = Path(case["merge"]["expected"])
    out = Path("out").with_suffix(expected.suffix)
    done = cli("merge", base, adapter or own, *options, "-o", out, "--force")
    assert done.status == 0, done.err
    for file in [expected] if expected.is_file() else expected.rglob("*.safetensors"):
        actual = load_file(out / file.relative_to(expected))
        torch.testing.assert_close(actual, load_file(file), atol=tolerance, rtol=1e-5)


@pytest.mark.parametrize("name", DIFFUSION_CASES)
def test_a_diffusion_merge_gives_what_upstream_gave(cli, case):
    assert_merges(cli, case)


@pytest.mark.slow_except(
    "flux-bfl-kohya-lora-*", "lycoris-loha-comfy", "wan-*-diffusers", "sd15-ldm-kohya-locon-peft"
)
@pytest.mark.parametrize("to", ["peft", "diffusers", "kohya", "comfy"])
@pytest.mark.parametrize("name", DIFFUSION_CASES)
def test_a_converted_adapter_merges_alike_or_is_refused_with_a_remedy(cli, case, name, to):
    base, adapter = case["merge"]["args"][:2]
    is_strict = to in ("peft", "diffusers")
    has_norms = name in ("wan-diffusers-comfy-diff", "lycoris-locon-tucker")
    if (has_norms and is_strict) or (name.startswith("sd") and to == "peft"):
        with pytest.raises(lorafold.LorafoldError, match=r"cannot hold.*; use --to"):
            lorafold.convert(adapter, to=to, base=base, rank=4)
        return
    options = {}
    if name == "flux-bfl-dora-input" or (is_strict and re.search("loha|lokr|dora-input", name)):
        with pytest.raises(lorafold.LorafoldError, match="pass --rank"):
            lorafold.convert(adapter, to=to, base=base)
        options = {"rank": 999}
    lorafold.convert(adapter, "with-base", to=to, base=base, **options)
    assert_merges(cli, case, "with-base")
    try:
        lorafold.convert(adapter, "alone", to=to, **options)
    except lorafold.LorafoldError as error:
        assert "--base" in str(error)
        assert "dora" in name or (name.startswith("lycoris") and to == "comfy"), error
    else:
        assert_merges(cli, case, "alone")


@pytest.mark.slow_except("lycoris-dora-input")
@pytest.mark.parametrize("name", [name for name in DIFFUSION_CASES if name.startswith("lycoris")])
def test_lycoris_resized_to_full_rank_merges_alike(cli, case):
    base, adapter = case["merge"]["args"][:2]
    assert lorafold.resize(adapter, "r.safetensors", rank=999, base=base).error < 1e-5
    assert_merges(cli, case, "r.safetensors")
    assert all(module.norm for module in lorafold.inspect(adapter, spectrum=True).modules)


@pytest.mark.one_case_in(10)
@pytest.mark.parametrize("name", CASES)
def test_a_native_adapter_converted_to_peft_merges_alike(cli, case, name):
    base, adapter, *options = case["merge"]["args"]
    options += ["--rank=99"] * (name == "loralib-conv")  # a grouped kernel has no thin factors
    done = cli("convert", adapter, "--to=peft", "-o", "peft", "--base", base, *options)
    assert done.status == 0, done.err
    if case["family"] == "mmpretrain":  # whose base gets its prefix only from the trainer's config
        lorafold.merge(base, adapter, "assembled.pth", strength=0)
        base = "assembled.pth"
    kept = [option for option in options if option.startswith("--dtype")]
    done = cli("merge", base, "peft", "-o", "out.pth", *kept)
    assert done.status == 0, done.err
    assert_expected(case, "out.pth")
