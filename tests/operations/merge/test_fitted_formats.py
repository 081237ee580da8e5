"""Every format is fitted to made-up inputs, and is then decoded without lorafold."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

import lorafold
from lorafold.calibration.causal.uses import StoredMatrix
from lorafold.operations.merge import api, fitting
from lorafold.operations.merge.calibrating import TextScores
from lorafold.operations.merge.staging import StagedMerge, output_key
from lorafold.quantisation.fitting.inputs import LayerInputs
from lorafold.quantisation.fitting.metric import InputMetric
from tests.quantisation import integers, small_floats, test_stacks
from tests.support import ggml_blocks, plain, quantised
from tests.support.models import read_tensors


def inputs(width, tokens, seed):
    """Inputs of which a few directions are far stronger than the rest."""
    strong = plain.noise(tokens, 5, seed=seed) @ plain.noise(5, width, seed=99)
    return strong + 0.3 * plain.noise(tokens, width, seed=seed + 10)


def gathered(rows, batch=40):
    found = LayerInputs(rows.shape[1])
    for part in rows.split(batch):
        found.add(part)
    found.finish()
    return found


def output_error(values, target):
    return ((values - target).double() @ inputs(target.shape[-1], 300, 3).double().T).square().sum()


@pytest.fixture
def merge(monkeypatch, tmp_path):
    """Merges with plain rounding or with a fit, in which the last expert gets no token."""
    monkeypatch.setitem(fitting._TILE_ELEMENTS, "cpu", 2000)
    monkeypatch.setattr(fitting, "_LEAST_TILE_ROWS", 24)

    def run(base, adapter, name, is_transposed=False):
        @contextmanager
        def fitted(merged, base, texts, rounding, request, run):
            staged = StagedMerge(merged.plan, tmp_path)
            staged.compute(rounding, "cpu", run.runner)
            for key, weight in staged.model().decoded_tensors.items():
                recipe = merged.plan.recipes[output_key(key, weight)]
                if fit := fitting.WeightFit.of(recipe, weight, "cpu"):
                    width = weight.shape[-1 - is_transposed]
                    own = fitting.MatrixInputs(
                        InputMetric.of(gathered(inputs(width, 600, 1))),
                        gathered(inputs(width, 60, 2)),
                    )
                    experts = range(weight.shape[0] - 1) if len(weight.shape) == 3 else [None]
                    matrices = {StoredMatrix(key, e, is_transposed): own for e in experts}
                    tensors, sink = staged.new_files(recipe.outputs)
                    staged.tensors |= tensors if fit.write(matrices, sink, run.runner) else {}
            yield replace(merged, plan=staged.as_copies()), TextScores()

        lorafold.merge(base, adapter, tmp_path / f"plain-{name}", quantize="same")
        monkeypatch.setattr(api, "calibrated", fitted)
        lorafold.merge(base, adapter, tmp_path / name, quantize="same")
        return tmp_path / f"plain-{name}", tmp_path / name

    return run


def small_update(folder, layer, values):
    """An adapter that changes the values by a few percent, and its result."""
    ((up, down),) = plain.factors([layer], tuple(values.shape)).values()
    size = 0.03 * values.std().item() / (plain.ALPHA / plain.RANK * up @ down).std().item()
    pairs, name = {layer: (up * size, down)}, f"{layer}.weight"
    return plain.save_peft(folder / "adapter", pairs), plain.merged({name: values}, pairs)[name]


@pytest.mark.one_case_in(10)
@pytest.mark.parametrize("form", integers.FORMATS, ids=repr)
def test_integers(form, merge, tmp_path):
    base = plain.save_model(tmp_path / "base", tensors := form.tensors(), **form.config)
    adapter, target = small_update(tmp_path, integers.LAYER, form.decode(tensors)[0])
    before, after = (form.decode(read_tensors(own))[0] for own in merge(base, adapter, "out"))
    is_coarse = getattr(form, "strategy", "") == "tensor" or getattr(form, "bits", 4) == 2
    assert output_error(after, target) < (1 if is_coarse else 0.6) * output_error(before, target)


@pytest.mark.one_case_in(5)
@pytest.mark.parametrize("name", small_floats.FORMATS)
def test_small_floats(name, merge, tmp_path):
    kind = small_floats.FORMATS[name]
    tensors = small_floats.stored(kind, "a", small_floats.SHAPE)

    def decoded(stored):
        return kind.decode(small_floats.own(stored, "a"))[0]

    adapter, target = small_update(tmp_path, "a", decoded(tensors))
    results = merge(small_floats.saved(tmp_path / "base", kind, tensors), adapter, "out")
    before, after = (decoded(read_tensors(own)) for own in results)
    if "rotated" in name:  # which has no scaled grid
        assert torch.equal(after, before)
    else:
        assert output_error(after, target) < 0.6 * output_error(before, target)


@pytest.mark.one_case_in(10)
@pytest.mark.parametrize("kind", ggml_blocks.TYPES)
def test_gguf_types(kind, merge, tmp_path):
    blocks = ggml_blocks.by_lorafold(0.05 * plain.noise(40, 512), kind, tmp_path)
    base = quantised.write(
        tmp_path / "base.gguf", {"a.weight": blocks}, "flux", quantised.Type[kind]
    )
    adapter, target = small_update(tmp_path, "a", ggml_blocks.decoded(blocks, kind))
    results = (
        quantised.gguf.GGUFReader(own).tensors[0] for own in merge(base, adapter, "out.gguf")
    )
    before, after = (ggml_blocks.decoded(torch.tensor(own.data), kind) for own in results)
    assert output_error(after, target) < (1 if kind == "Q2_K" else 0.4) * output_error(
        before, target
    )


@pytest.mark.one_case_in(7)
@pytest.mark.parametrize("kind", test_stacks.STACKS)
def test_each_expert_that_has_inputs_is_fitted(kind, merge, tmp_path):
    base, floats, decode = test_stacks.bases(kind, tmp_path)
    adapter, is_transposed = (
        test_stacks.one_by_one(tmp_path / "a"),
        "qwen" not in test_stacks.STACKS[kind][1],
    )
    name = f"{test_stacks.PARENT}.down_proj"
    target = lorafold.merge(floats, adapter).tensors[name]
    results = merge(base, adapter, "out", is_transposed)
    before, after = (decode(read_tensors(own))[name] for own in results)
    errors = [
        output_error(*(t[0].T if is_transposed else t[0] for t in (own, target)))
        for own in (before, after)
    ]
    assert errors[1] < 0.8 * errors[0]
    assert torch.equal(after[2], before[2])


@pytest.mark.parametrize("tokens", [30, 700])
def test_inputs_give_the_same_sums_as_rows_and_as_moments(tokens):
    rows, errors = inputs(600, tokens, 0), plain.noise(7, 600)
    found, moments = gathered(rows), rows.double().T @ rows.double()
    torch.testing.assert_close(found.diagonal().double(), moments.diagonal(), rtol=1e-4, atol=0)
    torch.testing.assert_close(
        found.times(errors.T).double(), moments @ errors.double().T, rtol=1e-3, atol=1.0
    )
    assert found.output_error(errors) == pytest.approx(
        (rows @ errors.T).square().sum().item(), rel=1e-4
    )


def test_the_metric_gains_the_update_s_directions_and_solves_its_own_system():
    metric, update = (
        InputMetric.of(gathered(inputs(200, 900, 0))),
        plain.noise(50, 3) @ plain.noise(3, 200),
    )
    stressed, identity = metric.stressing(update.split(20)), torch.eye(200)
    gram = update.T @ update
    added = stressed.times(identity) - metric.times(identity)
    torch.testing.assert_close(added / added.trace(), gram / gram.trace(), atol=1e-4, rtol=0)

    errors = plain.noise(4, 200)
    found = stressed.shrunk(errors, 0.3)
    gradient = stressed.times(found) + 0.3 * (found - errors) * stressed.sizes**2
    assert gradient.norm() < 1e-3 * stressed.times(errors).norm()
