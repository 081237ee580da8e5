"""`--quantize fp8` gives a single file the scaled form that ComfyUI loads."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

import lorafold
from lorafold.errors import UnsupportedError
from tests.support import comfyui, pipelines, plain

PREFIX = "model.diffusion_model."
LAYER = "double_blocks.0.img_attn.proj"


def checkpoint(prefix=""):
    shapes = {LAYER: (24, 16), "img_in": (16, 8), "double_blocks.0.img_attn.norm.key_norm": (16,)}
    tensors = {f"{prefix}{name}.weight": plain.noise(*shape) for name, shape in shapes.items()}
    if prefix:
        tensors["first_stage_model.decoder.up.0.attn.q.weight"] = plain.noise(8, 8)
    return {name: tensor.bfloat16() for name, tensor in tensors.items()}


@pytest.mark.parametrize("prefix", ["", PREFIX])
def test_the_layers_of_the_denoisers_blocks_get_one_scale_each(prefix, tmp_path):
    save_file(tensors := checkpoint(prefix), base := tmp_path / "base.safetensors")
    down, up = plain.noise(2, 16, seed=1), plain.noise(24, 2, seed=2)
    adapter = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(3.0)}
    adapter = {f"diffusion_model.{LAYER}.{key}": tensor for key, tensor in adapter.items()}
    report = lorafold.merge(base, adapter, tmp_path / "out.safetensors", quantize="fp8")
    stored, name = load_file(report.output), f"{prefix}{LAYER}.weight"
    exact = tensors.pop(name).double() + 1.5 * up.double() @ down.double()
    scale = stored.pop(f"{prefix}{LAYER}.scale_weight")
    assert scale.shape == () and scale.item() == pytest.approx(
        exact.abs().max().item() / 448, rel=1e-5
    )
    codes = stored.pop(name)
    assert codes.dtype == stored.pop(f"{prefix}scaled_fp8").dtype == torch.float8_e4m3fn
    torch.testing.assert_close(codes.double() * scale, exact, rtol=2**-4, atol=scale.item() / 512)
    plain.assert_same(stored, tensors, tolerance=0)


@comfyui.needs_checkout
@pytest.mark.reference
@pytest.mark.parametrize(
    "family",
    [pytest.param(f, marks=() if f == "FLUX.1" else pytest.mark.sweep) for f in comfyui.FAMILIES],
)
def test_comfyui_applies_every_scale(family):
    pipeline = comfyui.pipeline(family)
    tensors = pipeline.checkpoint()
    stored = lorafold.merge(tensors, quantize="fp8").tensors
    prefix = comfyui.library().model_detection.unet_prefix_from_state_dict(stored)
    assert stored[f"{prefix}scaled_fp8"].dtype == torch.float8_e4m3fn
    scales = {k.removeprefix(prefix): t for k, t in stored.items() if k.endswith(".scale_weight")}
    config = type(pipeline.config)(copy.deepcopy(comfyui.FAMILIES[family][1]))
    config.scaled_fp8 = torch.float8_e4m3fn
    network = comfyui._denoiser(config, {}).diffusion_model
    assert scales and scales.keys() <= network.state_dict().keys()
    for key, scale in scales.items():
        name = prefix + key.replace("scale_weight", "weight")
        layer = network.get_submodule(key.removesuffix(".scale_weight"))
        layer.weight, layer.scale_weight = (
            torch.nn.Parameter(t, False) for t in (stored[name], scale)
        )
        layer.bias = None
        found = layer(torch.eye(tensors[name].shape[1])).T
        assert (found - tensors[name]).norm() < 0.04 * tensors[name].norm()


def test_diffusers_names_and_pipelines_are_refused(tmp_path):
    tensors = pipelines.build("flux").state_dict()
    with pytest.raises(UnsupportedError, match="has diffusers' names"):
        lorafold.merge(tensors, quantize="fp8")
    (tmp_path / "pipeline").mkdir()
    plain.save_model(
        tmp_path / "pipeline/transformer", tensors, _class_name="FluxTransformer2DModel"
    )
    (tmp_path / "pipeline/model_index.json").write_text('{"transformer": ["diffusers", "Flux"]}')
    for base in ("pipeline", "pipeline/transformer"):
        with pytest.raises(UnsupportedError, match="is for diffusers"):
            lorafold.merge(tmp_path / base, output=tmp_path / "out", quantize="fp8")


def test_a_file_without_such_layers_is_refused():
    with pytest.raises(UnsupportedError, match="no layers that ComfyUI loads as scaled fp8"):
        lorafold.merge({"decoder.conv_in.weight": plain.noise(4, 4, 3, 3)}, quantize="fp8")
