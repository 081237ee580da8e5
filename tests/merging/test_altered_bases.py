"""Bases that a quantiser changed in more ways than by rounding."""

import pytest
import torch
import transformers

import lorafold
from lorafold.errors import LorafoldError
from tests.quantisation.integers import LAYER, Awq, CompressedTensors, Gptq
from tests.support import plain, widths


def job(folder, form, trained_on=None, name="base", tensors=None):
    base = plain.save_model(folder / name, form.tensors() | (tensors or {}), **form.config)
    pairs = plain.factors([LAYER], form.shape)
    return base, plain.save_peft(folder / "adapter", pairs, base_model_name_or_path=trained_on)


def warning(base, adapter):
    return next((w for w in lorafold.merge(base, adapter).warnings if "rescales" in w), None)


@pytest.mark.parametrize(
    ("trained_on", "words"), [("org/base", None), ("org/Model-7B", "names org"), (None, "does not")]
)
def test_awq_warns_unless_the_adapter_was_trained_on_it(trained_on, words, tmp_path):
    found = warning(*job(tmp_path, Awq(), trained_on))
    assert words in found and "--quantize int4" in found if words else not found


def test_the_quantised_model_may_be_named_by_its_path_or_its_hub_name(tmp_path):
    assert not warning(*job(tmp_path / "a", Awq(), str(tmp_path / "a" / "base")))
    assert not warning(*job(tmp_path / "b", Awq(), "org/Model-7B-AWQ"))
    assert warning(*job(tmp_path / "c", Awq(), str(tmp_path / "a" / "base")))


def test_a_recipe_or_a_name_shows_smoothing(tmp_path):
    base, adapter = job(tmp_path, CompressedTensors(), "org/Model-7B")
    (base / "recipe.yaml").write_text("stage:\n  modifiers:\n    GPTQModifier: {}\n")
    assert not warning(base, adapter)
    assert "awq" in warning(job(tmp_path / "b", CompressedTensors(), name="Model-AWQ")[0], adapter)
    (base / "recipe.yaml").write_text("stage:\n  modifiers:\n    SmoothQuantModifier: {}\n")
    assert "SmoothQuant" in warning(base, adapter)


def test_an_adapter_for_a_smoothed_model_warns_on_any_other(tmp_path):
    assert "org/base-AWQ" in warning(*job(tmp_path, Gptq(), "org/base-AWQ"))


def test_scaled_activations_are_kept_and_never_decoded_away(tmp_path):
    base, adapter = job(tmp_path, Awq(), tensors={"layers.0.act.scales": torch.ones(48)})
    assert "layers.0.act.scales" in lorafold.merge(base, adapter).tensors
    with pytest.raises(LorafoldError, match=r"divides its activations by layers\.0\.act\.scales"):
        lorafold.merge(base, adapter, dtype="float16")


def test_a_packed_head_that_no_config_group_describes_is_refused(tmp_path):
    form = CompressedTensors()
    tensors = form.tensors("model.embed_tokens")
    base = plain.save_model(tmp_path / "base", tensors, tie_word_embeddings=True, **form.config)
    adapter = plain.save_peft(tmp_path / "adapter", plain.factors(["lm_head"], form.shape))
    with pytest.raises(LorafoldError, match=r"unties lm_head\.weight.*--dtype"):
        lorafold.merge(base, adapter)
    assert "lm_head.weight" in lorafold.merge(base, adapter, dtype="float16").tensors


def test_gpt2_s_turned_layers_stay_quantised(tmp_path):
    source = widths.transformer("gpt2", hidden_size=64, num_attention_heads=4, n_inner=128)
    source.save_pretrained(tmp_path / "plain")
    config = transformers.BitsAndBytesConfig(load_in_8bit=True)
    load = type(source).from_pretrained
    model = load(tmp_path / "plain", quantization_config=config, device_map="cpu")
    model.save_pretrained(base := tmp_path / "base")
    pairs = plain.factors(["transformer.h.0.attn.c_proj"], (64, 64))
    adapter = plain.save_peft(tmp_path / "adapter", pairs, fan_in_fan_out=True, lora_alpha=0.5)
    with pytest.raises(LorafoldError, match=r"axes swapped.*--quantize same"):
        lorafold.merge(base, adapter)
    lorafold.merge(base, adapter, tmp_path / "out", quantize="same")
    lorafold.merge(tmp_path / "plain", adapter, tmp_path / "exact")
    ours, exact = (widths.outputs(load(tmp_path / n, device_map="cpu")) for n in ("out", "exact"))
    assert widths.distance(ours, exact) < 0.2 * widths.distance(widths.outputs(model), exact)
