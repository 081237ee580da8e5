"""Bases in a scheme that has no codec, whose plain tensors alone can be merged."""

import pytest
import torch

import lorafold
from lorafold.errors import LorafoldError
from tests.quantisation.small_floats import E4M3, as_bytes, integers
from tests.support import plain
from tests.support.models import read_tensors

OUT, IN = plain.OUT, plain.IN
PACKED, PLAIN = "layers.0.mlp", "layers.0.attn"
CODES, SCALES = integers(0, 256, OUT, IN // 2), 1 + plain.noise(OUT, 1).abs()
LAYERS = {
    "hqq": {"W_q": CODES, "scale": SCALES, "zero": SCALES / 2, "nbits": torch.tensor(4)},
    "quanto": {"weight._data": integers(0, 99, OUT, IN).char(), "weight._scale": SCALES},
    "torchao": {"_weight_qdata": plain.noise(OUT, IN).to(E4M3), "_weight_scale": SCALES},
    "aqlm": {"codes": CODES.short(), "codebooks": plain.noise(4, 8), "scales": SCALES},
    "new_qweight": {"qweight": CODES.int(), "scales": SCALES},
    "new_bytes": {"weight": CODES, "step": SCALES},
    "new_fp8": {"weight": plain.noise(OUT, IN).to(E4M3), "weight_scale": torch.ones(5, 7)},
    "new_floats": {"weight": plain.noise(OUT, IN), "weight_scale": SCALES},
    "new_fp4": {"weight_packed": integers(0, 9, OUT, 16), "weight_scale": integers(0, 9, OUT, 1)},
}


def save(folder, method, layer=PACKED, **settings):
    tensors = {f"{layer}.{key}": tensor for key, tensor in LAYERS[method].items()}
    tensors[f"{PLAIN}.weight"] = plain.noise(OUT, IN)
    settings = {"quant_method": method} | settings
    return plain.save_model(folder, tensors, quantization_config=settings)


@pytest.fixture(params=LAYERS)
def method(request):
    return request.param


@pytest.fixture
def base(method, tmp_path):
    return save(tmp_path / "base", method, rotation=None, ignore=["rotation_head"])


@pytest.fixture
def adapter(tmp_path):
    return plain.save_peft(tmp_path / "adapter", plain.factors([PLAIN]))


def test_plain_tensors_are_merged_and_all_else_keeps_its_bytes(base, adapter, method, tmp_path):
    lorafold.merge(base, adapter, out := tmp_path / "out")
    before, after, name = read_tensors(base), read_tensors(out), f"{PLAIN}.weight"
    expected = plain.merged({name: before.pop(name)}, plain.factors([PLAIN]))
    plain.assert_same({name: after.pop(name)}, expected)
    assert as_bytes(after) == as_bytes(before)
    assert (out / "config.json").read_bytes() == (base / "config.json").read_bytes()
    assert lorafold.inspect(out).quantisation == method


@pytest.mark.one_case_in(3)
@pytest.mark.parametrize("allow_unmatched", [False, True])
@pytest.mark.parametrize("is_whole", [False, True])
def test_a_change_to_a_packed_layer_is_refused(base, method, allow_unmatched, is_whole, tmp_path):
    pairs = plain.factors([PLAIN] if is_whole else [PLAIN, PACKED])
    whole = {f"{PACKED}.weight": plain.noise(OUT, IN)} if is_whole else {}
    adapter = plain.save_peft(tmp_path / "a", pairs, whole, modules_to_save=["mlp"] * is_whole)
    with pytest.raises(LorafoldError, match=rf"is quantised \({method}\).*{PACKED}"):
        lorafold.merge(base, adapter, allow_unmatched=allow_unmatched, dry_run=True)
    assert lorafold.merge(base, adapter, skip="mlp").tensors.keys() == read_tensors(base).keys()


def test_commands_that_need_every_value_are_refused(base, adapter, method, tmp_path):
    for options in ({"dtype": "float32"}, {"quantize": "fp8"}, {"like": base}):
        with pytest.raises(LorafoldError, match=rf"is quantised \({method}\)"):
            lorafold.merge(base, adapter, **options)
    with pytest.raises(LorafoldError, match=rf"is quantised \({method}\)"):
        lorafold.extract(base, base, tmp_path / "out", rank=2)


@pytest.mark.parametrize(
    ("layer", "key", "shape"), [("lm_head", "weight", (OUT, IN)), (PACKED, "scales", (OUT, 1))]
)
def test_neither_a_packed_head_nor_a_scale_is_replaced(layer, key, shape, tmp_path):
    base = save(tmp_path / "base", "new_qweight", layer)
    whole = {f"{layer}.{key}": plain.noise(*shape)}
    adapter = plain.save_peft(
        tmp_path / "a", plain.factors([PLAIN]), whole, modules_to_save=[layer]
    )
    with pytest.raises(LorafoldError, match=rf"goes with {layer}\.qweight"):
        lorafold.merge(base, adapter)


@pytest.mark.parametrize(
    "settings",
    [
        {"transform_config": {"config_groups": {"R1": {}}}},
        {"meta": {"rotation": "hadamard"}},
        {"algo_config": [{"name": "quarot"}]},
        {"quant_method": "spinquant"},
        {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {"R1": {}}}},
    ],
)
def test_a_rotated_model_has_no_plain_tensors(settings, adapter, tmp_path):
    with pytest.raises(LorafoldError, match="and rotated"):
        lorafold.merge(save(tmp_path / "base", "new_fp4", **settings), adapter)


def test_a_scheme_that_packs_nothing_is_about_the_floats(adapter, tmp_path):
    tensors, settings = {f"{PLAIN}.weight": plain.noise(OUT, IN)}, {"quant_method": "bitnet"}
    base = plain.save_model(tmp_path / "base", tensors, quantization_config=settings)
    with pytest.raises(LorafoldError, match=r"is quantised \(bitnet\)"):
        lorafold.merge(base, adapter)


@pytest.mark.parametrize("rotation", [None, "hadamard"])
def test_a_pipeline_s_component_is_judged_by_its_own_config(rotation, tmp_path):
    base = save(tmp_path / "pipe" / "unet", "hqq", rotation=rotation).parent
    (base / "model_index.json").write_text('{"unet": ["diffusers", "Toy"]}')
    adapter = plain.save_peft(tmp_path / "adapter", plain.factors([f"unet.{PLAIN}"]))
    if rotation:
        with pytest.raises(LorafoldError, match="and rotated"):
            lorafold.merge(base, adapter, tmp_path / "out")
        return
    lorafold.merge(base, adapter, tmp_path / "out")
    old, new = plain.listing(base), plain.listing(tmp_path / "out")
    assert [path.name for path in old if old[path] != new[path]] == ["model.safetensors"]
