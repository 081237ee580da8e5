"""NVFP4's layers that share a scale."""

import pytest
import torch

import lorafold
from tests.quantisation.small_floats import (
    FORMATS,
    SHAPE,
    assert_rounded,
    exact,
    own,
    saved,
    stored,
)
from tests.support import plain
from tests.support.models import read_tensors

NVFP4 = {"modelopt NVFP4": "weight_scale_2", "compressed-tensors NVFP4": "weight_global_scale"}


@pytest.mark.parametrize("name", NVFP4)
@pytest.mark.parametrize("strength", [0.005, 0.03, 0.3, 30])
def test_layers_that_runtimes_fuse_keep_one_scale(name, strength, tmp_path):
    kind, layers = FORMATS[name], [f"attn.{letter}_proj" for letter in "qkvo"]
    before, pairs = stored(kind, layers, SHAPE), plain.factors(layers[:1], SHAPE)
    adapter = plain.save_peft(tmp_path / "adapter", pairs)
    lorafold.merge(saved(tmp_path / "base", kind, before), (adapter, strength), tmp_path / "out")
    after, targets = read_tensors(tmp_path / "out"), exact(kind, before, layers, pairs, strength)
    q, k, v, o = (after[f"{layer}.{NVFP4[name]}"] for layer in layers)
    assert q == k == v and (q == o) == (strength < 0.1)
    assert_rounded(kind, after, layers[0], targets[f"{layers[0]}.weight"])
    for layer in layers[1:]:
        assert torch.equal(kind.decode(own(after, layer))[0], targets[f"{layer}.weight"])


@pytest.mark.parametrize("name", NVFP4)
@pytest.mark.parametrize("strength", [0.005, 3])
def test_a_template_s_fused_layers_keep_one_scale(name, strength, tmp_path):
    kind, layers = FORMATS[name], ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    before, pairs = stored(kind, layers, SHAPE), plain.factors(layers[1:], SHAPE)
    floats = {key: t.float() for key, t in exact(kind, before, layers, {}).items()}
    base, like = plain.save_model(tmp_path / "base", floats), saved(tmp_path / "like", kind, before)
    adapter = plain.save_peft(tmp_path / "adapter", pairs)
    after = lorafold.merge(base, (adapter, strength), like=like).tensors
    assert after[f"mlp.gate_proj.{NVFP4[name]}"] == after[f"mlp.up_proj.{NVFP4[name]}"]
    for key, target in exact(kind, before, layers, pairs, strength).items():
        assert_rounded(kind, after, key.removesuffix(".weight"), target)
