"""Adapters that people trained and published, merged into their bases from the Hub."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from peft import PeftModel
from safetensors import safe_open

import lorafold
from tests.support import models

pytestmark = [pytest.mark.reference, pytest.mark.slow, pytest.mark.usefixtures("hub")]

CASES = [
    "bert-no-task-bin",
    "distilbert-emotion",
    "distilbert-head-lora",
    "flan-t5-small-compass",
    "gpt2-cls-bin",
    "gpt2-tigrinya",
    "minilm-search",
    "roberta-bias-all",
    "smollm2-tutor",
    "t5-small-summary",
    "vit-food",
    "whisper-base-dysarthric",
]


@pytest.fixture
def out(tmp_path):
    yield tmp_path / "out"
    shutil.rmtree(tmp_path)  # Together the outputs take gigabytes.


def base_file(case):
    return Path(hf_hub_download(case["base_model"], "model.safetensors"))


def by_arithmetic(case, folder, scratch):
    """The base with W + s·B·A formed in float64, for adapters that use the names on disk."""
    config = models.read_config(folder, "adapter_config.json")
    rank = math.sqrt(config["r"]) if config.get("use_rslora") else config["r"]
    shutil.copyfile(base_file(case), scratch / "model.safetensors")
    shutil.copyfile(hf_hub_download(case["base_model"], "config.json"), scratch / "config.json")
    labels = case["merged_config_needs"]["num_labels"]
    models.edit_config(scratch, drop=["id2label", "label2id"], num_labels=labels)

    def is_leftover(name):
        return ".original_module." in name or ".modules_to_save." in name

    tensors = models.read_tensors(scratch) | {
        name.removeprefix(models.PREFIX).replace(".base_layer", ""): tensor
        for name, tensor in models.read_tensors(folder).items()
        if ".lora_" not in name and not is_leftover(name)
    }
    models.write_tensors(scratch, tensors)
    before = models.logits(models.reload(scratch, task_of(case)))
    for name, delta in models.deltas(folder, config["lora_alpha"] / rank).items():
        if not is_leftover(name):
            tensors[name] = (tensors[name].double() + delta).float()
    models.write_tensors(scratch, tensors)
    return before, models.logits(models.reload(scratch, task_of(case)))


def by_peft(case, folder, headless):
    """The output without and with the unmerged factors; a saved head is in both."""
    options = {k: v for k, v in case["merged_config_needs"].items() if k == "num_labels"}
    model = models.load(case["base_model"], task_of(case), **options)
    wrapped = PeftModel.from_pretrained(model, folder, torch_device="cpu")
    part = model.base_model if headless else model
    after = models.logits(part)
    for name, parameter in wrapped.named_parameters():
        if "lora_B" in name:
            parameter.data.zero_()
    return models.logits(part), after


def task_of(case):
    return case["auto_class"].removeprefix("AutoModelFor")


def test_every_reference_adapter_is_listed(shared):
    assert sorted(file.parent.name for file in shared.glob("real/*/case.json")) == CASES


@pytest.mark.parametrize("name", CASES)
def test_merged_model_behaves_as_base_plus_adapter(shared, tmp_path, out, name):
    folder = shared / "real" / name
    case = models.read_config(folder, "case.json")
    # Its masked-LM head is in neither file, so only the encoder can be compared.
    headless = name == "minilm-search"
    if case["measured"]["peft_merge_and_unload"] == "ok":
        before, expected = by_peft(case, folder, headless)
    else:
        before, expected = by_arithmetic(case, folder, tmp_path)

    report = lorafold.merge(case["base_model"], folder, out, dtype="float32")

    model = models.reload(out, "" if headless else task_of(case))
    actual = models.logits(model)
    # Some of these updates are tiny, so the error is judged against the update's own effect.
    effect = (expected - before).norm()
    assert effect > 1e-4 * expected.norm()
    assert (actual - expected).norm() < 0.01 * effect
    assert len(report.modules) == case["measured"]["lora_modules"]
    assert not report.unmatched
    for key, value in case["merged_config_needs"].items():
        assert getattr(model.config, key) == value
    with safe_open(base_file(case), "pt") as old, safe_open(out / "model.safetensors", "pt") as new:
        assert set(new.keys()) - set(old.keys()) == set(report.added)
    assert not any("original_module" in n or "modules_to_save" in n for n in report.added)


def test_small_update_to_a_bfloat16_base_is_rounded_once_and_its_loss_reported(shared, out):
    folder = shared / "real" / "smollm2-tutor"
    case = models.read_config(folder, "case.json")
    config = models.read_config(folder, "adapter_config.json")
    report = lorafold.merge(case["base_model"], folder, out)

    with safe_open(base_file(case), "pt") as old, safe_open(out / "model.safetensors", "pt") as new:
        for name, delta in models.deltas(folder, config["lora_alpha"] / config["r"]).items():
            merged = new.get_tensor(name)
            assert merged.dtype == torch.bfloat16
            # Summing in float32 may tip a value that lies almost halfway between two steps.
            assert (merged != (old.get_tensor(name) + delta).bfloat16()).float().mean() < 1e-3
    measured = case["measured"]
    assert report.rounding.unchanged == pytest.approx(measured["bf16_share_unchanged"], abs=0.05)
    assert report.rounding.error == pytest.approx(measured["bf16_update_error"], abs=0.05)
    assert any("--dtype" in warning or "--rounding" in warning for warning in report.warnings)
