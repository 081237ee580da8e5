"""`merge` and `extract` agree with PEFT on a small model of each type in transformers.

A type is skipped, with the reason, if transformers or PEFT cannot itself build, save or reload it.
"""

import re

import peft
import pytest
import torch
from transformers.pytorch_utils import Conv1D

import lorafold
from tests.support import loading, tiny

# One for each way in which names or rows change on loading, and one that hears.
SAMPLE = ("llava", "mixtral", "nomic_bert", "sarvam_moe", "whisper")


def adapted(model):
    """Wraps every unshared linear layer and stack of experts in a LoRA that is not zero."""
    seen = [id(weight) for _, weight in model.named_parameters(remove_duplicate=False)]
    is_mamba = any("Mamba" in type(module).__name__ for module in model.modules())
    layers = [
        re.escape(name)
        for name, module in model.named_modules()
        if type(module) in (torch.nn.Linear, Conv1D) and seen.count(id(module.weight)) == 1
        if module is not model.get_output_embeddings()
        if not (is_mamba and name.endswith("out_proj"))  # which PEFT refuses
    ]
    stacks = [
        name
        for name, weight in model.named_parameters()
        if weight.ndim == 3 and re.search(r"expert(?!.*bias)", name)
    ]
    config = peft.LoraConfig(
        r=2,
        lora_alpha=3,
        target_modules="|".join(layers),
        target_parameters=stacks or None,
        init_lora_weights=False,
    )
    return peft.get_peft_model(model, config)


def load(model_class, folder, adapter=None):
    """Returns the parameters that transformers loads, after PEFT has merged any adapter."""
    torch.manual_seed(1)  # for the parameters that a checkpoint does not store
    model = model_class.from_pretrained(folder, dtype=torch.float32)
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()
    return dict(model.named_parameters())


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4, equal_nan=True)


def save_inputs(model_type, folder):
    """Saves a base, an adapter and their merge. Returns the class and the merged parameters."""
    model = tiny.build(model_type)
    model.save_pretrained(folder / "base")
    torch.manual_seed(1)
    wrapped = adapted(type(model).from_pretrained(folder / "base", dtype=torch.float32))
    wrapped.save_pretrained(folder / "adapter", save_embedding_layers=False)
    tuned = wrapped.merge_and_unload()
    tuned.save_pretrained(folder / "tuned")
    expected = dict(tuned.named_parameters())
    assert_same(load(type(model), folder / "tuned"), expected)
    return type(model), expected


@pytest.mark.slow_except("llava", "mixtral")
@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param(name, marks=() if name in SAMPLE else pytest.mark.sweep)
        for name in tiny.USUAL_CLASSES
    ],
)
def test_a_merge_and_an_extraction_give_peft_s_weights(model_type, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    try:
        model_class, expected = save_inputs(model_type, tmp_path)
    except Exception as error:
        if model_type in SAMPLE:
            raise
        pytest.skip(" ".join(str(error).split())[:120])
    base = tmp_path / "base"

    with monkeypatch.context() as patch:
        loading.hide_transformers(patch)
        lorafold.merge(base, tmp_path / "adapter", tmp_path / "merged")
    assert_same(load(model_class, tmp_path / "merged"), expected)

    report = lorafold.extract(base, tmp_path / "tuned", tmp_path / "extracted", rank=8)
    if warning := next((text for text in report.warnings if "PEFT renames" in text), None):
        pytest.xfail(warning)
    assert_same(load(model_class, base, tmp_path / "extracted"), expected)
