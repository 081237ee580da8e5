"""torchtune's own adapter files, with its names and its order of rows for each family."""

import json
import shutil
from copy import deepcopy

import pytest
import torch

import lorafold
from lorafold import LorafoldError
from tests.support import models
from tests.support.models import ALPHA, RANK
from tests.support.trainers import SCALE, Trainer, assert_converts, assert_merges, save_base

LAYERS = {
    "attn.q_proj": "self_attn.q_proj",
    "attn.k_proj": "self_attn.k_proj",
    "attn.v_proj": "self_attn.v_proj",
    "attn.output_proj": "self_attn.o_proj",
    "mlp.w1": "mlp.gate_proj",
    "mlp.w3": "mlp.up_proj",
    "mlp.w2": "mlp.down_proj",
}
HEAD_SIZE = 8


def views(model):
    """Returns the rows of the model's weights that each of torchtune's layers has."""
    weights = {name: tensor.data for name, tensor in model.model.layers[1].named_parameters()}
    if model.config.model_type == "phi3":
        parts = weights["self_attn.qkv_proj.weight"].split([16, 8, 8])
        weights |= {f"self_attn.{x}_proj.weight": w for x, w in zip("qkv", parts, strict=True)}
        gate, up = weights["mlp.gate_up_proj.weight"].chunk(2)
        weights |= {"mlp.gate_proj.weight": gate, "mlp.up_proj.weight": up}
    named = {f"layers.1.{ours}": weights[f"{theirs}.weight"] for ours, theirs in LAYERS.items()}
    return named | {"output": model.lm_head.weight.data}


def neighbours(height):
    """Returns, for each row in torchtune's order, that row's number in transformers'."""
    return torch.arange(height).view(-1, 2, HEAD_SIZE // 2).mT.flatten()


def adapt(state, name, weight, is_permuted=False, is_dora=False):
    order = neighbours(len(weight)) if is_permuted else torch.arange(len(weight))
    up, down = 0.2 * torch.randn(len(weight), RANK), 0.2 * torch.randn(RANK, weight.shape[1])
    state |= {f"{name}.lora_a.weight": down, f"{name}.lora_b.weight": up}
    values = weight[order].double() + SCALE * up.double() @ down.double()
    if is_dora:
        magnitudes = state[f"{name}.magnitude"] = 0.5 + torch.rand(len(weight))
        values *= (magnitudes / values.norm(dim=1))[:, None]
    weight[order] = values.float()


def train(tmp_path, family, is_dora=False):
    """Returns a base, an epoch's folder with only the weights in it, and the trained model."""
    model, state = deepcopy(save_base(tmp_path / "base", family)), {}
    for name, weight in views(model).items():
        is_permuted = family == "llama" and name.endswith(("q_proj", "k_proj"))
        adapt(state, name, weight, is_permuted, is_dora)
    (folder := tmp_path / "run" / "epoch_0").mkdir(parents=True)
    torch.save(state, folder / "adapter_model.pt")
    yaml = f"model:\n  lora_rank: {RANK}\n  lora_alpha: {ALPHA}\n"
    (folder.parent / "torchtune_config.yaml").write_text(yaml)
    return tmp_path / "base", folder, model


@pytest.mark.parametrize("family", ["llama", "qwen2", "phi3"])
def test_each_family_gets_its_own_order_of_rows(tmp_path, family):
    base, adapter, model = train(tmp_path, family)
    assert_merges(base, adapter, model)
    assert_converts(base, adapter / "adapter_model.pt", model)


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_doras_magnitudes_move_with_their_rows(tmp_path, family):
    base, adapter, model = train(tmp_path, family, is_dora=True)
    assert_merges(base, adapter, model)
    lorafold.convert(adapter, tmp_path / "peft", to="peft", base=base)
    assert_merges(base, tmp_path / "peft", model)


@pytest.mark.parametrize("is_dora", [False, True])
def test_a_resized_adapter_stays_torchtunes_and_has_the_reported_error(tmp_path, is_dora):
    base, adapter, model = train(tmp_path, "llama", is_dora)
    report = lorafold.resize(adapter, tmp_path / "small", rank=2, base=base)
    old, new = (torch.load(f / "adapter_model.pt") for f in (adapter, tmp_path / "small"))
    assert old.keys() == new.keys()
    merged, before = lorafold.merge(base, tmp_path / "small").tensors, models.read_tensors(base)
    lost, whole = (
        sum((tensors[name] - w).square().sum().item() for name, w in model.state_dict().items())
        for tensors in (merged, before)
    )
    assert report.error == pytest.approx((lost / whole) ** 0.5, rel=1e-3)


def test_alpha_comes_from_a_config_or_the_flag_and_is_never_assumed(tmp_path):
    base, adapter, model = train(tmp_path, "llama")
    yaml = (adapter.parent / "torchtune_config.yaml").rename(tmp_path / "recipe.yaml")
    with pytest.raises(LorafoldError, match="--alpha"):
        lorafold.merge(base, adapter)
    results = [lorafold.merge(base, adapter, **o) for o in ({"alpha": ALPHA}, {"config": yaml})]
    (adapter / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": ALPHA}))
    for result in (*results, lorafold.merge(base, adapter)):
        torch.testing.assert_close(dict(result.tensors), dict(model.state_dict()))
    with pytest.raises(LorafoldError, match="gives rank 8"):
        lorafold.merge(base, adapter, config={"r": 8, "lora_alpha": ALPHA})


def test_the_order_of_rows_is_refused_until_a_config_shows_the_family(tmp_path):
    base, adapter, model = train(tmp_path, "llama")
    with pytest.raises(LorafoldError, match="depends on the model's family"):
        lorafold.merge(models.read_tensors(base), adapter)
    with pytest.raises(LorafoldError, match="--base"):
        lorafold.convert(adapter, to="peft")
    shutil.copy(base / "config.json", adapter)
    assert_converts(base, adapter, model, with_base=False)


@pytest.mark.parametrize("name", ["layers.0.attention.wq", "layers.0.attn.q_proj"])
def test_bases_in_metas_and_torchtunes_layouts_keep_the_order_of_rows(name):
    base, state = {f"{name}.weight": torch.randn(16, 12)}, {}
    expected = deepcopy(base)
    adapt(state, "layers.0.attn.q_proj", *expected.values())
    torch.testing.assert_close(dict(lorafold.merge(base, state, alpha=ALPHA).tensors), expected)


def test_llama_vision_counts_its_cross_attention_among_the_layers(tmp_path):
    text = "language_model.model.layers"
    names = {
        "decoder.layers.0.attn.q_proj": f"{text}.0.self_attn.q_proj",
        "decoder.layers.1.fusion_layer.attn.q_proj": f"{text}.1.cross_attn.q_proj",
        "decoder.layers.1.attn.k_proj": f"{text}.2.self_attn.k_proj",
        "decoder.layers.2.fusion_layer.mlp.w3": f"{text}.3.mlp.up_proj",
        "decoder.layers.2.mlp.w3": f"{text}.4.mlp.up_proj",
        "encoder.clip.layers.0.attn.q_proj": "vision_model.transformer.layers.0.self_attn.q_proj",
        "encoder.projection.layers.0.mlp.w2": "vision_model.global_transformer.layers.0.mlp.fc2",
        "encoder.projection.output": "multi_modal_projector",
    }
    weights, state = {f"{name}.weight": torch.randn(16, 12) for name in names.values()}, {}
    (tmp_path / "model.safetensors").touch()
    models.write_tensors(tmp_path, weights)
    sizes = {"num_attention_heads": 2, "cross_attention_layers": [1, 3]}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "mllama", "text_config": sizes})
    )
    for ours, theirs in names.items():
        is_permuted = theirs.startswith("language") and "self_attn" in theirs
        adapt(state, ours, weights[f"{theirs}.weight"], is_permuted)
    torch.testing.assert_close(dict(lorafold.merge(tmp_path, state, alpha=ALPHA).tensors), weights)


def test_the_recipe_state_is_refused_by_name(tmp_path):
    torch.save({"optimizer": {"state": {}}, "epochs_run": 1}, file := tmp_path / "recipe_state.pt")
    with pytest.raises(LorafoldError, match=r"optimiser.*adapter_model\.pt"):
        lorafold.resize(file, rank=1)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_warning_doubts_the_peft_export_of_a_family_that_needs_no_reordering(tmp_path, family):
    base = tmp_path / "base"
    trainer = Trainer(save_base(base, family))
    trainer.adapt("model.layers.0.self_attn.q_proj", torch.zeros(16, 16))
    folder = trainer.save(tmp_path / "epoch_0")
    (folder / "adapter_model.pt").touch()
    shutil.copy(base / "config.json", folder)
    warnings = lorafold.merge(base, folder).warnings
    assert any("wrong order" in warning for warning in warnings) == (family == "qwen2")
