"""Each order of rows and layout of experts, in llama.cpp's programs and against its converter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import lorafold
from lorafold.architectures.core import llama_cpp
from tests.support import gguf_converter, gguf_files, gguf_models, plain, quantised
from tests.support.gguf_models import distance, logits_of, run

# The modules to which llama.cpp applies no adapter.
_LATENT = r"q_proj|q_[ab]_proj|kv_[ab]_proj|indexer"
IGNORED = dict.fromkeys(
    ("deepseek_v2", "deepseek_v3", "youtu", "glm4_moe_lite", "glm_moe_dsa"), _LATENT
)
IGNORED["gemma3n_text"] = r"altup_\w*projections|modality_router|per_layer_model_projection"
IGNORED["gemma4_text"] = IGNORED["gemma4_text:experts"] = r"per_layer_model_proj|experts\.down_proj"
# Some of its builds stop at an adapter of these.
_GLM = ("glm4", "glm4v", "glm4_moe", "glm4v_moe", "solar_open", "jais2")
IGNORED |= dict.fromkeys(_GLM, r"o_proj|(mlp|shared_experts)\.down_proj")
QUICK = ("mixtral", "qwen3_5_moe_text", "deepseek_v3", "gpt_oss")


def converted_adapter(folder, name):
    """Converts the adapter, checks it on both forms of the base, and returns it with its merge."""
    base, saved, adapter = folder / "base.gguf", folder / "base", folder / "adapter"
    skip = IGNORED.get(name)
    merged = lorafold.merge(base, adapter, folder / "part.gguf", skip=skip).output
    expected = lorafold.merge(saved, adapter, skip=skip).tensors
    for source in (saved, base):
        output = folder / "adapter.gguf"
        lorafold.convert(adapter, output, to="gguf", base=source, skip=skip, force=True)
        plain.assert_same(lorafold.merge(saved, output).tensors, expected)
    plain.assert_same(
        lorafold.merge(base, output).tensors, lorafold.merge(base, adapter, skip=skip).tensors
    )
    return output, Path(merged)


@pytest.mark.slow_except("mixtral")
@pytest.mark.reference
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK else pytest.mark.sweep) for n in gguf_files.HEADERS],
)
def test_llama_cpp_agrees_with_transformers(name, tmp_path):
    model = gguf_models.build(name)
    model.save_pretrained(tmp_path / "base")
    base = gguf_files.save(tmp_path / "base.gguf", model, name)
    model = gguf_models.adapt(model, tmp_path / "adapter")
    lorafold.merge(base, tmp_path / "adapter", merged := tmp_path / "merged.gguf")
    expected = gguf_files.tensors_of(model, gguf_files.HEADERS[name][0])
    plain.assert_same(quantised.read(merged)[0], expected)
    tokens, logits = run(merged)
    assert distance(logits, logits_of(model, tokens)) < 0.01 < distance(logits, run(base)[1]) / 5

    adapter, merged = converted_adapter(tmp_path, name)
    assert distance(run(base, "--lora", adapter)[1], run(merged)[1]) < 1e-3


def test_the_sweep_has_a_model_of_every_architecture():
    configs = (
        [{"model_type": name.split(":")[0]} | own, own.get("text_config", {})]
        for name, own in gguf_models.MODELS.items()
    )
    assert (
        sorted({llama_cpp.gguf_mapping_for(c).name for c in configs})
        == llama_cpp.mapped_architectures()
    )


@pytest.fixture(scope="module")
def convert():
    """Saves a model in a folder, and has llama.cpp's converter put a GGUF file beside that."""
    if not (checkout := os.environ.get("LLAMA_CPP_PATH")):
        pytest.skip("LLAMA_CPP_PATH does not name a checkout of llama.cpp")
    command = [sys.executable, gguf_converter.__file__, checkout]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as worker:

        def convert(model, folder, **options):
            gguf_models.save_as_published(model, folder)
            print(
                json.dumps([str(folder), f"{folder}.gguf", options]), file=worker.stdin, flush=True
            )
            error = json.loads(worker.stdout.readline())
            assert not error, error
            return Path(f"{folder}.gguf")

        yield convert


# llama.cpp may not load these at a tiny size, or with its newest converter's fused tensors.
NOT_RUN = ("deepseek_v2", "gemma3n_text", "mamba2", "qwen3_5_text", "qwen3_5")
NOT_RUN += ("phimoe", "solar_open")  # even its own conversion of them differs from transformers
FUSED = [("llama", {"fuse_qkv": True}), ("qwen3_5_moe_text", {"fuse_gate_up_exps": True})]


@pytest.mark.sweep
@pytest.mark.reference
@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in gguf_models.MODELS), *FUSED],
    ids=str,
)
def test_merging_commutes_with_llama_cpps_converter(name, options, convert, tmp_path):
    model = gguf_models.build(name)
    base = convert(model, tmp_path / "base", **options)
    model = gguf_models.adapt(model, tmp_path / "adapter")
    lorafold.merge(base, tmp_path / "adapter", merged := tmp_path / "merged.gguf")
    expected = convert(model, tmp_path / "tuned", **options)
    plain.assert_same(quantised.read(merged)[0], quantised.read(expected)[0])
    adapter, part = converted_adapter(tmp_path, name)
    if name not in NOT_RUN and not options:
        tokens, logits = run(merged)
        assert distance(logits, logits_of(model, tokens)) < 0.01
        assert distance(run(base, "--lora", adapter)[1], run(part)[1]) < 1e-3

    # The adapter now holds a new value for every parameter, and factors of zero.
    file = tmp_path / "adapter/adapter_model.safetensors"
    tensors = {key: torch.zeros_like(factor) for key, factor in load_file(file).items()}
    for key, parameter in model.named_parameters():
        if gguf_models.is_language(key) and "act_fn" not in key and "moe_statics" not in key:
            parameter.data += 0.1 * torch.randn_like(parameter)
            tensors[f"base_model.model.{key}"] = parameter.data.clone().contiguous()
    save_file(tensors, file)
    lorafold.merge(base, tmp_path / "adapter", merged, force=True)
    expected = convert(model, tmp_path / "trained", **options)
    plain.assert_same(quantised.read(merged)[0], quantised.read(expected)[0])
