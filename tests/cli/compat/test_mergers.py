"""The flags and defaults of the scripts that merge."""

from pathlib import Path

import pytest
import torch

from tests.support import native, plain
from tests.support.native import MMPRETRAIN_CONFIG, saved

RWKV = ["compat", "rwkv-merge", "--base_model=base.pth", "--lora_load=lora.pth", "--save=out.pth"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("flags", "alphas"),
    [
        ("", [3] * 6),
        ("--lora_schedule linear --lora_beta 13", [3, 5, 7, 9, 11, 13]),
        ("--lora_schedule poly --lora_strategy 0.6:9,0.2:1", [1, 1, 5, 9, 9, 9]),
    ],
)
@pytest.mark.slow_except("-alphas0")
def test_rwkv_alpha_defaults_to_the_rank_and_varies_by_tensor(cli, flags, alphas):
    base, pairs = native.rwkv()
    saved(Path("base.pth"), base)
    saved(Path("lora.pth"), native.with_loralib_keys(pairs))
    done = cli(*RWKV, *flags.split(), "--plot")
    scales = {name: alpha / 3 for name, alpha in zip(pairs, alphas, strict=True)}
    plain.assert_same(torch.load("out.pth"), plain.merged(base, pairs, scales.get))
    assert ("alpha is the rank, 3" in done.err) == ("poly" not in flags)
    assert "--depth-by" not in done.err and "--alpha" not in done.out
    assert Path("out.pth.png").read_bytes().startswith(b"\x89PNG")


def test_an_rwkv_polyline_needs_its_points(cli):
    assert cli(*RWKV, "--lora_schedule", "poly").status == 2


def test_lit_llama_has_its_default_paths_alpha_and_type(cli):
    name = "transformer.h.0.attn.c_attn"
    adapter, blocks = native.fused(name, [8] * 3, [1, 0, 1], 8)
    base = {f"{name}.weight": torch.zeros(24, 8), "lm_head.weight": plain.noise(3, 8)}
    saved(Path("checkpoints/lit-llama/7B/lit-llama.pth"), base)
    saved(Path("out/lora/alpaca/lit-llama-lora-finetuned.pth"), adapter)
    assert "alpha is 16" in cli("compat", "lit-llama").err
    written = torch.load("out/lora/alpaca/lit-llama-lora-finetuned-lora-merged-weights.pth")
    expected = base | {f"{name}.weight": 8 * torch.cat(blocks)}
    torch.testing.assert_close(written, {key: t.bfloat16() for key, t in expected.items()})


def test_mmpretrain_finds_a_url_in_the_cache_of_torch(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))
    native.mmpretrain(tmp_path / "checkpoints")
    Path("c.py").write_text(MMPRETRAIN_CONFIG.replace("vit.pth", "https://example.invalid/vit.pth"))
    assert cli("compat", "mmpretrain", "c.py", "checkpoints/epoch.pth", "a/b/c.pth").status == 0
    assert "backbone.layers.0.qkv.weight" in torch.load("a/b/c.pth")["state_dict"]


@pytest.mark.parametrize(
    ("change", "output", "cause"),
    [
        (("vit.pth", ""), "out.pth", "no pretrained checkpoint"),
        (("rank=3", "rank=2"), "out.pth", "rank 2, but"),
        (("", ""), "out.pt", "must end in .pth"),
    ],
)
def test_mmpretrain_refuses_as_its_script_does(cli, tmp_path, change, output, cause):
    native.mmpretrain(tmp_path)
    Path("c.py").write_text(MMPRETRAIN_CONFIG.replace(*change))
    done = cli("compat", "mmpretrain", "c.py", "epoch.pth", output)
    assert done.status and cause in done.err and not Path(output).exists()
