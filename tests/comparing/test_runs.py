"""A trainer's run folder stands for its checkpoints, in the order of their steps."""

import os

import pytest
import torch
from safetensors.torch import save_file

import lorafold
from lorafold.comparing.runs import checkpoints_in
from tests.support import plain, single_files

PEFT = "adapter_model.safetensors"
LIT = "lit_model.pth.lora"
# The files of a run, and the checkpoints that it stands for.
RUNS = {
    "transformers": (
        f"checkpoint-1000/{PEFT} checkpoint-500/{PEFT} checkpoint-500/optimizer.pt {PEFT} runs/x",
        "checkpoint-500 checkpoint-1000 .",
    ),
    "kohya by epochs": (
        "a.safetensors a-000010.safetensors a-000002.safetensors a-000002-state/model.safetensors",
        "a-000002.safetensors a-000010.safetensors a.safetensors",
    ),
    "kohya by steps": (
        "a-step00001000.safetensors a-step00000500.safetensors",
        "a-step00000500.safetensors a-step00001000.safetensors",
    ),
    "ai-toolkit": (
        "a_v1.safetensors a_v1_000000250.safetensors optimizer.pt config.yaml samples/1.jpg",
        "a_v1_000000250.safetensors a_v1.safetensors",
    ),
    "mlx-lm": (
        "adapters.safetensors 0000100_adapters.safetensors adapter_config.json",
        "0000100_adapters.safetensors adapters.safetensors",
    ),
    "litgpt": (f"final/{LIT} step-000200/{LIT} logs/x", "step-000200 final"),
    "torchtune": (
        f"epoch_10/{PEFT} epoch_2/adapter_model/{PEFT} recipe_state/recipe_state.pt",
        "epoch_2/adapter_model epoch_10",
    ),
    "older torchtune": (
        "adapter_1.pt adapter_0.pt adapter_model.bin hf_model_0001_0.pt recipe_state.pt",
        "adapter_0.pt adapter_1.pt",
    ),
    "one adapter": (f"{PEFT} optimizer.pt", ""),
    "shards": ("model-00001-of-000002.safetensors model-00002-of-000002.safetensors", ""),
}


def touch(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize(("files", "expected"), RUNS.values(), ids=RUNS)
def test_checkpoints_come_in_step_order(files, expected, tmp_path):
    touch(tmp_path, files)
    found = [os.path.relpath(path, tmp_path) for path, _ in checkpoints_in(tmp_path)]
    assert found == [os.path.normpath(name) for name in expected.split()]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ("a-000001.safetensors b-000001.safetensors", r"several runs \(a, b\)"),
        (f"epoch_1/{PEFT} step_5/{PEFT}", "in two ways"),
    ],
)
def test_an_order_is_never_guessed(files, words, tmp_path):
    touch(tmp_path, files)
    with pytest.raises(lorafold.LorafoldError, match=words):
        checkpoints_in(tmp_path)


def test_kohyas_epochs_and_steps_are_ordered_by_their_headers(tmp_path):
    for name, step in (("a-step00000100", 100), ("a-000001", 150), ("a-step00000200", 200)):
        save_file(single_files.adapter(), tmp_path / f"{name}.safetensors", {"ss_steps": str(step)})
    assert [own.step for own in lorafold.compare(tmp_path).inputs] == [100, 150, 200]


def test_each_checkpoint_is_set_against_the_one_before(job, tmp_path):
    for step in (0, 5, 10):
        pairs = {name: (up * step, down) for name, (up, down) in job.pairs.items()}
        plain.save_peft(tmp_path / f"run/checkpoint-{step}", pairs)
    report = lorafold.compare([job.adapter, (tmp_path / "run", 0.5)])
    assert [(own.step, own.against) for own in report.inputs] == [
        (None, None),
        (0, 0),
        (5, 1),
        (10, 2),
    ]
    norms = torch.tensor(report.overall.norms)
    assert (norms / norms[0]).tolist() == pytest.approx([1, 0, 2.5, 5])
    assert report.overall.cosine[1] == report.overall.distance[1] == (None,) * 4
