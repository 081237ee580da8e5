"""Real llama.cpp runs what lorafold writes, with the perplexity that transformers gives."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import peft
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import lorafold
from tests.support import quantised

pytestmark = pytest.mark.reference
WINDOW, WINDOWS = 128, 4


@pytest.mark.slow
def test_a_merged_model_and_a_converted_adapter(hub, shared, tmp_path):
    if not (program := shutil.which("llama-perplexity")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("llama.cpp is not installed")
    files = ["*.json", "*.txt", "*.safetensors"]
    folder = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=files))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    base = quantised.save_model(
        tmp_path / "base.gguf", model, quantised.Type.Q8_0, vocabulary=folder
    )
    (text := tmp_path / "text.txt").write_text(
        (shared / "text/wikitext2-test.txt").read_text()[:6000]
    )
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text.read_text())["input_ids"]
    tokens = torch.tensor(tokens[: WINDOW * WINDOWS]).view(WINDOWS, WINDOW)

    def in_transformers(network):
        """llama.cpp scores the second half of each window."""
        logits, targets = network(tokens).logits[:, WINDOW // 2 : -1], tokens[:, WINDOW // 2 + 1 :]
        return torch.nn.functional.cross_entropy(logits.mT, targets).exp().item()

    def in_llama_cpp(*options):
        command = [program, "-f", text, "-c", WINDOW, "--chunks", WINDOWS, "-m", *options]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
        return float(re.search(r"PPL = ([\d.]+)", done.stdout + done.stderr)[1])

    before = in_transformers(model)
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4, lora_alpha=26, target_modules=["q_proj", "k_proj"], init_lora_weights=False
    )
    wrapped = peft.get_peft_model(model, config)
    wrapped.save_pretrained(tmp_path / "adapter")
    expected = in_transformers(wrapped)
    assert expected > 1.3 * before
    merged = lorafold.merge(base, tmp_path / "adapter", tmp_path / "merged.gguf").output
    converted = lorafold.convert(tmp_path / "adapter", tmp_path / "a.gguf", to="gguf").output
    found = [in_llama_cpp(merged), in_llama_cpp(base, "--lora", converted)]
    print(before, expected, found)
    assert found == pytest.approx([expected] * 2, rel=0.02)

    for name, values in wrapped.named_parameters():  # the wrong row order would have shown
        if "lora_B" in name:
            values.data = quantised.interleaved(values.data, len(values) // 64)
    assert in_transformers(wrapped) != pytest.approx(expected, rel=0.06)
