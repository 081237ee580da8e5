"""The run folder that the page on `compare` names."""

from tests.support import plain


def save(root):
    for seed, step in enumerate((50, 100, 150)):
        pairs = plain.factors(["model.layers.0.self_attn.k_proj"], (192, 576), 4, seed)
        plain.save_peft(root / f"my-run/checkpoint-{step}", pairs)
