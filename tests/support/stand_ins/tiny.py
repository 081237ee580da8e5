"""A bfloat16 model, quantised copies of it, and an adapter so small that rounding matters."""

import torch

from tests.support import plain, quantised, widths

WIDTH, RANK, BLOCKS = 64, 8, 3


def save(root):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 128, "num_hidden_layers": BLOCKS}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16}
    model = widths.transformer("llama", **sizes, **heads).bfloat16()
    widths.saved(model, root / "tiny-llama")
    for kind in (quantised.Type.Q8_0, quantised.Type.Q4_0):
        quantised.save_model(root / f"tiny-{kind.name}.gguf", model, kind)
    names = [f"model.layers.{n}.self_attn.{role}_proj" for n in range(BLOCKS) for role in "qv"]
    sizes = 0.03 * 0.7 ** torch.arange(RANK)
    pairs = plain.factors(names, (WIDTH, WIDTH), RANK)
    pairs = {name: (up * sizes, down * 0.05) for name, (up, down) in pairs.items()}
    plain.save_peft(root / "tiny-adapter", pairs, lora_alpha=16)
