"""Files as RWKV's trainers, lit-llama, litgpt and mmpretrain save them."""

import torch

from tests.support.plain import factors, noise


def with_loralib_keys(pairs):
    return {
        f"{name}.lora_{letter}": factor
        for name, (up, down) in pairs.items()
        for letter, factor in (("A", down), ("B", up))
    }


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path)
    return path


def rwkv(blocks=3):
    """A base, and the pairs of an adapter for it."""
    names = [f"blocks.{block}.{m}" for block in range(blocks) for m in ("att.key", "ffn.value")]
    base = {f"{name}.weight": noise(12, 10, seed=seed) for seed, name in enumerate(names)}
    return base | {"blocks.0.att.time_mix_k": noise(1, 1, 10)}, factors(names)


def fused(name, heights, mask, width, rank=2):
    """The factors for some row blocks of one weight, and their product in float64."""
    picked = [height for height, on in zip(heights, mask, strict=True) if on]
    up, down = noise(sum(picked), rank, seed=1), noise(len(picked) * rank, width, seed=2)
    parts = iter(zip(up.double().split(picked), down.double().split(rank), strict=True))
    blocks = [
        torch.matmul(*next(parts)) if on else torch.zeros(height, width).double()
        for height, on in zip(heights, mask, strict=True)
    ]
    return with_loralib_keys({name: (up, down)}), blocks


MMPRETRAIN_CONFIG = """
model = dict(
    backbone=dict(
        type='LoRAModel', alpha=6, rank=3,
        targets=[dict(type='1.qkv', alpha=9), dict(type='.*qkv')],
        module=dict(
            type='VisionTransformer', img_size=8, patch_size=2,
            init_cfg=dict(type='Pretrained', checkpoint='vit.pth', prefix='backbone'))))
"""


def mmpretrain(folder, config=MMPRETRAIN_CONFIG):
    """Saves vit.pth and epoch.pth. Gives the backbone, the pairs and the trained head."""
    names = [f"backbone.layers.{block}.qkv" for block in (0, 1, 11)]
    backbone = {f"{name}.weight": noise(12, 10, seed=seed) for seed, name in enumerate(names)}
    backbone |= {"backbone.pos_embed": noise(1, 17, 10), "backbone.bn.running_mean": noise(10)}
    saved(folder / "vit.pth", {"state_dict": backbone | {"head.old.weight": noise(5, 10)}})
    pairs, head = factors(names), {"head.fc.weight": noise(2, 10), "neck.bn.count": torch.tensor(4)}
    state = {
        f"{name.replace('backbone', 'backbone.module')}.lora_{role}.weight": factor
        for name, pair in pairs.items()
        for role, factor in zip(("up", "down"), pair, strict=True)
    }
    content = {"meta": {"cfg": config}, "state_dict": state | head, "message_hub": range(3)}
    saved(folder / "epoch.pth", content)
    return backbone, pairs, head
