"""Healing brings a narrowed model closer to its original, and never makes it worse."""

import copy
import sys

import pytest
import torch
import transformers

import lorafold
from lorafold import LorafoldError
from lorafold.shrinking.healing import by_block, by_model, healer
from tests.support import widths

QUICK = {"window_tokens": 16, "windows": 8}


@pytest.mark.one_case_in(7)
@pytest.mark.parametrize(
    ("kind", "by", "sizes"),
    [
        ("llama", "model", {"hidden": 42}),
        ("llama", "block", {"hidden": 42}),
        ("qwen3", "model", {"mlp": 50, "heads": 4}),
        ("qwen2", "block", {"hidden": 40, "method": "activation"}),
        ("gpt2", "model", {"hidden": 42}),
        ("gpt2", "block", {"mlp": 50}),
        ("bert", "block", {"hidden": 42}),
    ],
    ids=str,
)
def test_the_healed_model_is_closer_on_new_text(kind, by, sizes, text, tmp_path):
    model = widths.transformer(kind, tie_word_embeddings=kind != "qwen3")
    source = widths.saved(model, tmp_path / "model")
    options = {"calibrate": text, **sizes, **QUICK}
    lorafold.shrink(source, tmp_path / "cut", **options)
    report = lorafold.shrink(source, tmp_path / "healed", heal=60, heal_by=by, **options)
    before, after = (widths.unseen_divergence(model, tmp_path / name) for name in ("cut", "healed"))
    assert after < 0.95 * before
    assert report.warnings == ()
    assert report.healing.by == by
    assert 0 < report.healing.steps <= 60
    assert report.healing.loss < report.healing.loss_before
    assert bool(report.healing.generated_tokens) == (kind != "bert")
    assert {path.name for path in tmp_path.iterdir()} == {"cut", "healed", "model", "sample.txt"}


@pytest.mark.slow_except("llama-AutoModel")
@pytest.mark.parametrize(
    ("kind", "auto"),
    [
        ("llama", "AutoModel"),
        ("llama", "AutoModelForSequenceClassification"),
        ("gpt2", "AutoModelForSequenceClassification"),
    ],
)
def test_a_decoder_without_a_language_head_heals_on_the_given_text(kind, auto, text, tmp_path):
    model = widths.transformer(kind, getattr(transformers, auto), pad_token_id=0)
    source, options = widths.saved(model, tmp_path / "model"), {"mlp": 50, **QUICK}
    lorafold.shrink(source, tmp_path / "cut", calibrate=text, **options)
    report = lorafold.shrink(source, tmp_path / "healed", calibrate=text, heal=30, **options)
    wanted = widths.outputs(model.base_model)
    before, after = (
        widths.distance(widths.outputs(widths.loaded(model, tmp_path / name).base_model), wanted)
        for name in ("cut", "healed")
    )
    assert after < before
    assert (report.healing.by, report.healing.generated_tokens) == ("block", 0)
    with pytest.raises(LorafoldError, match="needs --calibrate"):
        lorafold.shrink(source, heal=5, dry_run=True, **options)
    with pytest.raises(LorafoldError, match="use --heal-by block"):
        lorafold.shrink(source, calibrate=text, heal=5, heal_by="model", **options)


def test_too_little_text_to_hold_back_is_named_with_a_remedy_that_works(text, tmp_path):
    source = widths.saved(widths.transformer("bert"), tmp_path / "model")
    options = {"mlp": 50, "calibrate": text, "heal": 2, "window_tokens": 16}
    with pytest.raises(LorafoldError, match=r"sample\.txt: no text is left.*lower --windows"):
        lorafold.shrink(source, windows=1000, **options)
    assert lorafold.shrink(source, windows=8, **options).healing


def test_only_the_automatic_form_needs_psutil(llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "psutil", None)
    with pytest.raises(LorafoldError, match=r"needs psutil; run .*pip.* install.* psutil"):
        lorafold.shrink(llama, mlp=50, heal=2, dry_run=True)
    assert lorafold.shrink(llama, mlp=50, heal=2, heal_by="block", dry_run=True).dry_run


def test_a_model_heals_on_its_own_writing_alone(llama, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    lorafold.shrink(llama, tmp_path / "cut", mlp=50)
    report = lorafold.shrink(llama, tmp_path / "healed", mlp=50, heal=30, **QUICK)
    assert (report.method, report.calibration, report.warnings) == ("rotate", (), ())
    assert widths.unseen_divergence(model, tmp_path / "healed") < widths.unseen_divergence(
        model, tmp_path / "cut"
    )


@pytest.mark.slow_except("model-lorafold.shrinking.healing.by_model")
@pytest.mark.parametrize(("by", "module"), [("model", by_model), ("block", by_block)])
def test_training_that_does_harm_is_undone(by, module, llama, text, monkeypatch):
    monkeypatch.setattr(module, "_RATE", 10.0)
    report = lorafold.shrink(
        llama, mlp=50, method="slice", calibrate=text, heal="auto", heal_by=by, **QUICK
    )
    assert report.healing.steps == 0
    assert report.healing.loss == report.healing.loss_before
    assert "as it was cut" in report.warnings[0]
    torch.testing.assert_close(
        report.tensors, lorafold.shrink(llama, mlp=50).tensors, atol=0, rtol=0
    )


def test_a_model_that_does_not_fit_is_healed_by_block(llama, text, monkeypatch):
    monkeypatch.setattr(healer, "free_bytes", lambda device: 100_000)
    report = lorafold.shrink(llama, mlp=50, calibrate=text, heal=5, **QUICK)
    assert report.healing.by == "block"
    assert "one block at a time" in report.warnings[0]


@pytest.mark.slow_except("model")
@pytest.mark.parametrize("by", ["model", "block"])
def test_it_repeats_and_leaves_a_state_dict_as_it_was(by, llama, text):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    state = model.state_dict()
    before = copy.deepcopy(state)
    options = {"config": llama / "config.json", "calibrate": text, "heal": 5, "heal_by": by}
    first = lorafold.shrink(state, mlp=50, method="slice", **options, **QUICK)
    with torch.inference_mode():
        second = lorafold.shrink(state, mlp=50, method="slice", **options, **QUICK)
    assert first.healing.steps == 5
    torch.testing.assert_close(first.tensors, second.tensors, atol=0, rtol=0)
    torch.testing.assert_close(state, before, atol=0, rtol=0)


def test_a_short_text_is_enough(llama, tmp_path):
    (short := tmp_path / "short.txt").write_text("w2 w3 w4 w5")
    report = lorafold.shrink(llama, mlp=50, calibrate=short, heal=10, **QUICK)
    assert report.healing.loss < report.healing.loss_before


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("llama", {"heal": "often"}, "number of training steps, or auto"),
        ("llama", {"heal": 0}, "from 1 up"),
        ("llama", {"heal": 5, "heal_by": "layer"}, "auto, model or block"),
        ("vit", {"heal": 5}, "--heal is for language models"),
        ("bert", {"heal": 5}, "needs --calibrate"),
    ],
)
def test_what_cannot_be_healed_is_refused(kind, options, message, tmp_path):
    source = widths.saved(widths.transformer(kind), tmp_path / "model")
    with pytest.raises(LorafoldError, match=message):
        lorafold.shrink(source, tmp_path / "out", mlp=50, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_vocabulary_of_several_tiles_is_compared_across_widths(text, tmp_path):
    model = widths.transformer("llama", vocab_size=50_000, num_hidden_layers=1)
    source = widths.saved(model, tmp_path / "model")
    report = lorafold.shrink(source, hidden=36, method="slice", calibrate=text, heal=3, **QUICK)
    assert 0 < report.healing.loss < report.healing.loss_before
