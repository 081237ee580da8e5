"""One adapter's own strength and alpha."""

import pytest
import torch

import lorafold
from lorafold.operations.named_adapters import parse_adapters
from tests.support import plain

NAMES = [f"blocks.{index}.proj" for index in range(3)]


def points(curve):
    return curve and curve.points


@pytest.mark.parametrize(
    ("given", "source", "strength", "curve", "alpha"),
    [
        ("a:-1e-1", "a", -0.1, None, None),
        ("a:alpha=16", "a", 1, None, ((0, 16),)),
        ("a:0.7:alpha=8..16", "a", 0.7, None, ((0, 8), (1, 16))),
        ("a:1..0.5", "a", 1, ((0, 1), (1, 0.5)), None),
        ("a:0:1,1:-2:alpha=0:4,1:8", "a", 1, ((0, 1), (1, -2)), ((0, 4), (1, 8))),
        (
            "hf://org/name@v1/a.safetensors:alpha=2",
            "hf://org/name@v1/a.safetensors",
            1,
            None,
            ((0, 2),),
        ),
        ("C:\\loras\\a:2", "C:\\loras\\a", 2, None, None),
        (("a", "1..0"), "a", 1, ((0, 1), (1, 0)), None),
        (("a", 0.5, 16), "a", 0.5, None, ((0, 16),)),
    ],
)
def test_the_spellings(given, source, strength, curve, alpha):
    for adapters in (given, [given]):
        [named] = parse_adapters(adapters)
        found = named.source, named.strength, points(named.strength_curve), points(named.alpha)
        assert found == (source, strength, curve, alpha)


@pytest.mark.parametrize("given", ["a:0.7:16", "a:alpha=", "a:alpha=16:0.7", "a:alpha=nan", "a:b"])
def test_an_unclear_spelling_is_refused(given):
    with pytest.raises(lorafold.LorafoldError, match=r"ADAPTER:0\.7:alpha=16|depths run"):
        parse_adapters(given)


def test_a_file_with_a_colon_in_its_name_is_taken_whole(tmp_path):
    (path := tmp_path / "run:2").touch()
    [whole, weighted] = parse_adapters([str(path), f"{path}:0.5:alpha=3"])
    assert (whole.source, whole.strength) == (str(path), 1)
    assert (weighted.source, weighted.strength) == (str(path), 0.5)


def without_alpha(rank, seed):
    shapes = {"lora_A": (rank, 6), "lora_B": (4, rank)}
    return {
        f"{name}.{role}": plain.noise(*shape, seed=seed + index)
        for index, name in enumerate(NAMES)
        for role, shape in shapes.items()
    }


def test_adapters_that_record_no_alpha_each_take_their_own():
    base = {f"{name}.weight": plain.noise(4, 6, seed=9) for name in NAMES}
    first, second = without_alpha(2, 0), without_alpha(3, 5)
    adapters = [(first, 0.5, 6), (second, "1..0")]
    report = lorafold.merge(base, adapters, alpha=12, strength="2..4")
    assert report.warnings == ()
    assert {module.scale_source for module in report.modules} == {":alpha=", "--alpha"}
    combined = lorafold.combine(adapters, alpha=12, strength="2..4", base=base, to="comfy")
    through_one = lorafold.merge(base, combined.tensors).tensors
    for index, name in enumerate(NAMES):
        one, two = (
            a[f"{name}.lora_B"].double() @ a[f"{name}.lora_A"].double() for a in (first, second)
        )
        update = (2 + index) * (0.5 * 6 / 2 * one + (1 - index / 2) * 12 / 3 * two)
        expected = (base[f"{name}.weight"] + update).float()
        torch.testing.assert_close(report.tensors[f"{name}.weight"], expected)
        torch.testing.assert_close(through_one[f"{name}.weight"], expected, atol=1e-4, rtol=1e-5)
    assert lorafold.verify(report.tensors, base, adapters, alpha=12, strength="2..4")
    with pytest.raises(lorafold.LorafoldError, match="ADAPTER:alpha=N"):
        lorafold.merge(base, adapters)


def test_an_alpha_that_nothing_takes_is_named():
    base = {"a.weight": plain.noise(4, 6)}
    report = lorafold.merge(base, ({"a.diff": plain.noise(4, 6, seed=1)}, 1, 8))
    assert any(":alpha= has no effect" in warning for warning in report.warnings)
