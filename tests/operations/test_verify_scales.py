"""`verify` says "another scale" for a multiple of the adapter's update, and for nothing else."""

import pytest
import torch

import lorafold
from tests.support import plain, widths

LAYERS = [f"model.layers.0.self_attn.{name}_proj" for name in "qo"]
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A bfloat16 base, with adapters as large as its weights. `similar` has a cosine of 0.8."""
    root = tmp_path_factory.mktemp("scales")
    model = widths.transformer("llama", **SIZES).to(torch.bfloat16)
    model.save_pretrained(root / "base")
    size = model.model.layers[0].self_attn.o_proj.weight.std().item() / 3
    own, other = (plain.factors(LAYERS, (256, 256), seed=seed) for seed in (0, 7))
    similar = {name: (0.8 * up + 0.6 * other[name][0], down) for name, (up, down) in own.items()}
    for folder, pairs in {"own": own, "other": other, "similar": similar}.items():
        plain.save_peft(root / folder, {n: (up * size, down) for n, (up, down) in pairs.items()})
    return root


@pytest.mark.one_case_in(5)
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (0.002, {}),
        (0.002, {"rounding": "stochastic"}),
        (0.04, {"quantize": "int4"}),
        (0.04, {"quantize": "fp8"}),
        (0.04, {"quantize": "int8", "rounding": "stochastic"}),
    ],
    ids=str,
)
def test_only_a_multiple_is_another_scale(root, tmp_path, size, options):
    def verdict(name, times):
        base, out = root / "base", tmp_path / "out"
        lorafold.merge(base, (root / name, times * size), out, force=True, **options)
        return lorafold.verify(out, base, (root / "own", size)).verdict

    assert [verdict("own", times) for times in (0.6, 3, -1)] == ["another scale"] * 3
    assert [verdict("similar", times) for times in (1, 0.5)] == ["altered"] * 2
    assert verdict("other", 1) in ("altered", "not merged")


def test_a_merge_and_its_base_in_the_wrong_order_get_a_hint(job):
    merged = lorafold.merge(job.base, job.adapter).tensors
    assert "swapped" in lorafold.verify(job.base, merged, job.adapter).warnings[0]
    assert not lorafold.verify(merged, job.base, (job.adapter, 2)).warnings
