"""What every integer format does, against independent packing and float64 arithmetic."""

import json
import pickle
import subprocess
import sys
import zipfile
from dataclasses import replace

import pytest
import torch

import lorafold
from lorafold.merging import recipes, slice_writer
from lorafold.models.opening import open_model
from lorafold.quantisation import bit_packing, slices
from lorafold.storage.hub import HubAccess
from lorafold.storage.tensors import MemoryTensor
from tests.quantisation import integers
from tests.quantisation.integers import FORMATS, LAYER
from tests.support import models, plain, widths

each_format = pytest.mark.parametrize("form", FORMATS, ids=repr)
KINDS = [
    integers.CompressedTensors(is_symmetric=False),
    integers.Gptq(has_act_order=True),
    integers.Awq(),
    integers.Mlx(),
]
each_kind = pytest.mark.parametrize("form", KINDS, ids=repr)
WEIGHT = f"{LAYER}.weight"


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    """Cuts even these small weights into several tasks of several tiles."""
    monkeypatch.setitem(recipes._TILE_ELEMENTS, "cpu", 200)
    monkeypatch.setattr(recipes, "TASK_BYTES", 1800)
    monkeypatch.setattr(slices, "_BAND_BYTES", 1000)
    monkeypatch.setattr(slices, "_SKIPPED_BYTES", 100)
    monkeypatch.setattr(slice_writer, "_JOINED_BYTES", 500)


def job(folder, form, size=0.05):
    tensors = form.tensors() | {"norm.weight": plain.noise(5, dtype=torch.float16)}
    pairs = {n: (up * size, down) for n, (up, down) in plain.factors([LAYER], form.shape).items()}
    target = plain.merged({WEIGHT: form.decode(tensors)[0]}, pairs)[WEIGHT]
    base = plain.save_model(folder / "base", tensors, **form.config)
    return base, plain.save_peft(folder / "adapter", pairs), target


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("count", [1, 31, 64, 75])
def test_codes_of_any_width_form_one_stream_of_bits(bits, count):
    codes = integers.drawn(0, 2**bits, 5, count).byte()
    words = integers.words(codes, bits)
    assert torch.equal(bit_packing.pack_bits(codes, bits, torch.int32), words)
    assert torch.equal(bit_packing.unpack_bits(words, bits, count), codes)


@pytest.mark.one_case_in(4)
@each_format
def test_dtype_decodes_it_and_drops_its_scales_and_config(form, tmp_path):
    base, adapter, target = job(tmp_path, form)
    lorafold.merge(base, adapter, out := tmp_path / "out", dtype="float32")
    expected = {WEIGHT: target, "norm.weight": models.read_tensors(base)["norm.weight"]}
    plain.assert_same(models.read_tensors(out), expected)
    assert "quantization" not in (out / "config.json").read_text()


@pytest.mark.one_case_in(3)
@each_format
@pytest.mark.parametrize(("rounding", "steps"), [("nearest", 0.501), ("stochastic", 1.001)])
def test_it_stays_in_its_format_within_a_step_of_the_target(form, rounding, steps, tmp_path):
    base, adapter, target = job(tmp_path, form)
    lorafold.merge(base, adapter, out := tmp_path / "out", rounding=rounding)
    before, after = models.read_tensors(base), models.read_tensors(out)
    assert {n: (t.dtype, t.shape) for n, t in after.items()} == {
        n: (t.dtype, t.shape) for n, t in before.items()
    }
    values, step = form.decode(after)
    assert ((values - target).abs() <= steps * step).all()
    assert step.mean() < 4 * form.decode(before)[1].mean()
    assert json.loads((out / "config.json").read_text()) == {"model_type": "toy"} | form.config


@pytest.mark.one_case_in(6)
@each_format
def test_a_zero_update_gives_the_same_bytes(form, tmp_path):
    base, adapter, _ = job(tmp_path, form, size=0)
    lorafold.merge(base, adapter, tmp_path / "out", rounding="stochastic")
    plain.assert_same(models.read_tensors(tmp_path / "out"), models.read_tensors(base), 0)


@each_format
def test_it_gets_new_scales_from_parts_that_are_all_zeros(form, tmp_path):
    weight = open_model(job(tmp_path, form)[0], HubAccess()).weights[WEIGHT]
    tensors = {
        key: part.load().clone()
        if key.endswith(("g_idx", "_shape"))
        else torch.zeros_like(part.load())
        for key, part in weight.parts.items()
    }
    parts = {
        key: MemoryTensor(part.dtype, part.shape, key, "zeros", tensor=tensors[key])
        for key, part in weight.parts.items()
    }
    weight, target, rows = (
        replace(weight, parts=parts),
        plain.noise(*form.shape),
        range(form.shape[0]),
    )
    target[1], target[2], target[3] = 0, target[2].abs() + 1, -target[3].abs() - 1
    peak = target.abs().max().item() if weight.has_tensor_scale else None
    grid = weight.read(rows).grid.afresh(target, peak)
    codes = grid.nearest(target)
    for key, piece in zip(parts, weight.pack(rows, grid, codes), strict=True):
        if piece:
            tensors[key] = piece.values.reshape(tensors[key].shape)
    values, step = form.decode(tensors)
    torch.testing.assert_close(values.float(), grid.decode(codes))
    assert (values - target).norm() < 0.4 * step.norm()


@each_kind
def test_an_adapter_may_replace_a_weight_and_the_bias_beside_it(form, tmp_path):
    tensors = form.tensors() | form.tensors("layers.1.proj")
    tensors[f"{LAYER}.bias"] = plain.noise(form.shape[0], dtype=torch.float16)
    new = {WEIGHT: plain.noise(*form.shape) / 100, f"{LAYER}.bias": torch.ones(form.shape[0])}
    base = plain.save_model(tmp_path / "base", tensors, **form.config)
    pairs = plain.factors(["layers.1.proj"], form.shape)
    adapter = plain.save_peft(tmp_path / "adapter", pairs, new, modules_to_save=[LAYER])
    result = lorafold.merge(base, adapter).tensors
    assert widths.distance(form.decode(result)[0], new[WEIGHT]) < 0.12
    assert torch.equal(result[f"{LAYER}.bias"], torch.ones(form.shape[0]).half())


@each_kind
def test_it_can_be_the_model_of_like(form, tmp_path):
    template, adapter, target = job(tmp_path, form)
    tensors = models.read_tensors(template)
    floats = {WEIGHT: form.decode(tensors)[0].float(), "norm.weight": tensors["norm.weight"]}
    base = plain.save_model(tmp_path / "floats", floats)
    lorafold.merge(base, adapter, out := tmp_path / "out", like=template)
    values, step = form.decode(models.read_tensors(out))
    assert (values - target).norm() < 0.4 * step.norm()
    assert (out / "config.json").read_text() == (template / "config.json").read_text()


@each_kind
def test_an_archive_gets_the_same_tensors_and_a_weight_can_be_pickled(form, tmp_path):
    base, adapter, _ = job(tmp_path, form)
    expected = lorafold.merge(base, adapter, rounding="stochastic").tensors
    if not isinstance(form, integers.Mlx):  # an archive has no uint32
        lorafold.merge(base, adapter, out := tmp_path / "out.bin", rounding="stochastic")
        assert zipfile.ZipFile(out).testzip() is None
        plain.assert_same(torch.load(out), expected, 0)
    weight = open_model(base, HubAccess()).weights[WEIGHT]
    assert torch.equal(pickle.loads(pickle.dumps(weight)).load(), weight.load())


@pytest.mark.slow
def test_inspect_names_each_scheme_without_torch(tmp_path):
    bases = [str(job(tmp_path / str(n), form)[0]) for n, form in enumerate(KINDS)]
    script = (
        f"import lorafold, sys; print([lorafold.inspect(base).quantisation for base in {bases}]);"
        "assert 'torch' not in sys.modules"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == str(["compressed-tensors int4", "GPTQ int4", "AWQ int4", "MLX int4"])
