"""A tiny FLUX checkpoint under ComfyUI's names, and a style for it from each of two trainers."""

import torch
from safetensors.torch import save_file

from tests.support import plain, single_files

WIDTH = 128
DOUBLE = {"attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.0": (4, 1), "mlp.2": (1, 4)}
SINGLE = {"linear1": (7, 1), "linear2": (1, 5)}


def lora(shapes, endings, alpha=None):
    tensors = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        up, down = single_files.pair(shape, 16, seed, decay=0.6 + 0.1 * (seed % 3))
        tensors |= {name + endings[0]: 0.02 * down, name + endings[1]: 0.02 * up}
        tensors |= {f"{name}.alpha": torch.tensor(alpha)} if alpha else {}
    return {name: tensor.half() for name, tensor in tensors.items()}


def save(root):
    layers = {f"double_blocks.0.{s}_{n}": DOUBLE[n] for s in ("img", "txt") for n in DOUBLE}
    layers |= {f"single_blocks.0.{name}": sizes for name, sizes in SINGLE.items()}
    shapes = {name: (rows * WIDTH, columns * WIDTH) for name, (rows, columns) in layers.items()}
    weights = {
        f"{name}.weight": (0.02 * plain.noise(*shape, seed=100 + seed)).bfloat16()
        for seed, (name, shape) in enumerate(shapes.items())
    }
    save_file(weights, root / "flux-dev.safetensors")
    kohya = {f"lora_unet_{name.replace('.', '_')}": shape for name, shape in shapes.items()}
    tensors = lora(kohya, (".lora_down.weight", ".lora_up.weight"), alpha=8.0)
    save_file(tensors, root / "watercolour.safetensors")
    diffusers = {f"transformer.transformer_blocks.0.attn.to_{p}": (WIDTH, WIDTH) for p in "qkv"}
    diffusers["transformer.single_transformer_blocks.0.proj_out"] = (WIDTH, 5 * WIDTH)
    tensors = lora(diffusers, (".lora_A.weight", ".lora_B.weight"))
    save_file(tensors, root / "film-grain.safetensors")
