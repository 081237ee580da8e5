"""MXFP4, NVFP4, MXFP8 and ComfyUI's int8 as each library stores them, decoded in float64."""

import json
from collections.abc import Callable
from typing import NamedTuple

import torch

from tests.support import plain

SHAPE = (160, 96)
PAIRS = plain.factors(["a"], SHAPE)
E4M3 = torch.float8_e4m3fn
E8M0 = getattr(torch, "float8_e8m0fnu", None)  # torch 2.6 lacks it
FLOAT4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def integers(low, high, *shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(low, high, shape, generator=generator).to(torch.uint8)


def as_bytes(tensors):
    return {
        key: (t.dtype, t.shape, t.flatten().view(torch.uint8).numpy().tobytes())
        for key, t in tensors.items()
    }


def marker(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def floats4(data, high_first=False):
    halves = [data.long() % 16, data.long() // 16]
    codes = torch.stack(halves[::-1] if high_first else halves, -1).flatten(-2)
    return FLOAT4[codes % 8] * (1 - 2 * (codes // 8))


def powers(scales):
    return 2.0 ** (scales.view(torch.uint8).double() - 127)


def unswizzled(scales, height, blocks):
    """By the offset that cuBLAS gives each row's scale for each block."""
    row, block = torch.arange(height)[:, None], torch.arange(blocks)
    tile = row // 128 * (scales.shape[1] // 4) + block // 4
    return scales.flatten()[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4]


def scaled(levels, scales):
    """The values, and the scale over each."""
    scales = scales.repeat_interleave(levels.shape[-1] // scales.shape[-1], -1)
    return levels * scales, scales


def hadamard(size):
    """Its sign changes with each base-4 digit in which a row's and a column's index add up to 3."""
    index, signs = torch.arange(size), torch.ones(size, size, dtype=torch.float64)
    for power in (4**n for n in range(8) if 4**n < size):
        digits = index // power % 4
        signs[digits[:, None] + digits == 3] *= -1
    return signs / size**0.5


class Format(NamedTuple):
    make: Callable  # from a shape and a seed to a layer's tensors
    decode: Callable  # from those to the values and their scales
    settings: dict | None = None
    half_step: float = 1  # the most that rounding changes a value, in units of its scale


def make_mxfp4(key):
    return lambda h, w, seed: {
        key: integers(0, 256, h, w // 2, seed=seed),
        "weight_scale": integers(123, 127, h, w // 32, seed=seed),
    }


def make_nvfp4(key, scale_key, scale, activations):
    return lambda h, w, seed: {
        key: integers(0, 256, h, w // 2, seed=seed),
        "weight_scale": integers(100, 127, h, w // 16, seed=seed).view(E4M3),
        scale_key: scale.clone(),
        activations: torch.ones(()),
    }


def padded(h, w, size):
    height, width = h + -h % size, w + -w % size
    return height, width, (height + -height % 128, width // size + -(width // size) % 4)


def make_comfy_nvfp4(h, w, seed):
    height, width, tiled = padded(h, w, 16)
    codes = torch.zeros(height, width, dtype=torch.uint8)
    codes[:h, :w] = integers(0, 16, h, w, seed=seed)
    return {
        "weight": codes[:, 0::2] * 16 + codes[:, 1::2],
        "weight_scale": integers(100, 127, *tiled, seed=seed).view(E4M3),
        "weight_scale_2": torch.tensor(1.3e-3),
        "comfy_quant": marker(format="nvfp4"),
    }


def decode_comfy_nvfp4(t):
    levels = floats4(t["weight"], high_first=True)
    scales = unswizzled(t["weight_scale"].double(), len(levels), levels.shape[1] // 16)
    return scaled(levels, scales * t["weight_scale_2"].double())


def make_comfy_mxfp8(dtype):
    def make(h, w, seed):
        height, width, tiled = padded(h, w, 32)
        codes = torch.zeros(height, width)
        codes[:h, :w] = (100 * plain.noise(h, w, seed=seed)).clamp(-448, 448)
        scales = integers(118, 122, *tiled, seed=seed).view(dtype)
        own = {"weight": codes.to(E4M3), "weight_scale": scales}
        return own | {"comfy_quant": marker(format="mxfp8")}

    return make


def decode_comfy_mxfp8(t):
    height, width = t["weight"].shape
    return scaled(t["weight"].double(), unswizzled(powers(t["weight_scale"]), height, width // 32))


def make_int8(by_row, **fields):
    return lambda h, w, seed: {
        "weight": integers(0, 256, h, w, seed=seed).view(torch.int8),
        "weight_scale": (1 + plain.noise(*[h, 1] * by_row, seed=seed).abs()) / 100,
        "comfy_quant": marker(format="int8_tensorwise", **fields),
    }


def decode_int8(t):
    return scaled(t["weight"].double(), t["weight_scale"].double().view(-1, 1))


def decode_rotated(t):
    values, scales = decode_int8(t)
    return (values.view(-1, 16) @ hadamard(16)).view_as(values), scales


CT, MODELOPT = {"quant_method": "compressed-tensors"}, {"quant_method": "modelopt"}
FORMATS = {
    "compressed-tensors MXFP4": Format(
        make_mxfp4("weight_packed"),
        lambda t: scaled(floats4(t["weight_packed"]), powers(t["weight_scale"])),
        CT,
    ),
    "modelopt MXFP4": Format(
        make_mxfp4("weight"),
        lambda t: scaled(floats4(t["weight"]), powers(t["weight_scale"])),
        MODELOPT,
    ),
    "compressed-tensors NVFP4": Format(
        make_nvfp4(
            "weight_packed", "weight_global_scale", torch.tensor([770.0]), "input_global_scale"
        ),
        lambda t: scaled(
            floats4(t["weight_packed"]), t["weight_scale"].double() / t["weight_global_scale"]
        ),
        CT,
    ),
    "modelopt NVFP4": Format(
        make_nvfp4("weight", "weight_scale_2", torch.tensor(1.3e-3), "input_scale"),
        lambda t: scaled(floats4(t["weight"]), t["weight_scale"].double() * t["weight_scale_2"]),
        MODELOPT,
    ),
    "compressed-tensors MXFP8": Format(
        lambda h, w, seed: {
            "weight": (100 * plain.noise(h, w, seed=seed)).clamp(-448, 448).to(E4M3),
            "weight_scale": integers(118, 122, h, w // 32, seed=seed),
        },
        lambda t: scaled(t["weight"].double(), powers(t["weight_scale"])),
        CT,
        16,
    ),
    "comfy NVFP4": Format(make_comfy_nvfp4, decode_comfy_nvfp4),
    "comfy MXFP8": Format(make_comfy_mxfp8(torch.uint8), decode_comfy_mxfp8, None, 16),
    "comfy int8": Format(make_int8(False), decode_int8, None, 0.5),
    "comfy int8 by row": Format(make_int8(True), decode_int8, None, 0.5),
    "comfy int8 rotated": Format(
        make_int8(True, params={"convrot": True, "convrot_groupsize": 16}), decode_rotated, None, 2
    ),
}
if E8M0:
    FORMATS["comfy MXFP8 as E8M0"] = Format(make_comfy_mxfp8(E8M0), decode_comfy_mxfp8, None, 16)


def stored(kind, layers, shape):
    return {
        f"{layer}.{key}": tensor
        for seed, layer in enumerate(layers)
        for key, tensor in kind.make(*shape, seed).items()
    }


def own(tensors, layer):
    return {k.removeprefix(f"{layer}."): t for k, t in tensors.items() if k.startswith(f"{layer}.")}


def saved(folder, kind, tensors):
    config = {"quantization_config": kind.settings} if kind.settings else {}
    return plain.save_model(folder, tensors, **config)


def exact(kind, tensors, layers="ab", pairs=PAIRS, strength=1):
    weights = {f"{layer}.weight": kind.decode(own(tensors, layer))[0] for layer in layers}
    return plain.merged(weights, pairs, strength * plain.ALPHA / plain.RANK)


def assert_rounded(kind, tensors, layer, target, steps=1):
    values, scales = kind.decode(own(tensors, layer))
    assert ((values - target).abs() <= steps * kind.half_step * scales * 1.001).all()
    assert (values - target).norm() < 0.17 * steps * target.norm()
