"""Each kind of module comes out of ComfyUI's patcher as lorafold merges it, or gets a warning."""

import math
from functools import cache

import pytest
import torch

import lorafold
from lorafold.errors import UnsupportedError
from tests.support import comfyui
from tests.support.plain import noise

pytestmark = comfyui.needs_checkout

RANK = 3
# A module of Wan for each shape of weight.
PLACES = {
    "linear": "blocks.0.ffn.0",
    "square": "blocks.0.self_attn.q",
    "conv2d": "ref_conv",
    "conv3d": "patch_embedding",
}


def shapes_of(kind, outs, ins, *kernel):
    """The shapes of a module's tensors, by the endings of their keys."""
    ones, taps = [1] * len(kernel), math.prod(kernel)
    inner = outs // 4, ins // 2
    flat = {"_a": (outs, RANK), "_b": (RANK, ins * taps)}
    cored = {"_a": (RANK, outs), "_b": (RANK, ins)}
    core = (RANK, RANK, *kernel)
    return {
        "lora": {"lora_up.weight": (outs, RANK, *ones), "lora_down.weight": (RANK, ins, *kernel)},
        "tucker": {
            "lora_up.weight": (outs, RANK, *ones),
            "lora_mid.weight": core,
            "lora_down.weight": (RANK, ins, *ones),
        },
        "loha": {f"hada_w{n}{end}": shape for n in "12" for end, shape in flat.items()},
        "tucker loha": {f"hada_w{n}{end}": shape for n in "12" for end, shape in cored.items()}
        | {"hada_t1": core, "hada_t2": core},
        "whole lokr": {"lokr_w1": (4, 2), "lokr_w2": (*inner, *kernel)},
        "lokr": {
            "lokr_w1": (4, 2),
            "lokr_w2_a": (inner[0], RANK),
            "lokr_w2_b": (RANK, inner[1] * taps),
        },
        "thin lokr": {"lokr_w1_a": (4, 1), "lokr_w1_b": (1, 2), "lokr_w2": (*inner, *kernel)},
        "tucker lokr": {
            "lokr_w1": (4, 2),
            "lokr_t2": core,
            "lokr_w2_a": (RANK, inner[0]),
            "lokr_w2_b": (RANK, inner[1]),
        },
    }[kind]


KINDS = ("lora", "loha", "whole lokr", "lokr", "thin lokr", "tucker", "tucker loha", "tucker lokr")
CASES = [(k, place) for k in KINDS for place in PLACES if "conv" in place or "tucker" not in k]


@cache
def wan():
    settings = comfyui.WAN | {"model_type": "t2v", "num_layers": 1, "in_dim_ref_conv": 16}
    return comfyui.Pipeline("WAN21_T2V", settings)


class Case:
    """One module on one weight of a model."""

    def __init__(self, kind, place):
        self.pipeline, self.stem = wan(), f"diffusion_model.{PLACES[place]}"
        self.name = f"{self.stem}.weight"
        self.weight = self.pipeline.weights()[self.name]
        self.base = {self.name: self.weight}
        shapes = shapes_of(kind, *self.weight.shape).items()
        self.adapter = {
            f"{self.stem}.{e}": noise(*s, seed=n + 7) for n, (e, s) in enumerate(shapes)
        }
        self.adapter[f"{self.stem}.alpha"] = torch.tensor(1.25)

    def with_dora(self, axis):
        shape = [n if place == axis else 1 for place, n in enumerate(self.weight.shape)]
        self.adapter[f"{self.stem}.dora_scale"] = 1 + noise(*shape, seed=3).abs()
        return self

    def agrees(self, written, strength=1.0, applied=1.0):
        """Whether ComfyUI, at the strength `applied`, takes a file and gets the adapter's merge."""
        expected = lorafold.merge(self.base, (self.adapter, strength)).tensors[self.name]
        assert not torch.allclose(expected, self.weight)
        patched, logged = self.pipeline.patched(written, applied)
        return not logged and torch.allclose(patched[self.name], expected, atol=1e-4, rtol=1e-4)


def is_about_comfyui(report):
    return any("ComfyUI" in warning for warning in report.warnings)


@pytest.mark.parametrize(("kind", "place"), CASES)
def test_comfyuis_dialect_holds_every_kind_of_update_at_any_strength(kind, place):
    case = Case(kind, place)
    report = lorafold.convert(case.adapter, to="comfy")
    assert not is_about_comfyui(report)
    assert case.agrees(report.tensors, 0.7, applied=0.7)
    assert case.agrees(lorafold.combine([(case.adapter, -0.6)], to="comfy").tensors, -0.6)
    again = lorafold.merge(case.base, report.tensors).tensors
    torch.testing.assert_close(again, lorafold.merge(case.base, case.adapter).tensors)


@pytest.mark.parametrize(("kind", "place"), CASES)
def test_kohyas_dialect_keeps_a_modules_form_and_warns_if_comfyui_fails_on_it(kind, place):
    case = Case(kind, place)
    report = lorafold.convert(case.adapter, to="kohya")
    assert len(report.tensors) == len(case.adapter)
    try:
        assert case.agrees(report.tensors) or is_about_comfyui(report)
    except RuntimeError:  # ComfyUI does not catch all of its failures
        assert is_about_comfyui(report)
    if place != "conv3d" and kind != "tucker lokr":
        assert not is_about_comfyui(report)


@pytest.mark.parametrize(("kind", "place"), CASES)
@pytest.mark.parametrize("has_base", [False, True])
def test_dora_on_the_input_axis_is_applied_as_it_was_trained(kind, place, has_base):
    case = Case(kind, place).with_dora(axis=1)
    report = lorafold.convert(case.adapter, to="comfy", base=case.base if has_base else None)
    assert not is_about_comfyui(report)
    assert case.agrees(report.tensors, 0.7, applied=0.7)


@pytest.mark.parametrize("kind", ["lora", "loha"])
@pytest.mark.parametrize("place", ["square", "conv2d"])
@pytest.mark.parametrize("to", ["comfy", "kohya"])
def test_dora_on_the_output_axis_is_warned_about_and_the_remedy_works(kind, place, to):
    case = Case(kind, place).with_dora(axis=0)
    report = lorafold.convert(case.adapter, to=to)
    assert any("row norms" in warning and "--max-error" in warning for warning in report.warnings)
    assert not case.pipeline.patched(report.tensors)[1]
    plain = lorafold.convert(case.adapter, to=to, base=case.base, max_error=1e-6)
    assert not is_about_comfyui(plain)
    assert case.agrees(plain.tensors)


@pytest.mark.parametrize("endings", [["diff"], ["set_weight"], ["diff", "set_weight"]])
@pytest.mark.parametrize("has_factors", [False, True])
@pytest.mark.parametrize("to", ["comfy", "kohya"])
def test_all_that_changes_one_weight_becomes_one_patch(endings, has_factors, to):
    case = Case("lora", "linear")
    case.adapter = case.adapter if has_factors else {}
    for seed, ending in enumerate(endings):
        case.adapter[f"{case.stem}.{ending}"] = noise(*case.weight.shape, seed=seed + 900)
    assert case.agrees(lorafold.convert(case.adapter, to=to).tensors)


@pytest.mark.parametrize("ending", ["diff", "set_weight"])
def test_dora_beside_a_whole_tensor_is_refused_and_the_remedy_works(ending):
    case = Case("lora", "linear").with_dora(axis=1)
    case.adapter[f"{case.stem}.{ending}"] = noise(*case.weight.shape, seed=900)
    with pytest.raises(UnsupportedError, match=r"the DoRA of .* with --base"):
        lorafold.convert(case.adapter, to="comfy")
    assert case.agrees(lorafold.convert(case.adapter, to="comfy", base=case.base, rank=4).tensors)


def test_lightx2vs_differences_reach_the_modulation_the_norms_and_the_biases():
    pipeline, block = wan(), "diffusion_model.blocks.0"
    weights = pipeline.weights()
    keys = {
        f"{block}.diff_m": f"{block}.modulation",
        f"{block}.norm3.diff": f"{block}.norm3.weight",
        f"{block}.cross_attn.k.diff_b": f"{block}.cross_attn.k.bias",
    }
    adapter = {key: noise(*weights[name].shape, seed=5) for key, name in keys.items()}
    patched, logged = pipeline.patched(lorafold.convert(adapter, to="comfy").tensors, 0.5)
    assert not logged
    expected = {name: weights[name] + 0.5 * adapter[key] for key, name in keys.items()}
    torch.testing.assert_close(patched, weights | expected)
    assert is_about_comfyui(lorafold.convert(adapter, to="kohya"))
