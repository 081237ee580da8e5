"""`combine` says where strengths do not act as they do in a sum."""

import pytest
import torch

import lorafold
from tests.support import models, plain

BASE = {"a.weight": torch.zeros(60, 80)}


def adapter(layer="a"):
    factors = {"lora_A": plain.noise(2, 80), "lora_B": plain.noise(60, 2, seed=1)}
    return {f"unet.{layer}.{name}.weight": factor for name, factor in factors.items()}


def combined(strengths, method="ties", **options):
    """Combines an adapter with itself. Returns how many times it is in the result, and warnings."""
    report = lorafold.combine([(adapter(), s) for s in strengths], method=method, **options)
    ours, own = (lorafold.merge(BASE, a).tensors["a.weight"] for a in (report.tensors, adapter()))
    return float((ours * own).sum() / own.square().sum()), " ".join(report.warnings)


@pytest.mark.parametrize("strengths", [(0.5, 0.5), (0.7, 0.1), (0.25, 0.25, 0.25, 0.25)])
def test_ties_says_how_much_it_scales_the_update_and_what_undoes_that(strengths):
    mean = sum(strengths) / len(strengths)
    times, warnings = combined(strengths)
    assert times == pytest.approx(mean, rel=0.1) and f"about {mean:g} times" in warnings
    assert f"multiply each strength by {1 / mean:g}," in warnings
    times, warnings = combined([strength / mean for strength in strengths])
    assert times == pytest.approx(1, rel=0.1) and "--method" not in warnings


def test_the_strength_option_counts_too():
    assert "about 0.5 times" in combined((1, 1), strength=0.5)[1]
    assert "--method" not in combined((0.5, 0.5), strength=2)[1]


@pytest.mark.parametrize("method", ["sum", "dare"])
def test_the_other_methods_add_the_strengths(method):
    times, warnings = combined((0.5, 0.5), method)
    assert times == pytest.approx(1, rel=0.1) and "--method" not in warnings


def test_adapters_on_different_weights_are_not_averaged():
    report = lorafold.combine([(adapter("a"), 0.5), (adapter("b"), 0.5)], method="ties")
    assert not any("averages" in warning for warning in report.warnings)


def test_ties_says_that_a_negative_strength_does_not_subtract():
    times, warnings = combined((2, -1))
    assert times == pytest.approx(0.5, rel=0.1) and "does not subtract" in warnings


@pytest.fixture(scope="module")
def with_and_without_a_head(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    base = models.save_base(root / "base", "llama")
    config = models.lora(["q_proj"], modules_to_save=["lm_head"])
    headed = models.train(base, root / "headed", config)
    return headed.path, models.train(base, root / "bare", models.lora(["v_proj"])).path


@pytest.mark.parametrize(
    ("strengths", "options", "warns"),
    [
        ((0.5, 1), {}, True),
        ((-1, 1), {}, True),
        ((1, 1), {"strength": "1..0.5"}, True),
        ((1, 0.5), {}, False),
        ((2, 1), {"strength": 0.5}, False),
        ((0.5, 1), {"skip": "lm_head"}, False),
    ],
)
def test_a_warning_names_the_adapter_whose_saved_tensors_ignore_its_strength(
    strengths, options, warns, with_and_without_a_head
):
    report = lorafold.combine(list(zip(with_and_without_a_head, strengths, strict=True)), **options)
    found = [warning for warning in report.warnings if "no strength applies" in warning]
    assert len(found) == warns and all("headed holds 1 whole tensor" in text for text in found)
