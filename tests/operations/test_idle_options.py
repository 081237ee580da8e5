"""An option takes effect, or the user is told."""

import pytest
import torch

import lorafold
from tests.support import plain, quantised, single_files, widths

KOHYA = single_files.adapter("comfy", shapes=single_files.SHAPES[:2], alpha=4.0)
WITH_KERNEL = single_files.adapter("comfy", alpha=4.0)
CALLS = {
    "merge": lambda job, **o: lorafold.merge(job.base, job.adapter, **o),
    "verify": lambda job, **o: lorafold.verify(job.expected, job.base, job.adapter, **o),
    "inspect": lambda job, **o: lorafold.inspect(job.adapter, **o),
    "fit": lambda job, **o: lorafold.inspect(job.adapter, base=job.base, **o),
    "model": lambda job, **o: lorafold.inspect(job.base, **o),
    "resize": lambda job, **o: lorafold.resize(KOHYA, rank=2, **o),
    "kernels": lambda job, **o: lorafold.resize(WITH_KERNEL, rank=2, **o),
    "convert": lambda job, **o: lorafold.convert(job.adapter, to="comfy", **o),
    "combine": lambda job, **o: lorafold.combine([job.adapter], **o),
    "extract": lambda job, **o: lorafold.extract(job.base, job.expected, rank=3, **o),
}


def idle(report):
    return [warning.split()[0] for warning in report.warnings if "has no effect" in warning]


@pytest.mark.parametrize(
    ("call", "option", "value"),
    [
        ("merge", "rounding", "stochastic"),
        ("merge", "seed", 3),
        ("merge", "depth_by", "tensor"),
        ("merge", "fused_parts", "1,0,1"),
        ("merge", "fan_in_fan_out", True),
        ("merge", "max_shard_size", "1GB"),
        ("merge", "qkv_order", "stacked"),
        ("merge", "skip", [r"layers\.0", "nothing"]),
        ("merge", "only", ["proj", "nothing"]),
        ("verify", "depth_by", "tensor"),
        ("inspect", "fan_in_fan_out", True),
        ("inspect", "qkv_order", "stacked"),
        ("model", "config", {"r": 4}),
        ("resize", "config", {"lora_alpha": 1}),
        ("resize", "conv_rank", 1),
        ("resize", "seed", 3),
        ("resize", "windows", 4),
        ("resize", "window_tokens", 16),
        ("resize", "tokenizer", "somewhere"),
        ("convert", "fan_in_fan_out", True),
        ("convert", "seed", 3),
        ("combine", "seed", 3),
        ("extract", "conv_rank", 1),
        ("extract", "skip", "nothing"),
    ],
)
def test_an_option_without_effect_is_named(job, call, option, value):
    assert idle(CALLS[call](job, **{option: value})) == [f"--{option.replace('_', '-')}"]


@pytest.mark.parametrize(
    ("call", "options"),
    [
        ("merge", {"rounding": "stochastic", "seed": 3, "dtype": "bfloat16", "device": "cpu"}),
        ("merge", {"depth_by": "tensor", "strength": "1..0", "alpha": 2}),
        ("merge", {"config": {"r": plain.RANK, "lora_alpha": 1}, "only": "proj", "skip": "0"}),
        ("merge", {"seed": 0, "depth_by": "block", "rounding": "nearest", "alpha": None}),
        ("resize", {"method": "gaussian", "seed": 3}),
        ("kernels", {"conv_rank": 1}),
        ("convert", {"alpha": "1..2", "depth_by": "tensor"}),
        ("combine", {"method": "dare", "seed": 3}),
        ("extract", {"seed": 3}),
    ],
)
def test_an_option_with_effect_is_not(job, call, options):
    assert idle(CALLS[call](job, **options)) == []


def test_a_slice_looks_at_no_text():
    model = widths.transformer("llama")
    report = lorafold.shrink(model.state_dict(), mlp=40, config=model.config.to_dict(), windows=2)
    assert idle(report) == ["--windows"]


@pytest.mark.parametrize("kind", ["MXFP4", "TQ1_0", "TQ2_0", "Q4_1"])
def test_a_gguf_type_is_rounded_at_random_or_named(kind, tmp_path):
    weights = {"blk.0.ffn_down.weight": plain.noise(8, 256)}
    base = quantised.write(tmp_path / "base.gguf", weights, "qwen3", quantised.Type[kind])
    pairs = plain.factors(["model.layers.0.mlp.down_proj"], (8, 256))
    adapter = plain.save_peft(tmp_path / "adapter", pairs)
    nearest, random = (lorafold.merge(base, adapter, rounding=r) for r in ("nearest", "stochastic"))
    is_named = any(f"stochastic does not apply to {kind}" in text for text in random.warnings)
    assert torch.equal(*nearest.tensors.values(), *random.tensors.values()) == is_named


def test_a_config_that_reaches_an_adapter_with_its_own_is_named(job, tmp_path):
    other = plain.save_peft(tmp_path / "other", job.pairs, lora_alpha=1)
    report = lorafold.merge(job.base, [job.adapter, other], config=other / "adapter_config.json")
    (warning,) = report.warnings
    assert str(job.adapter / "adapter_config.json") in warning
