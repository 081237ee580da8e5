"""Whole models compare by their weights, or by their changes from a base, and can answer a text."""

import pytest
import torch
import transformers

import lorafold
from lorafold.comparing import measuring
from tests.support import models, plain, quantised, widths
from tests.support.comparisons import assert_figures, updates_of


def floats(tensors):
    return {name: t for name, t in tensors.items() if t.is_floating_point()}


def test_models_compare_by_their_weights_in_any_tiles(job, monkeypatch):
    monkeypatch.setattr(measuring, "_TILE_ELEMENTS", 25)
    report = lorafold.compare([job.base, job.expected])
    assert (report.compared, report.base) == ("weights", None)
    assert_figures(report.overall, [floats(job.tensors), floats(job.expected)])
    assert [block.name for block in report.blocks] == ["layers.0", "layers.1", "layers.2", "other"]


def test_a_model_meets_an_adapter_on_the_base_that_it_names(job, monkeypatch):
    monkeypatch.setattr(measuring, "_TILE_ELEMENTS", 25)
    models.edit_adapter_config(job.adapter, base_model_name_or_path=str(job.base))
    report = lorafold.compare([job.expected, (job.adapter, 0.5)])
    assert (report.compared, report.base) == ("updates", str(job.base))
    assert_figures(report.overall, [updates_of(job.pairs, 5 / 3), updates_of(job.pairs, 5 / 6)])
    assert report.inputs[0].weights == 3 and not report.inputs[1].lacks


def test_a_tied_table_counts_once_however_it_is_stored(tmp_path):
    model = models.build("llama", tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "a")
    doubled = {name: 2 * tensor for name, tensor in model.state_dict().items()}
    own = dict(model.named_parameters())
    for order in (1, -1):
        report = lorafold.compare([tmp_path / "a", doubled][::order])
        assert_figures(report.overall, [own, {n: 2 * t for n, t in own.items()}][::order])


def test_a_gguf_file_meets_the_model_that_it_was_made_from(tmp_path):
    model = widths.transformer("llama")
    model.save_pretrained(tmp_path / "a")
    quantised.save_model(tmp_path / "a.gguf", model)
    report = lorafold.compare([tmp_path / "a", tmp_path / "a.gguf"])
    assert report.overall.distance[0][1] == 0 and not report.warnings


def test_the_rows_added_to_a_table_are_no_update(tmp_path):
    base = models.save_base(tmp_path / "base", "llama")
    old, name = models.read_tensors(base), "model.embed_tokens.weight"
    changes = [plain.noise(models.VOCAB + 2, models.HIDDEN, seed=seed) for seed in (1, 2)]
    padded = torch.nn.functional.pad(old[name], (0, 0, 0, 2))
    report = lorafold.compare([old | {name: padded + own} for own in changes], base=base)
    assert_figures(report.overall, [{name: own[:-2]} for own in changes])
    assert_figures(report.saved[0], [{name: own[-2:]} for own in changes])
    assert "42x16" in lorafold.compare([base, old | {name: padded}]).warnings[0]


def test_a_tensor_that_one_model_lacks_is_named(job):
    fewer = {name: t for name, t in job.tensors.items() if name != "layers.1.norm.weight"}
    report = lorafold.compare([job.base, fewer])
    assert_figures(report.overall, [floats(job.tensors), floats(fewer)])
    assert "lacks 1 tensor (layers.1.norm.weight)" in report.warnings[0]


def test_what_has_no_meaning_for_models_is_refused(job):
    for inputs, options, words in (
        ([job.base, (job.base, 0.5)], {}, "takes no strength"),
        ([job.base, job.base], {"strength": 2}, "all models"),
        ([job.base, job.base], {"only": "absent"}, "leave no weight"),
        ([job.base, job.adapter], {}, "pass the model that they are for as --base"),
        ([job.base, plain.base_tensors(shape=(10, 12))], {}, "one architecture and size"),
        ([job.base], {}, "at least two"),
    ):
        with pytest.raises(lorafold.LorafoldError, match=words):
            lorafold.compare(inputs, **options)


def test_a_sweep_of_strengths_answers_as_the_merged_models_do(tmp_path):
    model = widths.transformer("llama")
    base, state = tmp_path / "base", model.state_dict()
    widths.saved(model, base)
    pairs = plain.factors(["model.layers.0.self_attn.v_proj"], (24, 48))
    adapter = plain.save_peft(tmp_path / "a", pairs, base_model_name_or_path=str(base))
    (text := tmp_path / "text.txt").write_text(" ".join(widths.words(20)))
    files = plain.listing(tmp_path)
    found = lorafold.compare([f"{adapter}:{s}" for s in (0.5, 1, 0)], evaluate=text).evaluation
    assert plain.listing(tmp_path) == files

    tokens = transformers.AutoTokenizer.from_pretrained(base)(text.read_text(), return_tensors="pt")
    state = {name: tensor.clone() for name, tensor in state.items()}
    for score, strength in zip((found.reference, *found.results), (0.5, 1, 0), strict=True):
        model.load_state_dict(plain.merged(state, pairs, strength * 5 / 3))
        loss = model(tokens.input_ids, labels=tokens.input_ids).loss.item()
        assert score.loss == pytest.approx(loss, rel=1e-4)
    assert found.results[1].kl == pytest.approx(found.base.kl) and found.base.kl > 0

    lorafold.merge(base, (adapter, 0.5), tmp_path / "merged")
    whole = lorafold.compare([tmp_path / "merged", base], evaluate=text).evaluation
    assert whole.base is None and whole.results[0].kl == pytest.approx(found.base.kl, rel=1e-3)
