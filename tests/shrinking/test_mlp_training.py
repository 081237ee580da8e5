"""With --heal, the cut trains the units that each MLP keeps, and weighs errors by their effect."""

import copy

import pytest
import torch

import lorafold
from lorafold.shrinking import mlp_training
from lorafold.shrinking.healing import healer
from tests.support import widths

OPTIONS = {"mlp": 50, "heal": 30, "windows": 96, "window_tokens": 16}


@pytest.fixture(autouse=True)
def only_the_cut(monkeypatch):
    monkeypatch.setattr(healer, "heal_by_model", lambda *_: 0)
    monkeypatch.setattr(healer, "heal_by_block", lambda *_, **__: 0)
    monkeypatch.setattr(mlp_training, "_TOKENS_PER_STEP", 128)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "sample.txt").write_text(" ".join(widths.words(6000)))
    return tmp_path / "sample.txt"


@pytest.mark.one_case_in(5)
@pytest.mark.parametrize(
    ("kind", "settings", "options"),
    [
        ("llama", {"mlp_bias": True}, {"heal_by": "block"}),
        ("llama", {}, {"hidden": 48}),
        ("phi3", {}, {}),
        ("gemma2", {}, {}),
        ("olmo2", {}, {}),
    ],
    ids=str,
)
def test_trained_units_are_closer_than_refitted_ones(
    kind, settings, options, text, tmp_path, monkeypatch
):
    model = widths.transformer(kind, **settings)
    source = widths.saved(model, tmp_path / "original")
    lorafold.shrink(source, tmp_path / "trained", calibrate=text, **OPTIONS, **options)
    monkeypatch.setattr(mlp_training, "_train", lambda *_: None)
    lorafold.shrink(source, tmp_path / "refitted", calibrate=text, **OPTIONS, **options)
    trained, refitted = (
        widths.unseen_divergence(model, tmp_path / name) for name in ("trained", "refitted")
    )
    assert trained < 0.97 * refitted


def test_a_state_dict_is_left_as_it_was(text, llama):
    model = widths.transformer("llama")
    before = copy.deepcopy(tensors := model.state_dict())
    config = model.config.to_dict()
    lorafold.shrink(tensors, config=config, tokenizer=llama, calibrate=text, **OPTIONS)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0)


def test_units_that_write_only_what_the_head_ignores_are_dropped_first(text, tmp_path):
    model = widths.transformer("llama", num_hidden_layers=1, tie_word_embeddings=False)
    writer = model.model.layers[0].mlp.down_proj.weight.data
    model.lm_head.weight.data[:, 24:] = 0
    model.model.embed_tokens.weight.data *= 10  # so that the units barely move the final norm
    writer[:24, :30], writer[24:, 30:] = 0, 0
    writer[:, :30] *= 1.5  # by size alone, these would be kept
    source = widths.saved(model, tmp_path / "original")
    for by in ("model", "block"):
        lorafold.shrink(source, tmp_path / by, calibrate=text, heal_by=by, **OPTIONS)
    weighted, plain = (widths.unseen_divergence(model, tmp_path / by) for by in ("model", "block"))
    assert weighted < 0.3 * plain
