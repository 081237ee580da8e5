"""Strength and alpha that vary with depth."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lorafold
from lorafold.adapters.curves import Curve
from lorafold.errors import MismatchError, UsageError
from tests.support import families, plain

SCALE = plain.ALPHA / plain.RANK


def block(name):
    return int(name.split(".")[1])


@given(
    st.dictionaries(st.integers(0, 20), st.integers(-9, 9), min_size=1, max_size=6),
    st.floats(0, 1),
)
def test_a_polyline_in_any_order_is_interpolated_and_flat_beyond_its_ends(points, depth):
    curve = Curve.parse(",".join(f"{d / 20}:{v}" for d, v in points.items()), "--strength")
    depths, values = zip(*sorted(points.items()), strict=True)
    assert curve.at(depth) == pytest.approx(np.interp(20 * depth, depths, values))


@pytest.mark.parametrize("text", ["", "1..", "1..2..3", "0:1,1", "nan", "0:1,0.0:2", "2:1", "1,5"])
def test_a_malformed_curve_is_refused(text):
    with pytest.raises(UsageError, match="--alpha"):
        Curve.parse(text, "--alpha")


def test_blocks_are_ordered_by_number(tmp_path):
    tensors = dict(sorted(plain.base_tensors(12).items()))
    pairs = plain.factors(plain.projections(12))
    adapter = plain.save_peft(tmp_path / "lora", pairs)
    expected = plain.merged(tensors, pairs, lambda name: SCALE * block(name))
    for depth_by in ("block", "tensor"):
        report = lorafold.merge(tensors, adapter, strength="0..11", depth_by=depth_by)
        plain.assert_same(report.tensors, expected, 1e-4)


def test_depth_by_block_comes_from_the_base_and_by_tensor_from_the_adapter(job):
    def depths(depth_by):
        report = lorafold.merge(plain.base_tensors(5), job.adapter, depth_by=depth_by)
        return [module.depth for module in report.modules]

    assert (depths("block"), depths("tensor")) == ([0, 0.25, 0.5], [0, 0.5, 1])


def test_own_strength_curve_alpha_and_block_weights_multiply(job):
    options = {"strength": "1..3", "alpha": "0:6,1:12", "block_weights": "1,0,-1"}
    report = lorafold.merge(job.base, (job.adapter, 0.5), **options)
    scales = [0.5 * 1 * 2, 0, -0.5 * 3 * 4]
    expected = plain.merged(job.tensors, job.pairs, lambda name: scales[block(name)])
    plain.assert_same(report.tensors, expected)


def test_modules_outside_blocks_are_at_the_ends(job, tmp_path):
    tensors = job.tensors | {n: plain.noise(12, 10) for n in ("patch_embed.weight", "out.weight")}
    adapter = plain.save_peft(tmp_path / "ends", plain.factors(["out", "patch_embed"]))
    report = lorafold.merge(tensors, adapter, strength="2..3", block_weights=[0, 0, 0])
    assert [(m.name, m.strength) for m in report.modules] == [("patch_embed", 2), ("out", 3)]


def test_a_block_list_of_the_wrong_length_is_refused(job):
    with pytest.raises(MismatchError, match="2 numbers, but the base has 3 blocks"):
        lorafold.merge(job.base, job.adapter, block_weights="1,1")


def test_an_alpha_for_one_adapter_is_not_given_to_another_unnoticed(job):
    bare = {
        f"layers.0.proj.lora_{n}": t for n, t in zip("BA", job.pairs["layers.0.proj"], strict=True)
    }
    for alpha, count in ((32, 1), (plain.ALPHA, 0)):
        warnings = lorafold.merge(job.base, [bare, job.adapter], alpha=alpha).warnings
        assert sum("also replaces the alpha" in warning for warning in warnings) == count


@pytest.mark.parametrize(
    ("shapes", "length", "places"),
    [
        (
            {"double_blocks.3.img_attn.proj": (8, 8), "single_blocks.7.linear2": (8, 40)},
            57,
            [3, 26],
        ),
        (
            {"double_blocks.3.img_attn.proj": (8, 8), "single_blocks.7.linear2": (8, 40)},
            60,
            [3, 27],
        ),
        ({"double_blocks.3.img_attn.proj": (8, 8), "single_blocks.7.linear2": (8, 40)}, 2, [0, 1]),
        ({"single_blocks.7.linear2": (8, 32)}, 56, [15]),
        ({"blocks.9.self_attn.q": (8, 8)}, 40, [9]),
        ({"output_blocks.1.1.transformer_blocks.0.attn2.to_k": (1280, 2048)}, 12, [7]),
    ],
    ids=["FLUX.1", "HunyuanVideo", "adapted blocks", "FLUX.2", "Wan", "SDXL's LBW"],
)
def test_a_block_keeps_its_place_in_the_list_whichever_others_are_adapted(shapes, length, places):
    source = families.lora(shapes, "lora_unet_")
    combined = lorafold.combine([source], block_weights=range(1, length + 1)).tensors
    old = families.updates(source)
    expected = {name: (place + 1) * old[name] for name, place in zip(old, places, strict=True)}
    plain.assert_same(families.updates(combined), expected, 1e-4)


def test_an_lbw_list_for_another_unet_is_refused_without_a_base():
    layer = {"up_blocks.1.attentions.0.transformer_blocks.0.attn2.to_k": (1280, 768)}
    with pytest.raises(MismatchError, match="LBW list for SDXL"):
        lorafold.combine([families.lora(layer, "lora_unet_")], block_weights=[1] * 12)
