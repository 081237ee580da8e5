"""MLX's quantised models, as mlx-lm writes and runs them."""

import json

import pytest
import torch

import lorafold
from lorafold.errors import LorafoldError
from tests.quantisation.integers import LAYER, Mlx
from tests.support import models, plain, widths

UP, TOKENS = "model.layers.1.mlp.up_proj", [list(range(2, 14))]
SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


@pytest.fixture
def mx():
    return pytest.importorskip("mlx.core")


@pytest.fixture
def utils():
    return pytest.importorskip("mlx_lm.utils")


@pytest.fixture
def quantised(mx, utils, tmp_path):
    def save(bits=4, kind="llama", mode="affine", choose=None, dtype=torch.float32, **settings):
        source = widths.transformer(kind, **SIZES, intermediate_size=128, **settings)
        source.to(dtype).save_pretrained(tmp_path / "plain")
        model, config = utils.load_model(tmp_path / "plain")
        size = 16 if mode == "nvfp4" else 32
        model, config = utils.quantize_model(
            model, config, size, bits, mode, quant_predicate=choose
        )
        utils.save_model(base := tmp_path / "base", model)
        utils.save_config(config, base / "config.json")
        return base

    return save


@pytest.fixture
def logits(mx, utils):
    def run(folder, adapter=None):
        model = utils.load_model(folder)[0]
        model = utils.load_adapters(model, str(adapter)) if adapter else model
        return torch.tensor(model(mx.array(TOKENS)).astype(mx.float32).tolist())

    return run


def adapter_in(folder, modules=(UP,), shape=(128, 64), extra=None, **config):
    pairs = plain.factors(modules, shape)
    return plain.save_peft(folder / "peft", pairs, extra, lora_alpha=0.5, **config)


@pytest.mark.slow_except("4")
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_mlx_lm_runs_the_result_like_the_base_with_its_adapter(bits, quantised, logits, tmp_path):
    def choose(path, _):
        return {"bits": 8, "group_size": 64} if path.endswith("down_proj") else True

    base, adapter = quantised(bits, choose=choose, tie_word_embeddings=True), adapter_in(tmp_path)
    lorafold.convert(adapter, own := tmp_path / "mlx", to="mlx")
    expected = logits(base, own)
    lorafold.merge(base, adapter, tmp_path / "floats", dtype="float32")
    assert widths.distance(logits(tmp_path / "floats"), expected) < 1e-4

    assert f"MLX int{bits}" in lorafold.merge(base, adapter, out := tmp_path / "out").quantisation
    assert widths.distance(logits(out), expected) < widths.distance(logits(base), expected) * (
        2.5 / 2 ** (bits / 1.4)
    )
    lorafold.merge(base, own, tmp_path / "from_mlx")
    assert widths.distance(logits(tmp_path / "from_mlx"), logits(out)) < 0.01
    assert b'"format":"mlx"' in (out / "model.safetensors").read_bytes()[:20000]


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_an_adapter_may_untie_a_quantised_head(is_replaced, dtype, quantised, logits, tmp_path):
    base = quantised(8, tie_word_embeddings=True, dtype=torch.bfloat16)
    shape = (widths.VOCABULARY, 64)
    if is_replaced:
        head = {"lm_head.weight": plain.noise(*shape, dtype=torch.bfloat16)}
        adapter = adapter_in(tmp_path, extra=head, modules_to_save=["lm_head"])
    else:
        adapter = adapter_in(tmp_path, ["lm_head"], shape)
    lorafold.merge(base, adapter, tmp_path / "floats", dtype="float32")
    lorafold.merge(base, adapter, out := tmp_path / "out", dtype=dtype)
    assert not json.loads((out / "config.json").read_text())["tie_word_embeddings"]
    assert widths.distance(logits(out), logits(tmp_path / "floats")) < 0.05
    assert widths.distance(logits(out), logits(base)) > 0.2
    assert {t.dtype for t in models.read_tensors(out).values()} <= {torch.bfloat16, torch.uint32}


def test_stacked_experts_are_copied_or_decoded(quantised, logits, tmp_path):
    base = quantised(kind="mixtral", num_local_experts=3)
    adapter = adapter_in(tmp_path, ["model.layers.0.self_attn.k_proj"], (32, 64))
    lorafold.merge(base, (adapter, 0), tmp_path / "floats", dtype="float32")
    assert widths.distance(logits(tmp_path / "floats"), logits(base)) < 1e-4
    before, after = models.read_tensors(base), lorafold.merge(base, adapter).tensors
    stacks = [name for name in before if "switch_mlp" in name]
    assert stacks
    assert all(torch.equal(before[name], after[name]) for name in stacks)


@pytest.mark.parametrize(("mode", "bits"), [("mxfp4", 4), ("nvfp4", 4), ("mxfp8", 8)])
def test_the_float_modes_are_decoded_and_kept(mode, bits, quantised, logits, tmp_path):
    def choose(path, _):
        return {"bits": 8, "group_size": 32} if path.endswith("down_proj") else True

    base, adapter = quantised(bits, mode=mode, choose=choose), adapter_in(tmp_path)
    lorafold.convert(adapter, tmp_path / "mlx", to="mlx")
    expected = logits(base, tmp_path / "mlx")
    lorafold.merge(base, adapter, tmp_path / "floats", dtype="float32")
    assert widths.distance(logits(tmp_path / "floats"), expected) < 1e-4
    lorafold.merge(base, adapter, out := tmp_path / "out")
    assert widths.distance(logits(out), expected) < 0.4 * widths.distance(logits(base), expected)
    before, after = models.read_tensors(base), lorafold.merge(base, (adapter, 0)).tensors
    assert all(torch.equal(before[name], after[name]) for name in before)


def test_a_layer_with_a_further_scale_is_refused(tmp_path):
    tensors = Mlx().tensors() | {f"{LAYER}.global_scale": torch.ones(1)}
    base = plain.save_model(tmp_path / "base", tensors, **Mlx().config)
    with pytest.raises(LorafoldError, match=f"beside {LAYER}.global_scale"):
        lorafold.merge(base, adapter_in(tmp_path, [LAYER], Mlx().shape))


@pytest.mark.parametrize(
    "change", [{"bits": 8}, {"group_size": "many"}, {LAYER: {"mode": "mxfp4"}}]
)
def test_a_config_that_does_not_fit_the_tensors_is_refused(change, tmp_path):
    settings = Mlx().config["quantization"] | change
    base = plain.save_model(tmp_path / "base", Mlx().tensors(), quantization=settings)
    with pytest.raises(LorafoldError, match=f"{LAYER}.weight and the tensors beside it"):
        lorafold.merge(base, adapter_in(tmp_path, [LAYER], Mlx().shape))
