"""Saved embeddings and heads are dropped if they are the base's, and can become low-rank."""

from functools import partial

import pytest
import torch

import lorafold
from lorafold.resizing import table_changes
from tests.support import models, native, served, single_files
from tests.support.models import PREFIX, lora

TABLES = ["embed_tokens", "lm_head"]
COMMANDS = {"resize": lorafold.resize, "convert": partial(lorafold.convert, to="peft")}
SAVED = {"save_embedding_layers": True}
both_commands = pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return models.save_base(tmp_path_factory.mktemp("base"), "llama")


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return models.save_base(tmp_path_factory.mktemp("tied"), "llama", tie_word_embeddings=True)


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    config = lora(["q_proj"], modules_to_save=TABLES)
    return models.train(base, tmp_path_factory.mktemp("trained"), config)


@both_commands
@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", *TABLES]])
def test_tables_that_equal_the_named_bases_are_dropped(command, targets, tied, tmp_path):
    trained = models.train(tied, tmp_path / "adapter", lora(targets), save=SAVED)
    report = command(trained.path, out := tmp_path / "out", rank=8)
    assert [table.outcome for table in report.tables] == ["dropped"] * 2 and not report.carried
    models.assert_logits(served.peft_logits(tied, out), trained.after, trained.before)
    assert len(command(trained.path, rank=8, tables="keep").carried) == 2


@both_commands
def test_only_the_unchanged_copy_is_dropped(command, base, tmp_path):
    adapter = models.train(base, tmp_path / "a", lora(["q_proj"], modules_to_save=TABLES)).path
    head = {f"{PREFIX}lm_head.weight": models.read_tensors(base)["lm_head.weight"].bfloat16()}
    models.write_tensors(adapter, models.read_tensors(adapter) | head)
    report = command(adapter, out := tmp_path / "out", rank=8)
    outcomes = {table.name: table.outcome for table in report.tables}
    assert outcomes == {"lm_head.weight": "dropped", "model.embed_tokens.weight": "kept"}
    expected = served.peft_logits(base, adapter)
    torch.testing.assert_close(served.peft_logits(base, out), expected, rtol=0, atol=0.02)


@both_commands
@pytest.mark.parametrize("rank", [None, 5])
def test_a_reduced_table_is_the_truncated_svd_of_its_change(
    command, rank, base, trained, tmp_path, monkeypatch
):
    monkeypatch.setattr(table_changes, "_TILE_ELEMENTS", 7 * models.HIDDEN)
    report = command(trained.path, out := tmp_path / "out", tables="reduce", rank=rank)
    old, new = models.read_tensors(base), models.read_tensors(trained.path)
    expected = models.deltas(trained.path)
    for table in report.tables:
        change = new[PREFIX + table.name].double() - old[table.name]
        expected[table.name] = best = single_files.truncated(change, rank or models.RANK)
        assert table.error == pytest.approx(((change - best).norm() / change.norm()).item(), 1e-4)
    assert len(report.tables) == 2 and any("--evaluate" in text for text in report.warnings)
    by_formula = models.logits_with(base, "CausalLM", expected)
    models.assert_logits(served.peft_logits(base, out), by_formula, trained.before)


@both_commands
def test_tables_count_toward_a_bound_on_the_error_or_size(command, trained):
    assert 0.2 < command(trained.path, tables="reduce", max_error=0.3).error <= 0.3
    assert 4000 < command(trained.path, tables="reduce", max_size=5000).size_bytes <= 5000


TIED = {
    "one copy": ({"modules_to_save": ["embed_tokens"]}, False),
    "tied copies": ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, False),
    "tokens": ({"trainable_token_indices": [3, 7, 8]}, False),
    "in place": ({}, True),
    "in place and adapted": ({"target_modules": ["q_proj", *TABLES], "use_rslora": True}, True),
    "in place beside a copy": ({"modules_to_save": ["lm_head"]}, True),
}


@pytest.mark.one_case_in(11)
@both_commands
@pytest.mark.parametrize("case", TIED)
def test_a_tied_head_follows_its_table_as_it_did_in_training(command, case, tied, tmp_path):
    (options, is_changed), model = TIED[case], models.load(tied, "CausalLM")
    wrapped = models.attach(model, lora(["q_proj"], **options))
    if is_changed:
        table = model.model.embed_tokens.weight.data
        table += 0.1 * torch.randn_like(table)
    wrapped.save_pretrained(tmp_path / "adapter", save_embedding_layers=is_changed)
    report = command(tmp_path / "adapter", out := tmp_path / "out", tables="reduce", rank=16)
    before = models.logits(models.load(tied, "CausalLM"))
    models.assert_logits(served.peft_logits(tied, out), models.logits(wrapped), before)
    assert not report.carried


@pytest.mark.parametrize(("family", "table"), [("gpt2", "wte"), ("gpt_neox", "embed_in")])
def test_other_families_tables_are_reduced(family, table, tmp_path):
    base = models.save_base(tmp_path / "base", family)
    config = lora(["c_attn", "dense"], modules_to_save=[table])
    trained = models.train(base, tmp_path / "adapter", config)
    assert not lorafold.resize(trained.path, tmp_path / "out", tables="reduce", rank=16).carried
    models.assert_logits(served.peft_logits(base, tmp_path / "out"), trained.after, trained.before)


@both_commands
def test_a_strength_leaves_a_reduced_table_as_a_merge_does(command, base, trained):
    report = command((trained.path, 0.5), tables="reduce", rank=16)
    merged = lorafold.merge(base, report.tensors, config=report.config).tensors
    torch.testing.assert_close(merged, lorafold.merge(base, (trained.path, 0.5)).tensors)
    assert any("no strength applies" in text for text in report.warnings)


def resized_vocabulary(base, folder, rows):
    model = models.load(base, "CausalLM")
    model.resize_token_embeddings(rows, mean_resizing=False)
    return models.train(base, folder, lora(["q_proj", *TABLES]), model=model)


@both_commands
def test_a_table_with_added_tokens_stays_whole(command, base, tmp_path):
    trained = resized_vocabulary(base, tmp_path, models.VOCAB + 2)
    report = command(trained.path, tables="reduce")
    assert {table.outcome for table in report.tables} == {"kept"}
    assert any("2 rows more" in text for text in report.warnings)


def test_a_table_cut_to_the_tokenizers_length_fits_the_whole_base_again(base, tmp_path):
    rows = models.VOCAB - 4
    trained = resized_vocabulary(base, tmp_path / "adapter", rows)
    report = lorafold.convert(trained.path, tmp_path / "out", to="peft", tables="reduce")
    merged = lorafold.merge(base, tmp_path / "out").tensors
    for name, expected in lorafold.merge(base, trained.path).tensors.items():
        torch.testing.assert_close(merged[name][: len(expected)], expected)
    assert len(merged["lm_head.weight"]) == models.VOCAB and not report.carried


@both_commands
def test_without_a_base_tables_are_kept_or_the_base_is_asked_for(command, base, tmp_path):
    adapter = models.train(base, tmp_path, lora(["q_proj"]), save=SAVED).path
    models.edit_adapter_config(adapter, base_model_name_or_path=str(tmp_path / "gone"))
    assert any("with --base" in text for text in command(adapter, rank=2).warnings)
    with pytest.raises(lorafold.LorafoldError, match=r"as --base \(it names .*gone"):
        command(adapter, tables="reduce")


def test_dropped_tables_let_an_adapter_go_to_a_dialect_without_them(base, tmp_path):
    adapter = models.train(base, tmp_path / "adapter", lora(["q_proj"]), save=SAVED).path
    report = lorafold.convert(adapter, tmp_path / "lora.gguf", to="gguf")
    assert len(report.tables) == 2 and not report.carried


def test_dora_has_to_become_plain_before_a_table_joins_it(base, tmp_path):
    config = lora(["q_proj"], use_dora=True, modules_to_save=["lm_head"])
    trained = models.train(base, tmp_path / "adapter", config)
    with pytest.raises(lorafold.LorafoldError, match="convert --to peft --rank N"):
        lorafold.resize(trained.path, tables="reduce")
    lorafold.convert(trained.path, out := tmp_path / "out", to="peft", rank=16, tables="reduce")
    models.assert_logits(served.peft_logits(base, out), trained.after, trained.before)


def test_a_head_that_mmpretrain_builds_its_model_from_is_never_dropped(tmp_path):
    native.mmpretrain(tmp_path)
    adapter, base = tmp_path / "epoch.pth", tmp_path / "vit.pth"
    report = lorafold.resize((adapter, 0.5), out := tmp_path / "out.pth", base=base)
    found, expected = (lorafold.merge(base, own).tensors for own in (out, (adapter, 0.5)))
    torch.testing.assert_close(found, expected)
    assert not report.tables
