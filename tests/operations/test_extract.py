"""Adapters made of full fine-tunes."""

import peft
import pytest
import torch

import lorafold
from lorafold.errors import MismatchError
from tests.support import pipelines, plain, widths


def saved_pair(tmp_path, kind, change, **settings):
    """A base in shards, and its fine-tune in one torch archive."""
    model = widths.transformer(kind, **settings)
    model.save_pretrained(tmp_path / "base", max_shard_size="40kB")
    torch.manual_seed(5)
    with torch.no_grad():
        change(model)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path / "tuned")
    torch.save(model.state_dict(), tmp_path / "tuned" / "pytorch_model.bin")
    return model, tmp_path / "base", tmp_path / "tuned"


def everything(model):
    """A rank of 3 on layers, and noise on all else but the last block."""
    for name, values in model.named_parameters():
        if ".1." not in name:
            is_layer = values.ndim == 2 and ".0." in name
            shape = values.shape
            values += (
                torch.randn(shape[0], 3) @ torch.randn(3, shape[1])
                if is_layer
                else torch.randn(shape)
            ) / 30


@pytest.mark.one_case_in(4)
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {"tie_word_embeddings": True}), ("qwen2", {}), ("gpt2", {}), ("bert", {})],
)
def test_a_low_rank_fine_tune_comes_back_in_peft_and_by_merge(kind, settings, tmp_path):
    model, base, tuned = saved_pair(tmp_path, kind, everything, **settings)
    report = lorafold.extract(base, tuned, tmp_path / "adapter", max_error=1e-4)
    assert {module.rank for module in report.modules if ".0." in module.name} == {3}
    assert not any(".1." in module.name for module in report.modules)
    wrapped = peft.PeftModel.from_pretrained(
        type(model).from_pretrained(base), tmp_path / "adapter"
    )
    assert widths.distance(widths.outputs(wrapped), widths.outputs(model)) < 1e-4
    lorafold.merge(base, tmp_path / "adapter", tmp_path / "merged")
    merged = widths.loaded(model, tmp_path / "merged")
    assert widths.distance(widths.outputs(merged), widths.outputs(model)) < 1e-4
    assert merged.config.tie_word_embeddings == model.config.tie_word_embeddings


@pytest.mark.parametrize("to", ["peft", "comfy"])
def test_a_grown_vocabulary_is_carried(to, tmp_path):
    def grow(model):
        everything(model)
        model.resize_token_embeddings(70, mean_resizing=False)

    model, base, tuned = saved_pair(tmp_path, "llama", grow)
    lorafold.extract(base, tuned, tmp_path / "adapter", rank=3, to=to)
    lorafold.merge(base, tmp_path / "adapter", tmp_path / "merged")
    plain.assert_same(widths.loaded(model, tmp_path / "merged").state_dict(), model.state_dict())


@pytest.mark.parametrize("shape", [(40, 24), (300, 400)])
def test_the_error_is_near_the_best_and_what_is_omitted_has_its_cost(shape):
    base = {"a.weight": plain.noise(*shape), "a.bias": plain.noise(shape[0])}
    change = plain.noise(*shape, seed=1) / torch.arange(1, shape[1] + 1).sqrt()
    tuned = {"a.weight": base["a.weight"] + change, "a.bias": base["a.bias"] + 1}
    report = lorafold.extract(base, tuned, rank=5, to="diffusers")
    values = torch.linalg.svdvals(change.double())
    merged = lorafold.merge(base, report.tensors).tensors
    error = float((merged["a.weight"] - tuned["a.weight"]).norm())
    assert error == pytest.approx(float(values[5:].norm()), rel=2e-3)
    assert report.error == pytest.approx(error / float(values.norm()), rel=1e-4)
    whole = (float(values.square().sum()) + shape[0]) ** 0.5
    assert [(o.name, o.error) for o in report.omitted] == [
        ("a.bias", pytest.approx(shape[0] ** 0.5 / whole))
    ]
    assert report.total_error == pytest.approx((error**2 + shape[0]) ** 0.5 / whole, rel=1e-4)
    again = lorafold.extract(base, tuned, rank=5, to="diffusers", workers=1)
    torch.testing.assert_close(again.tensors, report.tensors, rtol=0, atol=0)


def test_a_diffusion_fine_tune_gets_original_names_and_differences(tmp_path):
    model = pipelines.build("flux")
    base, updates = model.state_dict(), pipelines.adapter(model, "")[1]
    tuned = pipelines.plus(base, updates | {"proj_out.bias": torch.ones(4)})
    report = lorafold.extract(base, tuned, tmp_path / "a.safetensors", max_error=1e-4)
    assert report.carried == ("lora_unet_final_layer_linear.diff_b",)
    plain.assert_same(lorafold.merge(base, report.output).tensors, tuned)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, "the same weights"),
        ({"layers.0.proj.weight": torch.ones(3, 3)}, "is 3x3 in"),
        ({"layers.9.proj.weight": torch.ones(3, 3)}, "1 tensor that the state dict lacks"),
    ],
)
def test_models_that_do_not_go_together_are_refused(change, words):
    base = plain.base_tensors()
    tuned = {name: tensor.bfloat16() for name, tensor in base.items()} | change
    with pytest.raises(MismatchError, match=words):
        lorafold.extract(base, tuned, rank=2)


@pytest.mark.one_case_in(4)
@pytest.mark.parametrize("kind", ["llama", "bert"])
@pytest.mark.parametrize("route", [["comfy"], ["peft", "comfy"]], ids=str)
def test_a_tied_head_follows_its_table_in_any_dialect(kind, route, tmp_path):
    model, base, tuned = saved_pair(tmp_path, kind, everything, tie_word_embeddings=True)
    model.save_pretrained(tuned)
    adapter = lorafold.extract(base, tuned, tmp_path / "a", rank=48, to=route[0]).output
    if route[1:] and kind == "llama":  # BERT's new biases are more than ComfyUI's dialect holds
        adapter = lorafold.convert(adapter, tmp_path / "b", to=route[1], base=base).output
    lorafold.merge(base, adapter, tmp_path / "merged")
    merged = widths.loaded(model, tmp_path / "merged")
    assert widths.distance(widths.outputs(merged), widths.outputs(model)) < 1e-4
    if route[0] == "peft":
        wrapped = peft.PeftModel.from_pretrained(type(model).from_pretrained(base), tmp_path / "a")
        assert widths.distance(widths.outputs(wrapped), widths.outputs(model)) < 1e-4


def test_what_an_adapter_cannot_hold_or_peft_cannot_find_is_named(tmp_path):
    def stretch(model):
        everything(model)
        model.config.rope_parameters["rope_theta"] *= 4

    _, base, tuned = saved_pair(tmp_path, "llama", stretch)
    assert "differ in rope_theta," in lorafold.extract(base, tuned, rank=3).warnings[-1]
    models = ({"layers.0.experts.1.w1.weight": plain.noise(4, 5, seed=n)} for n in (0, 1))
    assert "renames layers.0.experts" in lorafold.extract(*models, rank=3).warnings[-1]
