"""`extract` counts or names all that its adapter lacks, and each option that has no effect."""

import json

import pytest
import torch

import lorafold
from tests.support import loading, models, plain
from tests.support.loading import fine_tune, notable

LAYER = "model.layers.0.self_attn.q_proj.weight"
TABLE = "model.embed_tokens.weight"


@pytest.fixture
def folders(tmp_path):
    model = loading.save_base(tmp_path / "base", "llama", tie_word_embeddings=True)
    fine_tune(model).save_pretrained(tmp_path / "tuned")
    return tmp_path / "base", tmp_path / "tuned"


def norm(tensors):
    return float(torch.cat([tensor.double().flatten() for tensor in tensors]).norm())


@pytest.mark.parametrize("name", [TABLE, "score.weight"], ids=["new tokens", "new head"])
@pytest.mark.parametrize("options", [{"to": "diffusers"}, {"only": "q_proj"}], ids=str)
def test_omitted_rows_that_the_base_lacks_count_in_full(name, options):
    base = {LAYER: plain.noise(6, 5), TABLE: plain.noise(7, 5)}
    update, rows = plain.noise(6, 1) @ plain.noise(1, 5), plain.noise(2, 5, seed=1)
    added = torch.cat([base[TABLE], rows]) if name == TABLE else rows
    tuned = base | {LAYER: base[LAYER] + update, name: added}
    report = lorafold.extract(base, tuned, rank=1, **options)
    assert report.error < 1e-5
    assert report.total_error == pytest.approx(norm([rows]) / norm([rows, update]), rel=1e-4)


@pytest.mark.parametrize("to", ["peft", "comfy"])
def test_the_rounding_of_whole_tensors_counts(to):
    base = {LAYER: plain.noise(6, 5), "model.norm.weight": 1 + plain.noise(50)}
    tuned = {name: tensor + 1e-3 * torch.ones_like(tensor) for name, tensor in base.items()}
    report = lorafold.extract(base, tuned, rank=1, to=to, dtype="bfloat16")
    merged = lorafold.merge(base, report.tensors, config=report.config).tensors
    lost, whole = (norm(tuned[name] - own[name] for name in base) for own in (merged, base))
    assert report.total_error == pytest.approx(lost / whole, rel=0.03)


def test_a_tied_table_counts_once_though_it_is_stored_twice(folders):
    base, tuned = folders
    old, new = models.read_tensors(base), models.read_tensors(tuned)
    models.write_tensors(tuned, new | {"lm_head.weight": new[TABLE]})
    report = lorafold.extract(base, tuned, skip="embed_tokens", max_error=1e-3)
    expected = norm([new[TABLE] - old[TABLE]]) / norm(new[name] - old[name] for name in old)
    assert report.total_error == pytest.approx(expected, rel=1e-3)
    assert any("--max-error bounds only" in warning for warning in report.warnings)


def test_a_skipped_bias_keeps_the_base_s_value_in_a_saved_module(tmp_path):
    model = loading.save_base(tmp_path / "base", "gpt2")
    bias = model.transformer.ln_f.bias.detach().clone()
    fine_tune(model).save_pretrained(tmp_path / "tuned")
    lorafold.extract(tmp_path / "base", tmp_path / "tuned", tmp_path / "a", rank=2, skip="f.bias")
    model.transformer.ln_f.bias.data = bias
    merged = loading.in_peft(model, tmp_path / "base", tmp_path / "a").merge_and_unload()
    loading.assert_same_weights(merged, model)


def test_a_changed_table_of_whole_numbers_is_named():
    base = {LAYER: plain.noise(6, 5), "router.table": torch.arange(4)}
    tuned = {name: tensor + 1 for name, tensor in base.items()}
    assert "router.table" in lorafold.extract(base, tuned, rank=1).warnings[-1]


def test_options_without_effect_are_named(folders):
    report = lorafold.extract(*folders, rank=2, skip="nothing", fan_in_fan_out=True)
    assert [warning.split()[0] for warning in report.warnings] == ["--skip", "--fan-in-fan-out"]
    torch.testing.assert_close(report.tensors, lorafold.extract(*folders, rank=2).tensors)


TRAINED = {
    "generation_config.json": json.dumps({"eos_token_id": [2, 9]}),
    "modules.json": "[]",
    "2_Dense/model.safetensors": "weights",
    "value_head.safetensors": "weights",
}


@pytest.mark.parametrize("to", ["peft", "comfy"])
def test_trained_files_are_carried_or_named(to, folders, tmp_path):
    base, tuned = folders
    (tuned / "2_Dense").mkdir()
    for name, text in (TRAINED | {"optimizer.pt": "state", "rng_state_0.pth": "state"}).items():
        (tuned / name).write_text(text)
    models.edit_config(tuned, id2label={"0": "no", "1": "yes"})
    told = " ".join(lorafold.extract(base, tuned, tmp_path / "a", rank=2, to=to).warnings)
    carried = {name for name in TRAINED if (tmp_path / "a" / name).exists()}
    assert carried == (TRAINED.keys() - {"value_head.safetensors"} if to == "peft" else set())
    assert all(name in told for name in {*TRAINED.keys() - carried, "generation_config.json"})
    assert "id2label" in told
    assert "optimizer" not in told
    assert "rng_state" not in told


def test_files_that_were_only_saved_again_need_no_warning(folders):
    base, tuned = folders
    models.edit_config(tuned, "generation_config.json", transformers_version="9.9")
    (base / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ text }}"}))
    (tuned / "tokenizer_config.json").write_text(json.dumps({"backend": "tokenizers"}))
    (tuned / "chat_template.jinja").write_text("{{ text }}")
    assert not notable(lorafold.extract(base, tuned, rank=2))
