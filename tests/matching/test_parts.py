"""Projections that only one of the adapter and the base fuses go to their own rows."""

import pytest
import torch

import lorafold
from lorafold import LorafoldError
from tests.support import models
from tests.support.trainers import Trainer, assert_converts, assert_merges, save_base

PHI3_ROWS = {"q": slice(16), "k": slice(16, 24), "v": slice(24, None)}
QWEN_ROWS = {"q": slice(6), "k": slice(6, 12), "v": slice(12, None)}


@pytest.mark.slow_except("qkv")
@pytest.mark.parametrize("parts", ["qkv", "k", "qv"])
def test_parts_of_unequal_height_go_into_phi3(tmp_path, parts):
    trainer = Trainer(save_base(base := tmp_path / "base", "phi3"))
    layer = trainer.model.model.layers[1]
    for part in parts:
        rows = layer.self_attn.qkv_proj.weight[PHI3_ROWS[part]]
        trainer.adapt(f"model.layers.1.self_attn.{part}_proj", rows)
    trainer.adapt("model.layers.1.mlp.up_proj", layer.mlp.gate_up_proj.weight[24:])
    adapter = trainer.save(tmp_path / "adapter")
    assert_merges(base, adapter, trainer.model)
    assert_converts(base, adapter, trainer.model)


@pytest.mark.slow_except("qkv")
@pytest.mark.parametrize("parts", ["qkv", "k", "v"])
def test_tinkers_parts_go_into_the_linear_attention_of_qwen(tmp_path, parts):
    trainer = Trainer(save_base(base := tmp_path / "base", "qwen3_5_text"))
    fused = trainer.model.model.layers[0].linear_attn.in_proj_qkv.weight
    for part in parts:
        trainer.adapt(f"model.layers.0.linear_attn.in_proj_{part}", fused[QWEN_ROWS[part]])
    adapter = trainer.save(tmp_path / "adapter")
    assert_merges(base, adapter, trainer.model)
    assert_converts(base, adapter, trainer.model, with_base=len(parts) < 3)


def test_a_fused_adapter_goes_into_separate_weights(tmp_path):
    trainer = Trainer(save_base(base := tmp_path / "base", "llama"))
    fusions = {"self_attn.qkv_proj": ("q", "k", "v"), "mlp.gate_up_proj": ("gate", "up")}
    for name, parts in fusions.items():
        parent = trainer.model.model.layers[0].get_submodule(name.partition(".")[0])
        weights = [parent.get_submodule(f"{part}_proj").weight for part in parts]
        trainer.adapt(f"model.layers.0.{name}", fused := torch.cat(weights).detach())
        for weight, rows in zip(weights, fused.split(list(map(len, weights))), strict=True):
            weight.data = rows.clone()
    adapter = trainer.save(tmp_path / "adapter")
    assert_merges(base, adapter, trainer.model)
    assert_converts(base, adapter, trainer.model)


@pytest.mark.parametrize(
    ("heights", "changes", "message"),
    [
        ({"k": 4}, {}, "does not fit"),
        ({"q": 16, "v": 4}, {"drop": ["num_key_value_heads"]}, "does not fit"),
        ({"k": 8}, {"model_type": "llama"}, "nothing in"),
    ],
    ids=["against the config", "against another part", "in an unknown order"],
)
def test_rows_that_are_in_doubt_are_refused(tmp_path, heights, changes, message):
    trainer = Trainer(save_base(base := tmp_path / "base", "phi3"))
    models.edit_config(base, **changes)
    for part, height in heights.items():
        trainer.adapt(f"model.layers.0.self_attn.{part}_proj", torch.zeros(height, models.HIDDEN))
    with pytest.raises(LorafoldError, match=message):
        lorafold.merge(base, trainer.save(tmp_path / "adapter"))
