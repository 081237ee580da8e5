"""Scales and whole tensors of single-file adapters, as their loaders will read them."""

import pytest
import torch
from safetensors.torch import save_file

import lorafold
from lorafold.errors import LorafoldError
from tests.support import families, plain
from tests.support.families import lora, updates

STEM, NAME = "diffusion_model.blocks.0.self_attn.q", "blocks.0.self_attn.q.weight"
BASE = {NAME: torch.zeros(12, 10)}
KINDS = {
    "lora": {"lora_up.weight": (12, 2), "lora_down.weight": (2, 10)},
    "loha": {f"hada_w{n}_{p}": s for n in "12" for p, s in {"a": (12, 2), "b": (2, 10)}.items()},
    "lokr": {"lokr_w1": (3, 2), "lokr_w2_a": (4, 2), "lokr_w2_b": (2, 5)},
    "whole lokr": {"lokr_w1": (3, 2), "lokr_w2": (4, 5)},
}


def module(kind, alpha=3.0):
    tensors = families.weights(KINDS[kind]) | {"alpha": torch.tensor(alpha)}
    return {f"{STEM}.{role}": tensor for role, tensor in tensors.items()}


def effect(adapter):
    return lorafold.merge(BASE, adapter).tensors[NAME]


@pytest.mark.parametrize("kind", KINDS)
def test_a_scale_of_zero_is_never_written_as_an_alpha_of_zero(kind):
    outputs = [lorafold.combine([(module(kind), 0)]).tensors]
    outputs += [lorafold.combine([module(kind)], block_weights=[0]).tensors]
    if kind != "whole lokr":
        outputs += [lorafold.convert(module(kind, 0.0), to="comfy").tensors]
        outputs += [lorafold.resize(module(kind, 0.0), rank=2).tensors]
    for tensors in outputs:
        assert tensors[f"{STEM}.alpha"] != 0
        assert not effect(tensors).any()


def test_an_alpha_of_zero_in_the_input_is_reported():
    report = lorafold.merge(BASE, module("lora", 0.0))
    assert not report.tensors[NAME].any()
    assert any("alpha of 0" in warning and "--alpha" in warning for warning in report.warnings)


def test_a_whole_lokr_takes_its_strength_in_a_factor():
    def product(tensors):
        return torch.kron(*(tensors[f"{STEM}.lokr_w{n}"].double() for n in "12"))

    source = {key: tensor.bfloat16() for key, tensor in module("whole lokr").items()}
    torch.testing.assert_close(
        product(lorafold.combine([(source, -0.3)]).tensors), -0.3 * product(source)
    )


@pytest.mark.parametrize("name", ["blocks.0.modulation", "blocks.0.scale_shift_table"])
def test_diff_m_is_added_to_the_modulation(name):
    values, base = plain.noise(1, 6, 10), BASE | {name: plain.noise(1, 6, 10, seed=1)}
    source = module("lora") | {"diffusion_model.blocks.0.diff_m": values}
    combined = lorafold.combine([(source, 0.5)]).tensors
    torch.testing.assert_close(combined["diffusion_model.blocks.0.modulation.diff"], values / 2)
    for adapter in ((source, 0.5), combined):
        merged = lorafold.merge(base, adapter).tensors
        torch.testing.assert_close(merged[name], base[name] + values / 2)
    assert any("ComfyUI" in warning for warning in lorafold.convert(source, to="kohya").warnings)


@pytest.mark.parametrize("to", ["kohya", "comfy", "peft"])
def test_a_tensor_of_unknown_role_is_not_written_as_a_new_weight(to):
    source = module("lora") | {"diffusion_model.blocks.0.diff_x": plain.noise(10)}
    with pytest.raises(LorafoldError, match=r"diff_x(, a tensor of unknown role| of Wan;).*--skip"):
        lorafold.convert(source, to=to)
    assert not any(
        "diff_x" in key for key in lorafold.convert(source, to=to, skip="diff_x").tensors
    )


def test_h3s_alpha_in_the_header_scales_it_once(tmp_path):
    source = lora({"transformer_blocks.0.attn.to_q": (7168, 5376)}, alpha=None)
    source = {
        key: tensor.repeat(*[2, 1][:: 1 if "_A" in key else -1]) for key, tensor in source.items()
    }
    save_file(source, path := tmp_path / "a.safetensors", {"alpha": "6"})
    expected = {name: 6 / 4 * update for name, update in updates(source, True).items()}
    converted = lorafold.convert(path, to="diffusers")
    assert "alpha" not in converted.metadata
    plain.assert_same(updates(converted.tensors, True), expected, 1e-4)
    resized = lorafold.resize(path, rank=2)
    assert resized.metadata["alpha"] == "6"
    plain.assert_same({n: 3 * u for n, u in updates(resized.tensors, True).items()}, expected, 1e-3)


def test_another_familys_alpha_in_the_header_is_reported(tmp_path):
    source = lora({"blocks.0.self_attn.q": (12, 10)}, "diffusion_model.", alpha=None)
    save_file(source, path := tmp_path / "a.safetensors", {"alpha": "6"})
    assert any("alpha of 6" in warning for warning in lorafold.merge(BASE, path).warnings)
