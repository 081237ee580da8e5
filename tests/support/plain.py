"""Bases and adapters as bare tensors, for tests that need no model to run."""

import json
import subprocess
import sys

import torch
from safetensors.torch import save_file

PREFIX = "base_model.model."
OUT, IN, RANK, ALPHA = 12, 10, 3, 5


def noise(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def base_tensors(blocks=3, dtype=torch.float32, shape=(OUT, IN)):
    tensors = {"embed.weight": noise(7, shape[1], seed=100, dtype=dtype)}
    for block in range(blocks):
        tensors[f"layers.{block}.proj.weight"] = noise(*shape, seed=block, dtype=dtype)
        tensors[f"layers.{block}.norm.weight"] = noise(shape[0], seed=50 + block, dtype=dtype)
    return tensors | {"steps": torch.tensor([2**40 + 1])}


def factors(modules, shape=(OUT, IN), rank=RANK, seed=0):
    """Each module's (up, down)."""
    return {
        name: (
            noise(shape[0], rank, seed=1000 + 2 * index + 97 * seed),
            noise(rank, shape[1], seed=1001 + 2 * index + 97 * seed),
        )
        for index, name in enumerate(modules)
    }


def projections(blocks=3):
    return [f"layers.{block}.proj" for block in range(blocks)]


def save_model(folder, tensors, **config):
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps({"model_type": "toy"} | config))
    return folder


def save_peft(folder, pairs, extra=None, **config):
    folder.mkdir(parents=True)
    tensors = dict(extra or {})
    for name, (up, down) in pairs.items():
        tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
    tensors = {PREFIX + name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    rank = next(iter(pairs.values()))[1].shape[0]
    fields = {"peft_type": "LORA", "r": rank, "lora_alpha": ALPHA} | config
    (folder / "adapter_config.json").write_text(json.dumps(fields))
    return folder


def merged(tensors, pairs, scale=ALPHA / RANK):
    """In float64. `scale` may be a function of the module's name."""
    result = {name: t.double() if t.is_floating_point() else t for name, t in tensors.items()}
    for name, (up, down) in pairs.items():
        factor = scale(name) if callable(scale) else scale
        update = factor * up.double().flatten(1) @ down.double().flatten(1)
        result[f"{name}.weight"] = result[f"{name}.weight"] + update.view_as(
            result[f"{name}.weight"]
        )
    return result


def assert_same(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        torch.testing.assert_close(
            actual[name].to(tensor.dtype), tensor, rtol=tolerance, atol=tolerance, msg=name
        )


def listing(folder):
    """Every path under a folder, hidden ones too, with the bytes of the files."""
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def run(*arguments, **options):
    """The command line, as a process of its own."""
    command = [sys.executable, "-m", "lorafold", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)
