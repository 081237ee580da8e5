"""The headline error counts what `--only` and `--skip` leave out."""

import math

import pytest
import torch

import lorafold
from tests.support import plain


def squares(pairs):
    scale = plain.ALPHA / plain.RANK
    return [float((scale * up.double() @ down.double()).norm()) ** 2 for up, down in pairs.values()]


@pytest.mark.parametrize("choice", [{"only": r"layers\.0"}, {"skip": [r"layers\.1", r"layers\.2"]}])
@pytest.mark.parametrize("to", ["peft", "comfy"])
def test_skipped_modules_count(job, choice, to):
    kept, *lost = squares(job.pairs)
    report = lorafold.convert(job.adapter, to=to, **choice)
    assert report.error == pytest.approx(math.sqrt(sum(lost) / (kept + sum(lost))), rel=1e-5)


def test_they_add_to_the_error_of_a_lower_rank_at_each_adapters_strength(job, tmp_path):
    other = plain.factors(["layers.7.proj"], seed=3)
    adapters = [(job.adapter, 0.5), (plain.save_peft(tmp_path / "other", other), -2)]
    report = lorafold.combine(adapters, rank=1, skip=r"layers\.7")
    updates = [
        0.5 * plain.ALPHA / plain.RANK * up.double() @ down.double()
        for up, down in job.pairs.values()
    ]
    values = torch.stack([torch.linalg.svdvals(update) for update in updates]).square()
    skipped = 4 * sum(squares(other))
    expected = math.sqrt((values[:, 1:].sum() + skipped) / (values.sum() + skipped))
    assert report.error == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("has_base", [False, True])
def test_a_trained_tensor_counts_with_its_change_or_else_whole(job, tmp_path, has_base, cli):
    change = plain.noise(7, plain.IN, seed=9)
    table = job.tensors["embed.weight"] + change
    adapter = plain.save_peft(tmp_path / "with table", job.pairs, {"embed.weight": table})
    report = lorafold.convert(
        adapter, to="comfy", skip="embed", base=job.base if has_base else None
    )
    lost = float((change if has_base else table).double().norm()) ** 2
    assert report.error == pytest.approx(
        math.sqrt(lost / (lost + sum(squares(job.pairs)))), rel=1e-5
    )
    shown = cli("convert", adapter, "--to", "comfy", "--skip", "embed", "--dry-run").out
    assert "of the update (by Frobenius norm), counting what was skipped" in " ".join(shown.split())
