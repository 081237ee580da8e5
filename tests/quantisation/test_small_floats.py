"""MXFP4, NVFP4, MXFP8 and ComfyUI's int8, against float64."""

import json
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file

import lorafold
from lorafold import deferred
from lorafold.errors import LorafoldError
from lorafold.merging import recipes
from lorafold.models.opening import open_model
from lorafold.quantisation.levels import Float4Levels, TableLevels
from lorafold.storage.hub import HubAccess
from tests.quantisation.small_floats import (
    FORMATS,
    PAIRS,
    SHAPE,
    as_bytes,
    assert_rounded,
    exact,
    marker,
    own,
    saved,
    stored,
)
from tests.support import plain
from tests.support.models import read_config, read_tensors


@pytest.fixture(autouse=True)
def small_tiles_and_tasks(monkeypatch):
    monkeypatch.setitem(recipes._TILE_ELEMENTS, "cpu", 50 * SHAPE[1])
    monkeypatch.setattr(recipes, "TASK_BYTES", 4 * 100 * SHAPE[1])


@pytest.fixture(params=FORMATS)
def kind(request):
    return FORMATS[request.param]


@pytest.fixture
def base(kind, tmp_path):
    tensors = stored(kind, "ab", SHAPE) | {"norm.weight": plain.noise(5)}
    return saved(tmp_path / "base", kind, tensors)


@pytest.fixture
def adapter(tmp_path):
    return plain.save_peft(tmp_path / "adapter", PAIRS)


def test_a_type_decodes_everything_and_drops_what_went_with_it(kind, base, adapter, tmp_path):
    lorafold.merge(base, adapter, tmp_path / "out", dtype="float32")
    expected = exact(kind, read_tensors(base)) | {"norm.weight": plain.noise(5)}
    plain.assert_same(read_tensors(tmp_path / "out"), expected)
    assert "quantization_config" not in read_config(tmp_path / "out")


@pytest.mark.one_case_in(4)
@pytest.mark.parametrize(
    ("strength", "rounding"), [(0.02, "nearest"), (9, "nearest"), (0.3, "stochastic")]
)
def test_a_merge_stays_in_the_format(kind, base, adapter, strength, rounding, tmp_path):
    lorafold.merge(base, (adapter, strength), tmp_path / "out", rounding=rounding)
    before, after = read_tensors(base), read_tensors(tmp_path / "out")
    old, new = as_bytes(before), as_bytes(after)
    assert {key: t[:2] for key, t in new.items()} == {key: t[:2] for key, t in old.items()}
    assert {key[:8] for key in old if old[key] != new[key]} == {"a.weight"}
    assert read_config(tmp_path / "out") == read_config(base)
    target = exact(kind, before, strength=strength)["a.weight"]
    assert_rounded(kind, after, "a", target, 1 if rounding == "nearest" else 2)
    again = lorafold.merge(base, (adapter, strength), rounding=rounding, workers=1)
    assert as_bytes(again.tensors) == new


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_a_zero_update_gives_the_same_bytes(base, rounding, tmp_path):
    untrained = {"a": (torch.zeros(SHAPE[0], 3), plain.noise(3, SHAPE[1]))}
    result = lorafold.merge(base, plain.save_peft(tmp_path / "a", untrained), rounding=rounding)
    assert as_bytes(result.tensors) == as_bytes(read_tensors(base))


def test_it_serves_as_a_template(kind, base, adapter, tmp_path):
    before = read_tensors(base)
    floats = {key: t.float() for key, t in exact(kind, before, pairs={}).items()}
    original = plain.save_model(tmp_path / "floats", floats | {"norm.weight": plain.noise(5)})
    after = lorafold.merge(original, adapter, like=base).tensors
    assert after.keys() == before.keys()
    for key, target in exact(kind, before).items():
        assert_rounded(kind, after, key[0], target)


@pytest.mark.parametrize("is_afresh", [True, False])
def test_parts_of_zeros_take_any_values(kind, is_afresh, tmp_path):
    tensors = stored(kind, "a", SHAPE)
    zeros = {k: t if "comfy" in k else torch.zeros_like(t) for k, t in tensors.items()}
    weight = open_model(saved(tmp_path / "zeros", kind, zeros), HubAccess()).weights["a.weight"]
    weight, rows = pickle.loads(pickle.dumps(weight)), range(SHAPE[0])
    target, grid = plain.noise(*SHAPE) / 50, weight.read(rows).grid
    peak = target.abs().max().item() if weight.has_tensor_scale else None
    grid = grid.afresh(target, peak) if is_afresh else grid.fitted_to(target)
    for key, piece in zip(weight.parts, weight.pack(rows, grid, grid.nearest(target)), strict=True):
        zeros[key] = piece.values.view_as(zeros[key])
    assert_rounded(kind, zeros, "a", target)
    decoded = grid.decode(grid.nearest(target)).double()
    torch.testing.assert_close(kind.decode(own(zeros, "a"))[0], decoded, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", ["modelopt NVFP4", "compressed-tensors NVFP4", "modelopt MXFP4"])
def test_refitted_scales_are_stored_exactly(name, tmp_path):
    kind, rows = FORMATS[name], range(SHAPE[0])
    tensors = stored(kind, "a", SHAPE)
    weight = open_model(saved(tmp_path / "base", kind, tensors), HubAccess()).weights["a.weight"]
    grid, codes = weight.read(rows)
    wanted = grid.scales * (0.7 + plain.noise(*grid.scales.shape) / 20)
    grid = grid.refitted(wanted)
    assert ((grid.scales / wanted - 1).abs() <= (1 / 3 if "MX" in name else 1 / 16)).all()
    for key, piece in zip(weight.parts, weight.pack(rows, grid, codes), strict=True):
        tensors[key] = piece.values.view_as(tensors[key])
    torch.testing.assert_close(kind.decode(own(tensors, "a"))[0].float(), grid.decode(codes))


def test_a_tensor_beside_the_codes_stops_only_what_needs_their_values(kind, adapter, tmp_path):
    tensors = stored(kind, "ab", SHAPE)
    base = saved(tmp_path / "a", kind, tensors | {"a.smoothing": torch.ones(SHAPE[1])})
    with pytest.raises(LorafoldError, match="smoothing"):
        lorafold.merge(base, adapter, dry_run=True)
    tensors["b.smoothing"] = torch.ones(SHAPE[1])
    result = lorafold.merge(base := saved(tmp_path / "b", kind, tensors), adapter).tensors
    assert as_bytes(own(result, "b")) == as_bytes(own(tensors, "b"))
    with pytest.raises(LorafoldError, match="smoothing"):
        lorafold.merge(base, adapter, dtype="float32")


def test_scales_of_another_shape_are_refused(kind, adapter, tmp_path):
    tensors = stored(kind, "a", SHAPE)
    tensors["a.weight_scale"] = torch.zeros(7, 5, dtype=tensors["a.weight_scale"].dtype)
    with pytest.raises(LorafoldError, match=r"is quantised|not known|does not tile"):
        lorafold.merge(saved(tmp_path / "base", kind, tensors), adapter)


@pytest.mark.parametrize("name", ["modelopt NVFP4", "modelopt MXFP4"])
def test_modelopt_s_own_file_may_be_the_only_config(name, adapter, tmp_path):
    base = plain.save_model(tmp_path / "base", tensors := stored(FORMATS[name], "ab", SHAPE))
    text = json.dumps({"producer": {"name": "modelopt"}, "quantization": {"quant_algo": name[-5:]}})
    (base / "hf_quant_config.json").write_text(text)
    lorafold.merge(base, adapter, tmp_path / "kept")
    lorafold.merge(base, adapter, tmp_path / "floats", dtype="float32")
    assert (tmp_path / "kept" / "hf_quant_config.json").read_text() == text
    assert not (tmp_path / "floats" / "hf_quant_config.json").exists()
    plain.assert_same(read_tensors(tmp_path / "floats"), exact(FORMATS[name], tensors))


@pytest.mark.parametrize("name", ["comfy NVFP4", "comfy MXFP8"])
@pytest.mark.parametrize("shape", [(200, 72), (129, 35), (7, 64)])
def test_comfy_s_padding_is_no_part_of_the_weight(name, shape, tmp_path):
    kind, pairs = FORMATS[name], plain.factors(["a"], shape)
    base = saved(tmp_path / "base", kind, tensors := stored(kind, "a", shape))
    adapter, inside = plain.save_peft(tmp_path / "adapter", pairs), tuple(map(slice, shape))
    target = kind.decode(own(tensors, "a"))[0]
    target[inside] = plain.merged({"a.weight": target[inside]}, pairs)["a.weight"]
    decoded = lorafold.merge(base, adapter, dtype="float32").tensors
    plain.assert_same(decoded, {"a.weight": target[inside]})
    assert_rounded(kind, lorafold.merge(base, adapter).tensors, "a", target)


@pytest.mark.parametrize(("height", "extra"), [(384, {}), (32, {"a.bias": torch.ones(32)})])
def test_a_dead_last_row_is_not_taken_for_padding(height, extra, tmp_path):
    tensors = stored(FORMATS["comfy NVFP4"], "a", (height, 32)) | extra
    tensors["a.weight"][-1] = 0
    adapter = plain.save_peft(tmp_path / "adapter", plain.factors(["a"], (height, 32)))
    assert len(lorafold.merge(tensors, adapter, dtype="float32").tensors["a.weight"]) == height


@pytest.mark.parametrize("name", ["comfy NVFP4", "comfy MXFP8", "comfy int8 rotated"])
def test_comfy_s_header_serves_as_its_markers(name, adapter, tmp_path):
    tensors = stored(FORMATS[name], "ab", SHAPE)
    layers = {n: json.loads(bytes(tensors.pop(f"{n}.comfy_quant").tolist())) for n in "ab"}
    header = {"_quantization_metadata": json.dumps({"layers": layers})}
    prefixed = {f"model.diffusion_model.{key}": tensor for key, tensor in tensors.items()}
    save_file(prefixed, base := tmp_path / "base.safetensors", header)
    lorafold.merge(base, adapter, out := tmp_path / "out.safetensors", dtype="float32")
    result = {key.removeprefix("model.diffusion_model."): t for key, t in load_file(out).items()}
    plain.assert_same(result, exact(FORMATS[name], tensors))
    save_file(prefixed, base, header | {"quantization_config": "{}"})
    with pytest.raises(LorafoldError, match="by modelopt"):
        lorafold.merge(base, adapter)


@pytest.mark.parametrize(
    "fields",
    [
        {"format": "convrot_w4a4"},
        {"format": "int8_tensorwise", "quarot": True},
        {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 32},
    ],
)
def test_comfy_s_other_formats_are_copied_or_refused_by_name(fields, adapter, tmp_path):
    kind = FORMATS["comfy int8 by row"]
    tensors = stored(kind, "a", SHAPE) | stored(kind, "b", (SHAPE[0], SHAPE[1] // 2))
    tensors["b.comfy_quant"] = marker(**fields)
    assert as_bytes(own(lorafold.merge(tensors, adapter).tensors, "b")) == as_bytes(
        own(tensors, "b")
    )
    with pytest.raises(LorafoldError, match=f"marked as {fields['format']}"):
        lorafold.merge(tensors, plain.save_peft(tmp_path / "b", plain.factors(["b"], SHAPE)))


def test_an_update_to_one_input_reaches_all_the_rotated_codes(tmp_path):
    kind, down = FORMATS["comfy int8 rotated"], torch.eye(3, SHAPE[1])
    tensors, pairs = stored(kind, "a", SHAPE), {"a": (plain.noise(SHAPE[0], 3) / 10, down)}
    result = lorafold.merge(tensors, plain.save_peft(tmp_path / "adapter", pairs)).tensors
    assert_rounded(kind, result, "a", exact(kind, tensors, "a", pairs)["a.weight"])


@pytest.mark.parametrize("levels", [Float4Levels(), TableLevels([3, -1.7, 0.01, 0, 0.4, 0, 2.2])])
def test_a_table_gives_the_nearest_level(levels):
    positions = torch.cat([4 * plain.noise(5000), torch.arange(-32, 32) / 4])
    distances = (positions[:, None] - torch.tensor(levels.table)).abs().amin(1)
    chosen = levels.decode(levels.nearest(positions.clone()))
    assert torch.equal((chosen - positions).abs(), distances)


@pytest.mark.parametrize("name", ["compressed-tensors MXFP4", "compressed-tensors MXFP8"])
def test_a_torch_without_the_type_of_the_scales_is_named(name, tmp_path, monkeypatch):
    base = saved(tmp_path / "base", FORMATS[name], stored(FORMATS[name], "ab", SHAPE))
    adapter = plain.save_peft(tmp_path / "adapter", PAIRS)
    monkeypatch.setattr(deferred.torch, "float8_e8m0fnu", None, raising=False)
    with pytest.raises(LorafoldError, match=r"install torch 2\.7 or later"):
        lorafold.merge(base, adapter, tmp_path / "out")
    assert not (tmp_path / "out").exists()
