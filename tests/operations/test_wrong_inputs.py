"""An adapter where a model belongs, or the reverse, is called that on every command."""

import json

import pytest
import torch
from safetensors.torch import save_file

import lorafold
from tests.support import plain


@pytest.fixture
def inputs(job, tmp_path, monkeypatch):
    """Beside `base` and `adapter`: a trainer's checkpoints, a single file and a pipeline."""
    monkeypatch.chdir(tmp_path)
    for step in (100, 200):
        folder = tmp_path / f"checkpoint-{step}"
        plain.save_peft(folder, job.pairs, base_model_name_or_path="base")
        for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
            torch.save({"step": step}, folder / name)
    factors = {"p.lora_up.weight": plain.noise(6, 2), "p.lora_down.weight": plain.noise(2, 5)}
    save_file(factors, "style.safetensors")
    plain.save_model(tmp_path / "pipeline/unet", job.tensors)
    (tmp_path / "pipeline/model_index.json").write_text(json.dumps({"unet": ["diffusers", "X"]}))


@pytest.mark.one_case_in(4)
@pytest.mark.parametrize("given", ["checkpoint-100", "checkpoint-200", "style.safetensors"])
@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("merge {} adapter -o out", "the base comes first"),
        ("merge base adapter --like {} -o out", "--like takes"),
        ("verify base {} adapter", "the base comes first"),
        ("verify {} base adapter", "the merged model first"),
        ("verify {} base", "the merged model first"),
        ("extract base {} --rank 2 -o out", "lorafold resize"),
        ("extract {} base --rank 2 -o out", "lorafold resize"),
        ("shrink {} --mlp 4 -o out", "lorafold resize"),
        ("inspect adapter --base {}", "--base takes"),
        ("resize adapter --rank 1 --base {} -o out", "--base takes"),
        ("convert adapter --to peft --base {} -o out", "--base takes"),
        ("combine adapter adapter --base {} -o out", "--base takes"),
        ("compare adapter adapter:2 --base {}", "--base takes"),
        ("compare base base --base {}", "--base takes"),
    ],
)
def test_an_adapter_in_the_place_of_a_model_is_named(inputs, job, cli, line, remedy, given):
    done = cli(*line.format(given).split())
    message = " ".join(done.err.split())
    assert done.status == 1 and not job.out.exists()
    assert f"{given} is an adapter" in message and remedy in message


def test_two_checkpoints_with_no_base_are_told_their_base_and_combine(inputs):
    with pytest.raises(lorafold.LorafoldError, match=r"adapter for base, not.*lorafold combine"):
        lorafold.merge("checkpoint-100", "checkpoint-200")


@pytest.mark.parametrize("given", ["base", "pipeline"])
@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("merge adapter {} -o out", "the base comes first"),
        ("merge base {} -o out", "lorafold extract"),
        ("merge {} -o out", "give a base and then at least one adapter"),
        ("verify base adapter {}", "the base comes first"),
        ("resize {} --rank 1 -o out", "lorafold extract"),
        ("convert {} --to peft -o out", "lorafold extract"),
        ("combine adapter {} -o out", "lorafold extract"),
    ],
)
def test_a_model_in_the_place_of_an_adapter_is_named(inputs, cli, line, remedy, given):
    message = " ".join(cli(*line.format(given).split()).err.split())
    assert f"{given} is " in message and "not an adapter" in message and remedy in message


def test_a_model_with_factors_of_its_own_is_still_a_base(job):
    own = {"layers.0.proj.lora_A": plain.noise(2, 10), "layers.0.proj.lora_B": plain.noise(12, 2)}
    plain.assert_same(lorafold.merge(job.tensors | own, job.adapter).tensors, job.expected | own)
