"""Adapters that are one file, in every spelling, and their updates in float64."""

import torch

from tests.support.plain import noise

# The key's stem for module number {}, and the endings of `down` and `up`.
SPELLINGS = {
    "kohya": ("lora_unet_blocks_{}_attn_q", ".lora_down.weight", ".lora_up.weight"),
    "diffusers": ("transformer.blocks.{}.to_q", ".lora_A.weight", ".lora_B.weight"),
    "raw": ("blocks.{}.to_q", ".lora_A.default.weight", ".lora_B.default.weight"),
    "mochi": ("blocks.{}.attn.qkv_x", ".lora_A", ".lora_B"),
    "unet": ("unet.blocks.{}.attn1.to_q", ".lora.down.weight", ".lora.up.weight"),
    "text": (
        "text_encoder.layers.{}.q_proj",
        ".lora_linear_layer.down.weight",
        ".lora_linear_layer.up.weight",
    ),
    "old": ("unet.blocks.{}.attn1.processor.to_q", "_lora.down.weight", "_lora.up.weight"),
    "xlabs": ("double_blocks.{}.processor.qkv_lora1", ".down.weight", ".up.weight"),
    "comfy": ("diffusion_model.blocks.{}.q", ".lora_A.weight", ".lora_B.weight"),
}
SHAPES = ((24, 14), (9, 31), (16, 5, 3, 3))


def pair(shape, rank, seed, decay=0.7):
    """(up, down), whose singular values fall by about `decay` each."""
    up = noise(shape[0], rank, seed=2 * seed) * decay ** torch.arange(rank)
    return up.view(*up.shape, *[1] * (len(shape) - 2)), noise(rank, *shape[1:], seed=2 * seed + 1)


def adapter(spelling="kohya", shapes=SHAPES, rank=8, alpha=None, dtype=torch.float32, seed=0):
    stem, down_ending, up_ending = SPELLINGS[spelling]
    tensors = {}
    for index, shape in enumerate(shapes):
        up, down = pair(shape, rank, seed + index, 0.5 + 0.15 * (index % 4))
        name = stem.format(index)
        tensors |= {name + down_ending: down.to(dtype), name + up_ending: up.to(dtype)}
        if alpha is not None:
            tensors[f"{name}.alpha"] = torch.as_tensor(alpha).clone()
    return tensors


def updates(tensors, spelling="kohya"):
    """Each module's alpha / rank · up · down, flattened to a matrix, by its stem."""
    _, down_ending, up_ending = SPELLINGS[spelling]
    result = {}
    for stem in (key.removesuffix(up_ending) for key in tensors if key.endswith(up_ending)):
        up, down = tensors[stem + up_ending].double(), tensors[stem + down_ending].double()
        scale = float(tensors.get(f"{stem}.alpha", len(down))) / len(down)
        if (core := tensors.get(f"{stem}.lora_mid.weight")) is not None:
            down = torch.einsum("pqhw,qi->pihw", core.double(), down.flatten(1))
        result[stem] = scale * up.flatten(1) @ down.flatten(1)
    return result


def truncated(matrix, rank):
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    return left[:, :rank] * values[:rank] @ right[:rank]


def error(new, old):
    """Relative, over all of two dicts of matrices."""
    lost = sum((new[name] - matrix).square().sum() for name, matrix in old.items())
    return (lost / sum(matrix.square().sum() for matrix in old.values())).sqrt().item()
