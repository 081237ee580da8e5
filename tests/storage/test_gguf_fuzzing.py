"""A damaged GGUF file gives a result or a message."""

import random
from contextlib import suppress

import lorafold
from tests.support import plain, quantised, widths


def test_any_damage_to_the_header_is_met_with_a_message(tmp_path):
    model = widths.transformer(
        "llama", hidden_size=96, intermediate_size=32, num_hidden_layers=1, head_dim=16
    )
    path = quantised.save_model(tmp_path / "a.gguf", model, quantised.Type.Q8_0)
    pairs = plain.factors(["model.layers.0.self_attn.k_proj"], (48, 96))
    adapter, chance = plain.save_peft(tmp_path / "adapter", pairs), random.Random(0)
    data, merged = path.read_bytes(), 0
    for _ in range(300):
        damaged = bytearray(data)
        for _ in range(chance.randint(1, 3)):
            damaged[chance.randrange(4, 2000)] = chance.choice(
                [0, 1, 8, 9, 255, chance.randrange(256)]
            )
        path.write_bytes(damaged)
        with suppress(lorafold.LorafoldError):
            merged += bool(lorafold.merge(path, adapter, tmp_path / "out.gguf", force=True))
    assert 0 < merged < 300
