"""Small tensors are merged in batches, with the results and the errors of tasks of their own."""

import pickle
import random
from dataclasses import astuple
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

import lorafold
from lorafold.errors import InputError, OutputError
from lorafold.merging import batches, tasks
from tests.support import plain

BLOCKS, SHAPE = 200, (24, 40)
NAMES = plain.projections(BLOCKS)


def saved(folder, tensors=None, pairs=None):
    tensors = tensors or plain.base_tensors(BLOCKS, torch.bfloat16, SHAPE)
    pairs = pairs or plain.factors(NAMES, SHAPE)
    return plain.save_model(folder / "base", tensors), plain.save_peft(folder / "adapter", pairs)


def one_by_one():
    return patch.object(batches, "_member", lambda *_: None)


@pytest.mark.one_case_in(6)
@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_shapes_types_and_adapters_gives_the_float64_result(tmp_path, seed):
    chance = random.Random(seed)
    shapes = [(chance.randint(1, 150), chance.randint(1, 150)) for _ in range(3)]
    types = chance.sample([torch.bfloat16, torch.float16, torch.float32], 2)
    tensors, first, second = {"steps": torch.tensor([2**40 + 1])}, {}, {}
    for number, name in enumerate(NAMES):
        shape = chance.choice(shapes)
        tensors[f"{name}.weight"] = plain.noise(*shape, seed=number, dtype=chance.choice(types))
        for pairs, rank in ((first, 3), (second, 5)):
            if chance.random() < 0.7:
                pair = plain.factors([name], shape, rank, seed=number)[name]
                pairs[name] = tuple(factor.to(chance.choice(types)) for factor in pair)
    base, adapter = saved(tmp_path, tensors, first)
    adapters = [adapter, (plain.save_peft(tmp_path / "second", second), -0.5)]
    exact = plain.merged(plain.merged(tensors, first), second, -0.5 * plain.ALPHA / 5)

    lorafold.merge(base, adapters, tmp_path / "out")
    result = load_file(tmp_path / "out" / "model.safetensors")
    assert torch.equal(result.pop("steps"), tensors["steps"])
    for name, values in result.items():
        assert values.dtype == tensors[name].dtype
        half_step = torch.finfo(values.dtype).eps / 2
        torch.testing.assert_close(values.double(), exact[name], rtol=half_step, atol=1e-5)


@pytest.mark.one_case_in(4)
@pytest.mark.parametrize(
    "options", [{}, {"rounding": "stochastic"}, {"dtype": "float16"}, {"strength": "0.5..1"}]
)
def test_batches_give_the_bytes_and_the_loss_of_single_tasks(tmp_path, options):
    inputs = saved(tmp_path)
    with one_by_one():
        alone = lorafold.merge(*inputs, **options)
    with patch.object(tasks.MergeTask, "run", side_effect=AssertionError):
        batched = lorafold.merge(*inputs, **options)
    plain.assert_same(batched.tensors, alone.tensors, 0)
    assert astuple(batched.rounding)[1:] == pytest.approx(astuple(alone.rounding)[1:], rel=1e-4)


def test_the_bytes_depend_on_neither_workers_nor_shards_nor_pickling(tmp_path):
    inputs, run = saved(tmp_path), batches.MergeBatch.run
    expected = lorafold.merge(*inputs, dtype="float32", workers=1).tensors

    def run_a_copy(task, sink):
        assert len({sink.offsets[name].path for name in task.outputs}) == 1  # one lane on Ray
        return run(pickle.loads(pickle.dumps(task)), sink)

    with patch.object(batches.MergeBatch, "run", run_a_copy):
        lorafold.merge(*inputs, tmp_path / "out", dtype="float32", workers=3, max_shard_size="90kB")
    shards = map(load_file, (tmp_path / "out").glob("*.safetensors"))
    plain.assert_same({n: t for shard in shards for n, t in shard.items()}, expected, 0)


def test_the_number_of_tasks_does_not_grow_with_the_number_of_tensors(tmp_path):
    calls = []
    lorafold.merge(*saved(tmp_path), progress=lambda *call: calls.append(call))
    assert 10 < len(calls) < 50


def test_a_factor_that_is_not_finite_is_named(tmp_path):
    pairs = plain.factors(NAMES, SHAPE)
    pairs[NAMES[77]][1][1, 2] = torch.nan
    with pytest.raises(InputError, match=r"layers\.77\.proj\.lora_A\.weight holds NaN"):
        lorafold.merge(*saved(tmp_path, pairs=pairs), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_weight_that_overflows_is_named(tmp_path):
    pairs = plain.factors(NAMES, SHAPE)
    pairs[NAMES[77]][0].mul_(1e6)
    with pytest.raises(OutputError, match=r"layers\.77\.proj\.weight overflows float16"):
        lorafold.merge(*saved(tmp_path, pairs=pairs), tmp_path / "out", dtype="float16")


def test_an_infinity_of_the_base_stays_and_its_neighbours_are_merged(tmp_path):
    tensors = plain.base_tensors(BLOCKS, torch.bfloat16, SHAPE)
    tensors["layers.77.proj.weight"][0, 0] = -torch.inf
    lorafold.merge(*saved(tmp_path, tensors), tmp_path / "out.pth")
    exact = plain.merged(tensors, plain.factors(NAMES, SHAPE))
    plain.assert_same(torch.load(tmp_path / "out.pth"), exact, 2**-8)


@pytest.mark.parametrize("is_batched", [True, False])
def test_a_sample_of_each_task_estimates_the_loss(tmp_path, is_batched):
    shape, names = (256, 192), plain.projections(20)
    tensors = plain.base_tensors(20, torch.bfloat16, shape)
    base, adapter = saved(tmp_path, tensors, plain.factors(names, shape))
    inputs = base if is_batched else tensors, (adapter, 1e-3)
    whole = lorafold.merge(*inputs).rounding
    with patch.object(tasks, "_MEASURED_ELEMENTS", whole.sampled // 16):
        part = lorafold.merge(*inputs).rounding
    assert whole.sampled / 20 < part.sampled < whole.sampled / 14
    for field in ("kept", "error", "unchanged"):
        assert getattr(part, field) == pytest.approx(getattr(whole, field), rel=0.03)
