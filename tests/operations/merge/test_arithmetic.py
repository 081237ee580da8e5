"""Tiles, types, rounding and workers, against float64."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lorafold
from lorafold.merging import recipes
from tests.support import plain

NAME = "layers.0.proj"
WEIGHT = f"{NAME}.weight"


def small_tiles(elements):
    return patch.dict(recipes._TILE_ELEMENTS, cpu=elements)


@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    rank=st.integers(1, 9),
    strength=st.floats(-2, 2),
    tile=st.integers(1, 300),
)
def test_any_tiling_gives_the_float64_result(tmp_path_factory, shape, rank, strength, tile):
    tensors, pairs = plain.base_tensors(1, shape=shape), plain.factors([NAME], shape, rank)
    adapter = plain.save_peft(tmp_path_factory.mktemp("tiles") / "adapter", pairs)
    with small_tiles(tile), patch.object(recipes, "TASK_BYTES", 8 * tile):
        report = lorafold.merge(tensors, (adapter, strength))
    plain.assert_same(report.tensors, plain.merged(tensors, pairs, strength * plain.ALPHA / rank))


def test_a_high_rank_gets_taller_tiles_and_the_float64_result(tmp_path):
    shape, rank = (1000, 50), 64
    tensors, pairs = plain.base_tensors(1, shape=shape), plain.factors([NAME], shape, rank)
    adapter, heights, add = plain.save_peft(tmp_path / "adapter", pairs), [], torch.Tensor.addmm_

    def watched(values, *factors, **options):
        heights.append(len(values))
        return add(values, *factors, **options)

    with (
        small_tiles(1000),
        patch.object(recipes, "TASK_BYTES", 4 * 21_000),
        patch.object(torch.Tensor, "addmm_", watched),
    ):
        report = lorafold.merge(tensors, adapter)
    plain.assert_same(report.tensors, plain.merged(tensors, pairs, plain.ALPHA / rank))
    assert max(heights) == 120 and report.rounding.sampled == 50_000


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_several_adapters_are_rounded_once(job, tmp_path, dtype):
    tensors, other = plain.base_tensors(dtype=dtype), plain.factors([NAME], seed=1)
    second = plain.save_peft(tmp_path / "second", other)
    result = lorafold.merge(tensors, [job.adapter, (second, -0.5)]).tensors
    exact = plain.merged(plain.merged(tensors, job.pairs), other, -0.5 * plain.ALPHA / plain.RANK)
    assert torch.equal(result[WEIGHT], exact[WEIGHT].to(dtype))


def test_float64_stays_float64(job):
    tensors = plain.base_tensors(dtype=torch.float64)
    result = lorafold.merge(tensors, job.adapter).tensors
    plain.assert_same(result, plain.merged(tensors, job.pairs), 1e-13)


def test_a_type_is_given_to_floats_and_to_the_config_only(job, tmp_path):
    base = plain.save_model(tmp_path / "typed", job.tensors, torch_dtype="float32")
    report = lorafold.merge(base, job.adapter, dtype=torch.float16)
    assert {t.dtype for t in report.tensors.values()} == {torch.float16, torch.int64}
    assert report.tensors["steps"].item() == 2**40 + 1
    assert report.config_changes == {"torch_dtype": "float16"}


@pytest.fixture
def faint(tmp_path):
    """An update that is mostly below half a step of its bfloat16 base."""
    shape = (300, 200)
    tensors, pairs = plain.base_tensors(1, torch.bfloat16, shape), plain.factors([NAME], shape)
    update = 1e-4 * plain.ALPHA / plain.RANK * pairs[NAME][0].double() @ pairs[NAME][1].double()
    return tensors, (plain.save_peft(tmp_path / "faint", pairs), 1e-4), update


def test_the_report_measures_what_rounding_lost(faint):
    tensors, adapter, update = faint
    report = lorafold.merge(tensors, adapter)
    shown = report.tensors[WEIGHT].double() - tensors[WEIGHT].double()
    loss = report.rounding
    kept = (shown * update).sum() / update.square().sum()
    expected = [kept, (shown - update).norm() / update.norm(), (shown == 0).double().mean()]
    measured = [loss.kept, loss.error, loss.unchanged]
    assert measured == pytest.approx([value.item() for value in expected], rel=1e-3)
    assert loss.kept < 0.5 and "--dtype float32" in report.warnings[0]
    assert not lorafold.merge(tensors, adapter, dtype="float32").warnings


def test_stochastic_rounding_keeps_the_update_on_average(faint):
    tensors, adapter, update = faint
    result = lorafold.merge(tensors, adapter, rounding="stochastic").tensors[WEIGHT].double()
    before = tensors[WEIGHT].double()
    assert 0.9 < ((result - before) * update).sum() / update.square().sum() < 1.1
    assert ((result - before - update).abs() <= (before + update).abs() * 2**-7).all()


def test_bytes_depend_on_the_seed_and_not_on_the_workers(faint):
    def result(**options):
        with small_tiles(1000), patch.object(recipes, "TASK_BYTES", 4000):
            return lorafold.merge(*faint[:2], rounding="stochastic", **options).tensors[WEIGHT]

    assert torch.equal(result(workers=1), result(workers=5))
    assert not torch.equal(result(seed=1), result(seed=2))


def test_progress_rises_to_the_size_of_the_weights_and_side_files(job):
    calls = []
    lorafold.merge(job.base, job.adapter, job.out, progress=lambda *call: calls.append(call))
    total = sum(tensor.nbytes for tensor in job.tensors.values())
    total += (job.base / "config.json").stat().st_size
    assert calls == sorted(calls) and calls[-1] == ("Merging", total, total)


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_device_gives_the_same_result_or_is_named_as_absent(job, device):
    if getattr(torch, device).is_available():
        result = lorafold.merge(job.base, job.adapter, device=device).tensors
        plain.assert_same(result, job.expected)
    else:
        with pytest.raises(lorafold.LorafoldError, match=f"no device {device}"):
            lorafold.merge(job.base, job.adapter, device=device)
