"""Quantised stacks of experts, against the same merge into their float64 values."""

import pytest
import torch

import lorafold
from lorafold.errors import LorafoldError
from lorafold.merging import recipes
from lorafold.models.opening import open_model
from lorafold.storage.hub import HubAccess
from tests.quantisation.small_floats import E4M3, as_bytes, floats4, integers, powers, scaled
from tests.support import plain
from tests.support.models import read_tensors

EXPERTS, HIDDEN, INNER = 3, 96, 64
PARENT = "model.layers.0.mlp.experts"
SIZES = {"gate_up_proj": (2 * INNER, HIDDEN), "down_proj": (HIDDEN, INNER)}  # (out, in)


def mxfp4(outs, ins):
    own = {
        "_blocks": integers(0, 256, EXPERTS, outs, ins // 32, 16),
        "_scales": integers(123, 127, EXPERTS, outs, ins // 32),
    }
    return own, lambda t: scaled(floats4(t["_blocks"].flatten(2)), powers(t["_scales"]))[0].mT


def nvfp4(outs, ins):
    own = {
        "": integers(0, 256, EXPERTS, ins // 2, outs),
        "_weight_scale": integers(100, 127, EXPERTS, ins // 16, outs).view(E4M3),
        "_weight_scale_2": torch.tensor(1e-3),
    }

    def decode(t):
        scales = t["_weight_scale"].double().mT * t["_weight_scale_2"]
        return scaled(floats4(t[""].mT), scales)[0].mT

    return own, decode


def fp8(block, reshape=lambda scales: scales, transposed=False):
    """A block's None stands for the whole axis."""

    def make(outs, ins):
        shape = (ins, outs) if transposed else (outs, ins)
        rows, columns = (n or whole for n, whole in zip(block, shape, strict=True))
        counts = EXPERTS, -(-shape[0] // rows), -(-shape[1] // columns)
        codes = (100 * plain.noise(EXPERTS, *shape)).clamp(-448, 448).to(E4M3)

        def decode(t):
            scales = t["_scale"].double().view(counts)
            scales = scales.repeat_interleave(rows, 1).repeat_interleave(columns, 2)
            return t[""].double() * scales[:, : shape[0], : shape[1]]

        return {"": codes, "_scale": reshape((1 + plain.noise(*counts).abs()) / 200)}, decode

    return make


def fbgemm(outs, ins):
    reshape = (lambda scales: scales.view(EXPERTS, outs, 1)) if outs == HIDDEN else torch.clone
    return fp8((None, 1), reshape, True)(outs, ins)


def blocks(*size):
    return {"quant_method": "fp8", "weight_block_size": size}


FP8, MODELOPT = {"quant_method": "fp8"}, {"quant_method": "modelopt"}
STACKS = {
    "MXFP4": (mxfp4, "gpt_oss", {"quant_method": "mxfp4"}),
    "NVFP4": (nvfp4, "llama4", MODELOPT),
    "fp8 by expert": (fp8((None, None)), "qwen3_moe", FP8),
    "fp8 by expert, one axis": (fp8((None, None), torch.flatten), "qwen3_moe", MODELOPT),
    "fp8 by half": (
        lambda outs, ins: fp8((outs // 2, None))(outs, ins),
        "qwen3_moe",
        FP8 | {"weight_block_size": None},
    ),
    "fp8 by row": (fp8((1, None)), "qwen3_moe", FP8),
    "fp8 by row, two axes": (fp8((1, None), torch.squeeze), "qwen3_moe", MODELOPT),
    "fp8 by column, two axes": (fp8((None, 1), torch.squeeze, True), "llama4", MODELOPT),
    "fbgemm": (fbgemm, "llama4", {"quant_method": "fbgemm_fp8"}),
    "fp8 by block": (fp8((32, 16)), "qwen3_moe", blocks(32, 16)),
    "fp8 by block, (in, out)": (fp8((32, 32), transposed=True), "llama4", blocks(32, 32)),
    "fp8 by short blocks": (fp8((40, 40)), "qwen3_moe", blocks(40, 40)),
}


@pytest.fixture(autouse=True)
def small_tiles_and_tasks(monkeypatch):
    monkeypatch.setitem(recipes._TILE_ELEMENTS, "cpu", 5000)
    monkeypatch.setattr(recipes, "TASK_BYTES", 4 * 11000)


def bases(kind, tmp_path):
    """The quantised base, the same in float64, and the decoder."""
    make, model_type, settings = STACKS[kind]
    made = {f"{PARENT}.{layer}": make(*size) for layer, size in SIZES.items()}
    tensors = {n + end: t.contiguous() for n, (own, _) in made.items() for end, t in own.items()}

    def decode(state):
        return {
            name: decoder({end: state[name + end] for end in own}).contiguous()
            for name, (own, decoder) in made.items()
        }

    config = {"model_type": model_type}
    base = plain.save_model(tmp_path / "base", tensors, **config, quantization_config=settings)
    return base, plain.save_model(tmp_path / "floats", decode(tensors), **config), decode


def one_by_one(folder, size=1.0):
    pairs = plain.factors([f"{PARENT}.{e}.down_proj" for e in (0, 2)], (HIDDEN, INNER))
    pairs |= plain.factors([f"{PARENT}.1.gate_proj", f"{PARENT}.2.up_proj"], (INNER, HIDDEN))
    return plain.save_peft(folder, {name: (size * up, down) for name, (up, down) in pairs.items()})


def assert_merged(base, floats, decode, adapter, out, error):
    expected = lorafold.merge(floats, adapter).tensors
    plain.assert_same(lorafold.merge(base, adapter, dtype="float32").tensors, expected)
    lorafold.merge(base, adapter, out)
    assert read_tensors(out).keys() == read_tensors(base).keys()
    for name, values in decode(read_tensors(out)).items():
        assert (values - expected[name]).norm() < error * expected[name].norm()
    return decode(read_tensors(out))


@pytest.mark.one_case_in(4)
@pytest.mark.parametrize("kind", STACKS)
def test_each_expert_gets_its_own_update(kind, tmp_path):
    base, floats, decode = bases(kind, tmp_path)
    adapter, error = one_by_one(tmp_path / "adapter"), 0.14 if "FP4" in kind else 0.03
    result = assert_merged(base, floats, decode, adapter, tmp_path / "out", error)
    name = f"{PARENT}.down_proj"
    torch.testing.assert_close(result[name][1], read_tensors(floats)[name][1], rtol=1e-6, atol=0)


@pytest.mark.parametrize("kind", STACKS)
def test_a_zero_update_gives_the_same_bytes(kind, tmp_path):
    base, _, _ = bases(kind, tmp_path)
    result = lorafold.merge(base, one_by_one(tmp_path / "adapter", 0.0))
    assert as_bytes(result.tensors) == as_bytes(read_tensors(base))


@pytest.mark.one_case_in(3)
@pytest.mark.parametrize("kind", STACKS)
def test_a_stack_serves_as_a_template(kind, tmp_path):
    like, floats, decode = bases(kind, tmp_path)
    adapter = one_by_one(tmp_path / "adapter")
    expected = lorafold.merge(floats, adapter).tensors
    for name, values in decode(lorafold.merge(floats, adapter, like=like).tensors).items():
        error = (values - expected[name]).norm() / expected[name].norm()
        assert error < (0.14 if "FP4" in kind else 0.03)


@pytest.mark.parametrize("layout", ["fused", "listed", "dora", "whole"])
def test_gpt_oss_takes_adapters_in_other_layouts(layout, tmp_path):
    base, floats, decode = bases("MXFP4", tmp_path)
    name = f"{PARENT}.gate_up_projs.1" if layout == "listed" else f"{PARENT}.1.gate_up_proj"
    pairs, extra, config = plain.factors([name], SIZES["gate_up_proj"]), {}, {}
    if layout == "dora":
        extra, config = {f"{name}.lora_magnitude_vector": 9 + plain.noise(128)}, {"use_dora": True}
    if layout == "whole":
        extra = {f"{PARENT}.down_proj": plain.noise(EXPERTS, INNER, HIDDEN)}
    adapter = plain.save_peft(tmp_path / "adapter", pairs, extra, **config)
    assert_merged(base, floats, decode, adapter, tmp_path / "out", 0.14)


def test_any_range_of_a_transposed_stack_can_be_read(tmp_path):
    base, floats, _ = bases("MXFP4", tmp_path)
    weight = open_model(base, HubAccess()).weights[name := f"{PARENT}.down_proj"]
    expected = read_tensors(floats)[name].float()
    for span, step in [(range(weight.count), 1001), (range(77, 13000), 7000), (range(5, 6), 1)]:
        values = torch.cat([chunk.clone() for chunk in weight.chunks(span, step)])
        assert torch.equal(values, expected.flatten()[span.start : span.stop])
    assert torch.equal(weight.decode(range(INNER, 3 * INNER)), expected[1:].flatten(0, 1))


def test_scales_that_fit_either_axis_of_square_experts_are_refused(tmp_path):
    name = f"{PARENT}.down_proj"
    base = {name: plain.noise(2, 8, 8).to(E4M3), f"{name}_weight_scale": torch.ones(2, 8)}
    adapter = plain.save_peft(tmp_path / "a", plain.factors([f"{PARENT}.0.down_proj"], (8, 8)))
    with pytest.raises(LorafoldError, match="fit either axis"):
        lorafold.merge(base, adapter, fan_in_fan_out=False)


def test_gpt_oss_s_scales_must_fit_its_blocks(tmp_path):
    own, _ = mxfp4(HIDDEN, INNER)
    own["_scales"] = own["_scales"][:, :5].contiguous()
    base = {f"{PARENT}.down_proj{ending}": tensor for ending, tensor in own.items()}
    with pytest.raises(LorafoldError, match="does not hold MXFP4's scales"):
        lorafold.merge(base, one_by_one(tmp_path / "adapter"))
