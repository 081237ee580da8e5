"""MLX adapters, in mlx-lm itself where that is installed."""

import json

import peft
import pytest
import torch
from safetensors.torch import save_file

import lorafold
from lorafold.errors import LorafoldError
from tests.support import plain, widths


def test_a_scale_is_not_divided_by_the_rank_and_survives_resizing(tmp_path):
    name, (a, b) = "model.layers.0.mlp.up_proj", (plain.noise(6, 3), plain.noise(3, 8, seed=1))
    base = {f"{name}.weight": torch.zeros(8, 6)}
    save_file(
        {f"{name}.lora_a": a, f"{name}.lora_b": b},
        (folder := tmp_path / "a").with_name("adapters.safetensors"),
    )
    with pytest.raises(LorafoldError, match="--alpha"):
        lorafold.merge(base, tmp_path)
    (tmp_path / "adapter_config.json").write_text(
        json.dumps({"lora_parameters": {"rank": 3, "scale": 20.0}})
    )
    plain.assert_same(lorafold.merge(base, tmp_path).tensors, {f"{name}.weight": 20 * (a @ b).T})
    report = lorafold.resize(tmp_path / "adapters.safetensors", folder, rank=2)
    merged = lorafold.merge(base, folder).tensors[f"{name}.weight"]
    assert widths.distance(merged, 20 * (a @ b).T) == pytest.approx(report.error, rel=1e-4)


@pytest.mark.parametrize("use_dora", [False, True])
def test_mlx_lm_gives_the_logits_of_peft(use_dora, tmp_path):
    core, utils = pytest.importorskip("mlx.core"), pytest.importorskip("mlx_lm.utils")
    model = widths.transformer("llama", tie_word_embeddings=True)
    model.save_pretrained(base := tmp_path / "base")
    settings = {"r": 4, "lora_alpha": 3, "rank_pattern": {"k_proj": 2}, "init_lora_weights": False}
    config = peft.LoraConfig(
        target_modules=["q_proj", "k_proj", "up_proj"], use_dora=use_dora, **settings
    )
    wrapped, tokens = peft.get_peft_model(model, config), torch.arange(2, 22)[None]
    wrapped.save_pretrained(tmp_path / "peft")
    lorafold.convert(tmp_path / "peft", tmp_path / "mlx", to="mlx")
    theirs = utils.load_adapters(utils.load_model(base)[0], str(tmp_path / "mlx"))
    logits = torch.tensor(theirs(core.array(tokens.tolist())).tolist())
    assert widths.distance(logits, wrapped(tokens).logits) < 1e-4
    plain.assert_same(*(lorafold.merge(base, tmp_path / name).tensors for name in ("mlx", "peft")))


@pytest.mark.slow_except("mixtral-False")
@pytest.mark.parametrize("is_quantised", [False, True])
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_an_adapter_on_square_stacked_experts_merges_and_resizes(kind, is_quantised, tmp_path):
    core, utils = pytest.importorskip("mlx.core"), pytest.importorskip("mlx_lm.utils")
    from mlx.utils import tree_flatten
    from mlx_lm.tuner.utils import linear_to_lora_layers

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 16}
    sizes |= {"num_key_value_heads": 1, "num_local_experts": 3, "num_experts_per_tok": 3}
    config = widths.transformer(kind, **sizes).config.to_dict() | {"rope_theta": 1e4}
    core.random.seed(0)
    make, settings = utils._get_classes(config)
    model = make(settings.from_dict(config))
    if is_quantised:
        model, config = utils.quantize_model(model, config, 32, 8)
    utils.save_model(base := tmp_path / "base", model)
    utils.save_config(config, base / "config.json")
    model.freeze()
    linear_to_lora_layers(model, 2, parameters := {"rank": 4, "scale": 2.0, "dropout": 0.0})
    trained = tree_flatten(model.trainable_parameters())
    factors = {name: core.random.normal(t.shape) / 8 for name, t in trained}
    assert any(factor.ndim == 3 for factor in factors.values())
    (adapter := tmp_path / "adapter").mkdir()
    core.save_safetensors(str(adapter / "adapters.safetensors"), factors)
    stated = {"lora_parameters": parameters, "num_layers": 2}
    (adapter / "adapter_config.json").write_text(json.dumps(stated))
    lorafold.resize(adapter, tmp_path / "small", rank=2)

    def logits(model):
        return torch.tensor(model(core.array([list(range(2, 12))])).tolist())

    for own in (adapter, tmp_path / "small"):
        expected = logits(utils.load_adapters(utils.load_model(base)[0], str(own)))
        lorafold.merge(base, own, out := tmp_path / f"{own.name}-merged")
        assert widths.distance(logits(utils.load_model(out)[0]), expected) < 0.03
        assert widths.distance(logits(utils.load_model(base)[0]), expected) > 0.3
