"""How ranks are chosen, and the random projections."""

from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save

import lorafold
from lorafold.errors import OutputError, UsageError
from lorafold.linalg import projections
from tests.support.single_files import adapter, error, truncated, updates

SHAPES = [(24, 14), (9, 31), (40, 33)]
OLD = adapter(shapes=SHAPES, rank=6, alpha=3.0)


def ranks(report):
    return [module.rank for module in report.modules]


@pytest.fixture(scope="module")
def choices():
    """The tensors and the least error of every choice of ranks."""
    before, found = updates(OLD), []
    for chosen in product(range(1, 7), repeat=3):
        tensors = dict(OLD)
        for stem, rank in zip(before, chosen, strict=True):
            tensors[f"{stem}.lora_up.weight"] = OLD[f"{stem}.lora_up.weight"][:, :rank].contiguous()
            tensors[f"{stem}.lora_down.weight"] = OLD[f"{stem}.lora_down.weight"][:rank]
        best = {s: truncated(before[s], rank) for s, rank in zip(before, chosen, strict=True)}
        found.append((tensors, error(best, before)))
    return found


@pytest.mark.one_case_in(5)
@pytest.mark.parametrize("limit", [1700, 2345, 3000, 4100, 10**6])
def test_a_size_limit_gets_the_least_error_that_fits(tmp_path, choices, limit):
    header = lorafold.resize(OLD, max_size=limit).metadata  # whose recipe takes some room
    lorafold.resize(OLD, out := tmp_path / "out.safetensors", max_size=limit)
    assert out.stat().st_size <= limit
    best = min(lost for tensors, lost in choices if len(save(tensors, header)) <= limit)
    assert error(updates(load_file(out)), updates(OLD)) == pytest.approx(best, abs=1e-6)


@pytest.mark.parametrize("bound", [0.0, 0.02, 0.1, 0.3, 0.6])
def test_an_error_limit_gets_the_smallest_file_that_keeps_to_it(choices, bound):
    report = lorafold.resize(OLD, max_error=bound)
    assert error(updates(report.tensors), updates(OLD)) <= bound
    least = min(len(save(own, report.metadata)) for own, lost in choices if lost <= bound + 1e-12)
    assert report.size_bytes == pytest.approx(least, abs=16)  # the headers differ in order


def test_an_error_limit_holds_after_rounding():
    old = adapter(shapes=[(60, 50)], rank=16, dtype=torch.bfloat16)
    for bound in (0.002, 0.004, 0.005, 0.008):
        report = lorafold.resize(old, max_error=bound)
        assert error(updates(report.tensors), updates(old)) <= bound


def test_ranks_cap_the_other_goals():
    report = lorafold.resize(adapter(), rank=3, conv_rank=2, max_error=0.001)
    assert ranks(report) == [3, 3, 2] and "above --max-error" in report.warnings[0]


def test_padding_spends_a_size_limit_on_one_rank():
    report = lorafold.resize(OLD, max_size=3000, pad=True)
    (rank,) = set(ranks(report))
    assert report.size_bytes <= 3000 < lorafold.resize(OLD, rank=rank + 1).size_bytes


def test_a_size_that_rank_1_exceeds_is_refused():
    with pytest.raises(OutputError, match="even at rank 1"):
        lorafold.resize(OLD, max_size=1000)


@pytest.mark.parametrize(
    ("rule", "rank"),
    [("sv_fro=0.9", 2), ("sv_fro=1", 4), ("sv_cumulative=0.9", 3), ("sv_ratio=3", 2)],
)
def test_a_rule_gives_the_least_rank_that_meets_it(rule, rank):
    values = torch.tensor([8.0, 4, 2, 1, 0])
    old = {"a.lora_up.weight": torch.eye(7, 5) * values, "a.lora_down.weight": torch.eye(5, 6)}
    assert ranks(lorafold.resize(old, rule=rule)) == [rank]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rank": 0},
        {"max_error": 5},
        {"max_error": 0.1, "max_size": "1MB"},
        {"max_size": "big"},
        {"rule": "sv_fro=95"},
        {"rank": 2, "method": "qr"},
        {"rank": 2, "density": 0},
        {"max_error": 0.1, "method": "gaussian"},
    ],
)
def test_wrong_usage_is_refused(options):
    with pytest.raises(UsageError):
        lorafold.resize(OLD, **options)


@pytest.mark.slow_except("None")
@pytest.mark.parametrize("density", [None, 0.01, 0.1, 1])
def test_projections_are_unbiased_and_have_no_empty_row(density):
    generator = torch.Generator().manual_seed(0)
    matrices = torch.stack(
        [
            projections.sparse(3, 8, density, generator)
            if density
            else projections.gaussian(3, 8, generator)
            for _ in range(8000)
        ]
    )
    assert matrices.any(2).all()
    assert ((matrices.mT @ matrices).mean(0) - torch.eye(8)).abs().max() < 0.06


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gaussian", "sparse"])
def test_projected_updates_average_to_the_original_over_seeds(method):
    old = adapter(shapes=SHAPES[:1], rank=6, alpha=2.0)
    results = [lorafold.resize(old, rank=2, method=method, seed=seed) for seed in range(400)]
    ((stem, update),) = updates(old).items()
    mean = torch.stack([updates(result.tensors)[stem] for result in results]).mean(0)
    assert error({stem: mean}, {stem: update}) < 0.2
    worst = max(results, key=lambda result: result.error)
    assert worst.error == pytest.approx(error(updates(worst.tensors), {stem: update}), rel=1e-4)
    assert worst.svd_error == lorafold.resize(old, rank=2).error
    assert "worse than no adapter" in worst.warnings[0]
