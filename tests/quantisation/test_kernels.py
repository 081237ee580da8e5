"""The compiled kernels change nothing about an 8-bit merge but its speed."""

import sys

import gguf
import numpy as np
import pytest
import torch

import lorafold
from lorafold.errors import InputError, UsageError
from lorafold.merging import recipes
from lorafold.quantisation.kernels import compiling, fp8, q8
from tests.support import plain, quantised
from tests.support.kernels import use_kernels, use_no_kernels

SHAPE = (200, 256)
FP8_SCALES = {
    "tensor": ("scale_weight", ()),
    "rows": ("weight_scale", (200, 1)),
    "blocks": ("weight_scale_inv", (2, 2)),
}


@pytest.fixture(autouse=True)
def as_in_a_new_process_with_small_tiles(monkeypatch):
    monkeypatch.setitem(recipes._TILE_ELEMENTS, "cpu", 15 * SHAPE[1])
    monkeypatch.setattr(recipes, "TASK_BYTES", 80 * SHAPE[1])
    monkeypatch.delenv("LORAFOLD_COMPILED", raising=False)
    monkeypatch.setattr(q8, "_CODE", compiling.LazyCode("q8.ll"))
    fp8._code.cache_clear()
    yield
    fp8._code.cache_clear()


@pytest.fixture
def calls(monkeypatch):
    """The names of the kernels that have succeeded on some tile."""
    names, run = set(), compiling.MachineCode.run

    def noted(self, name, *arguments):
        if succeeded := run(self, name, *arguments):
            names.add(name)
        return succeeded

    monkeypatch.setattr(compiling.MachineCode, "run", noted)
    return names


def save_base(folder, kind, is_damaged=False):
    if kind == "Q8_0":
        blocks = gguf.quantize(plain.noise(*SHAPE).numpy(), quantised.Type.Q8_0)
        if is_damaged:
            blocks.view(np.float16)[150, 0] = np.nan
        tensors = {"a.weight": torch.from_numpy(blocks)}
        return quantised.write(folder / "base.gguf", tensors, "flux", quantised.Type.Q8_0)
    ending, shape = FP8_SCALES[kind]
    codes = (plain.noise(*SHAPE) * 150).clamp(-448, 448)
    if is_damaged:
        codes[150, 7] = torch.nan
    tensors = {"a.weight": codes.to(torch.float8_e4m3fn), f"a.{ending}": torch.full(shape, 0.007)}
    return plain.save_model(folder / "base", tensors)


def save_adapter(folder):
    """An adapter that leaves some rows as they are."""
    pairs = plain.factors(["a"], SHAPE)
    pairs["a"][0][40:45] = 0
    return plain.save_peft(folder / "adapter", pairs)


@pytest.fixture(params=["Q8_0", *FP8_SCALES])
def kind(request):
    return request.param


@pytest.fixture
def merge(kind, tmp_path):
    """A function that merges, and gives the output's bytes and the loss to rounding."""
    base, adapter = save_base(tmp_path, kind), save_adapter(tmp_path)
    out = tmp_path / ("out.gguf" if kind == "Q8_0" else "out.safetensors")

    def run(strength=1.0, **options):
        report = lorafold.merge(base, (adapter, strength), out, force=True, **options)
        return out.read_bytes(), report.rounding

    return run


@pytest.mark.parametrize("strength", [0.01, 1.0, 30.0])
def test_a_merge_has_the_same_bytes_and_loss_with_the_kernels(merge, strength, calls, monkeypatch):
    use_no_kernels(monkeypatch)
    expected = merge(strength)
    assert not calls
    use_kernels(monkeypatch)
    assert merge(strength) == expected
    assert calls == {"decode", "encode"}


def test_the_kernels_take_over_only_once_enough_has_been_done(merge, calls, monkeypatch):
    use_kernels(monkeypatch)
    monkeypatch.delenv("LORAFOLD_COMPILED")
    expected = merge()
    assert not calls
    monkeypatch.setattr(compiling, "_WORTHWHILE_ELEMENTS", 0)
    assert merge() == expected
    assert calls


def test_a_large_merge_needs_no_llvmlite(merge, calls, monkeypatch):
    expected = merge()
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    monkeypatch.setattr(compiling, "_WORTHWHILE_ELEMENTS", 0)
    assert merge() == expected
    assert not calls


def test_insisting_on_the_kernels_without_llvmlite_names_the_extra(merge, monkeypatch):
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    monkeypatch.setenv("LORAFOLD_COMPILED", "1")
    with pytest.raises(UsageError, match=r"lorafold\[fast\]"):
        merge()


def test_a_run_that_began_without_the_kernels_is_resumed_with_them(merge, monkeypatch):
    def interrupt(stage, done, total):
        if done:
            raise KeyboardInterrupt

    use_no_kernels(monkeypatch)
    expected = merge(resume=True)
    with pytest.raises(KeyboardInterrupt):
        merge(resume=True, progress=interrupt, workers=1)
    use_kernels(monkeypatch)
    assert merge(resume=True) == expected


def test_the_kernels_let_no_nan_through(kind, tmp_path, monkeypatch):
    use_kernels(monkeypatch)
    base = save_base(tmp_path, kind, is_damaged=True)
    with pytest.raises(InputError, match="NaN"):
        lorafold.merge(base, save_adapter(tmp_path), tmp_path / "out")


def test_arrays_that_do_not_fit_never_reach_the_machine_code(monkeypatch):
    use_kernels(monkeypatch)
    blocks = np.zeros((4, 34), np.uint8)
    for stored, tile in ((blocks, torch.empty(3, 32)), (blocks[::2], torch.empty(2, 32))):
        with pytest.raises(ValueError, match="do not fit"):
            q8.decode_into(stored, tile)
