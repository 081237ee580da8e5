"""What `inspect` reports, from headers and from the factors."""

import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import lorafold
from lorafold.architectures.core.blocks import block_and_role
from tests.support import plain, quantised
from tests.support.single_files import adapter, updates


def test_an_adapter_is_described(job, tmp_path):
    extra = {"score.weight": plain.noise(2, 10)}
    folder = plain.save_peft(tmp_path / "lora", job.pairs, extra, use_rslora=True)
    report = lorafold.inspect(folder)
    module = report.modules[1]
    assert (report.kind, report.dialect, report.parameters) == ("adapter", "peft", 3 * 3 * 22 + 20)
    assert (module.block, module.role, module.shape, module.rank) == (
        "layers.1",
        "proj",
        (12, 10),
        3,
    )
    assert module.scale == pytest.approx(5 / 3**0.5) and "rsLoRA" in module.scale_source
    assert report.extra_tensors == ("base_model.model.score.weight",)
    assert report.size_bytes == (folder / "adapter_model.safetensors").stat().st_size


def test_a_model_is_described(job):
    report = lorafold.inspect(job.base)
    assert (report.kind, report.architecture, report.blocks) == ("model", "toy", 3)
    assert report.dtypes == {"float32": 70 + 3 * 132, "int64": 1}
    assert [(s.name, s.tensor_count) for s in report.shards] == [("model.safetensors", 8)]


@pytest.mark.parametrize(
    ("base", "changed", "problem"),
    [
        (plain.base_tensors(3), 3, None),
        (plain.base_tensors(2), 2, "no place in"),
        (plain.base_tensors(shape=(5, 5)), 0, "does not fit"),
    ],
)
def test_a_base_fits_or_the_cause_is_given(job, base, changed, problem):
    fit = lorafold.inspect(job.adapter, base=base).fit
    assert (fit.fits, fit.weights_changed) == (problem is None, changed)
    assert fit.fits or problem in fit.problem


def test_the_spectrum_is_that_of_the_scaled_update_and_predicts_resize():
    tensors = adapter(alpha=3.0)
    report = lorafold.inspect(tensors, spectrum=True)
    for module in report.modules:
        values = torch.linalg.svdvals(updates(tensors)[module.name])[:8]
        entropy = torch.special.entr(values / values.sum()).sum()
        assert module.singular_values == pytest.approx(values.tolist(), rel=1e-5)
        assert module.norm == pytest.approx(values.norm().item())
        assert module.effective_rank == pytest.approx(entropy.exp().item())
    assert [cost.rank for cost in report.rank_costs] == [1, 2, 4, 8]
    for cost in report.rank_costs:
        resized = lorafold.resize(tensors, rank=cost.rank)
        assert (cost.error, cost.size_bytes) == (pytest.approx(resized.error), resized.size_bytes)


def test_headers_are_read_without_torch(job, tmp_path):
    save_file(adapter(alpha=torch.tensor(2).bfloat16()), tmp_path / "kohya.safetensors")
    for arguments in ([tmp_path / "kohya.safetensors"], [job.adapter, "--base", job.base]):
        command = [sys.executable, "-X", "importtime", "-m", "lorafold", "inspect", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "scale" in done.stdout and " torch" not in done.stderr


@pytest.mark.parametrize(
    ("block", "separator", "role"),
    [
        ("model.layers.10", ".", "self_attn.q_proj"),
        ("encoder.block.0", ".", "layer.1.DenseReluDense.wi"),
        ("backbone.layers.2", ".", "ffn.layers.0.0"),
        ("lora_unet_down_blocks_0_attentions_1_transformer_blocks_0", "_", "attn1_to_out_0"),
        ("", "", "time_embed.0"),
    ],
)
def test_a_name_splits_into_block_and_role(block, separator, role):
    assert block_and_role(block + separator + role) == (block, role)


def test_what_merge_refuses_does_not_fit(job, tmp_path):
    grown = {"model.embed_tokens.weight": plain.noise(9, 32)}
    pairs = plain.factors(["model.layers.0.mlp.up_proj"], (8, 32))
    weights = {"token_embd.weight": plain.noise(7, 32), "blk.0.ffn_up.weight": plain.noise(8, 32)}
    gemma = quantised.write(tmp_path / "gemma.gguf", weights, "gemma2")
    toy = {
        "model.embed_tokens.weight": plain.noise(7, 32),
        "model.layers.0.mlp.up_proj.weight": plain.noise(8, 32),
    }
    (job.adapter / "adapter_config.json").unlink()
    cases = {
        "resizes": (gemma, plain.save_peft(tmp_path / "grown", pairs, grown)),
        "one table": (
            gemma,
            plain.save_peft(tmp_path / "head", plain.factors(["lm_head"], (7, 32))),
        ),
        "vocab_size": (plain.save_model(tmp_path / "toy", toy, vocab_size=5), tmp_path / "grown"),
    }
    for words, (base, lora) in cases.items():
        with pytest.raises(lorafold.LorafoldError, match=words) as refusal:
            lorafold.merge(base, lora)
        fit = lorafold.inspect(lora, base=base).fit
        # An option that `inspect` lacks is shown with the command that has it.
        problem = re.sub(r"`lorafold merge (--.*?)`", r"\1", fit.problem)
        assert (fit.fits, problem) == (False, str(refusal.value)) and fit.weights_changed
    report = lorafold.inspect(job.adapter, base=job.base)  # without its config, and so its alpha
    assert report.fit.fits and "merge refuses it until you pass" in " ".join(report.warnings)
