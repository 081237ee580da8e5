"""A merge unties embedding and head exactly when the trained model had two tables."""

import pytest
import torch

import lorafold
from tests.support import models
from tests.support.models import VOCAB, assert_merged, lora, train

# Family: its embedding, its head, and a module that is neither.
MODULES = {
    "llama": ("embed_tokens", "lm_head", "v_proj"),
    "gpt2": ("wte", "lm_head", "c_attn"),
    "bert": ("word_embeddings", "predictions.decoder", "value"),
    "t5": ("embed_tokens", "lm_head", "v"),
    "bart": ("embed_tokens", "lm_head", "v_proj"),
    "whisper": ("embed_tokens", "proj_out", "v_proj"),
}
DECODERS = ["llama", "gpt2"]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def tied_base(tmp_path, family):
    return models.save_base(tmp_path / "base", family, tie_word_embeddings=True)


def assert_tied(model, base, out):
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert models.read_tensors(out).keys() == models.read_tensors(base).keys()


def assert_untied(model, out):
    # To T5 the flag also means "scale the output", so there only the behaviour is checked.
    if model.config.model_type != "t5":
        assert models.read_config(out)["tie_word_embeddings"] is False
    reader = model.get_decoder() if model.config.is_encoder_decoder else model
    table = reader.get_input_embeddings().weight
    assert not torch.equal(model.get_output_embeddings().weight, table)


@pytest.mark.slow_except("llama")
@pytest.mark.parametrize("family", MODULES)
def test_adapter_on_neither_table_leaves_them_tied(tmp_path, out, family):
    base = tied_base(tmp_path, family)
    adapter = train(base, tmp_path / "adapter", lora([MODULES[family][2]]))
    report = lorafold.merge(base, adapter.path, out)
    assert_tied(assert_merged(out, adapter), base, out)
    assert not report.config_changes


@pytest.mark.one_case_in(10)
@pytest.mark.parametrize("sides", [[0], [1], [0, 1]], ids=["embedding", "head", "both"])
@pytest.mark.parametrize(
    ("family", "tables"), [*((family, "auto") for family in MODULES), ("llama", False)]
)
def test_separate_updates_untie_the_tables(tmp_path, out, family, sides, tables):
    base = tied_base(tmp_path, family)
    config = lora([MODULES[family][side] for side in sides])
    adapter = train(base, tmp_path / "adapter", config, save={"save_embedding_layers": tables})
    report = lorafold.merge(base, adapter.path, out)
    assert_untied(assert_merged(out, adapter), out)
    assert family == "t5" or "tie_word_embeddings" in report.config_changes


@pytest.mark.one_case_in(2)
@pytest.mark.parametrize("family", ["gpt2", "bert", "t5", "bart"])
def test_tie_is_found_when_an_old_config_does_not_state_it(tmp_path, out, family):
    base = tied_base(tmp_path, family)
    models.edit_config(base, drop=["tie_word_embeddings", "scale_decoder_outputs"])
    adapter = train(base, tmp_path / "adapter", lora([MODULES[family][1]]))
    lorafold.merge(base, adapter.path, out)
    assert_untied(assert_merged(out, adapter), out)


def test_tied_base_that_stores_both_tables_is_untied_too(tmp_path, out):
    base = tied_base(tmp_path, "llama")
    tensors = models.read_tensors(base)
    models.write_tensors(base, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    adapter = train(base, tmp_path / "adapter", lora(["lm_head"]))
    lorafold.merge(base, adapter.path, out)
    assert_untied(assert_merged(out, adapter), out)


@pytest.mark.parametrize("family", ["llama", "whisper"])
def test_mirrored_update_is_added_once_to_the_one_table(tmp_path, out, family):
    base = tied_base(tmp_path, family)
    config = lora([MODULES[family][0]], ensure_weight_tying=True)
    adapter = train(base, tmp_path / "adapter", config)
    assert any(f"{MODULES[family][1]}.lora_A" in name for name in models.read_tensors(adapter.path))
    lorafold.merge(base, adapter.path, out)
    assert_tied(assert_merged(out, adapter), base, out)


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_partly_mirrored_updates_each_go_to_their_own_table(tmp_path, out, family):
    """PEFT mirrors `shared` onto the head, but encoder and decoder keep their own factors."""
    base = tied_base(tmp_path, family)
    adapter = train(base, tmp_path / "adapter", lora(["embed_tokens"], ensure_weight_tying=True))
    lorafold.merge(base, adapter.path, out)
    assert_merged(out, adapter)


@pytest.mark.parametrize("whole", [False, True], ids=["adapted", "saved whole"])
@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_tying_that_peft_was_asked_for_but_did_not_do_is_not_assumed(tmp_path, out, family, whole):
    """PEFT mirrors only embeddings whose names it knows, yet saves the flag regardless."""
    base = tied_base(tmp_path, family)
    embedding, head, inner = MODULES[family]
    targets, saved = ([inner], [embedding]) if whole else ([embedding], None)
    config = lora(targets, modules_to_save=saved, ensure_weight_tying=True)
    adapter = train(base, tmp_path / "adapter", config)
    assert not any(head in name for name in models.read_tensors(adapter.path))
    lorafold.merge(base, adapter.path, out)
    assert_untied(assert_merged(out, adapter), out)


@pytest.mark.one_case_in(8)
@pytest.mark.parametrize(
    ("family", "sides"),
    [(family, [1]) for family in MODULES]
    + [(family, sides) for family in DECODERS for sides in ([0], [0, 1])],
    ids=str,
)
def test_separately_saved_tables_are_untied(tmp_path, out, family, sides):
    base = tied_base(tmp_path, family)
    config = lora([MODULES[family][2]], modules_to_save=[MODULES[family][i] for i in sides])
    adapter = train(base, tmp_path / "adapter", config)
    lorafold.merge(base, adapter.path, out)
    assert_untied(assert_merged(out, adapter), out)


@pytest.mark.parametrize("family", ["llama", "whisper"])
def test_tables_saved_as_one_stay_tied(tmp_path, out, family):
    base = tied_base(tmp_path, family)
    embedding, _, inner = MODULES[family]
    config = lora([inner], modules_to_save=[embedding], ensure_weight_tying=True)
    adapter = train(base, tmp_path / "adapter", config)
    lorafold.merge(base, adapter.path, out)
    assert_tied(assert_merged(out, adapter), base, out)


@pytest.mark.one_case_in(3)
@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "bart", "whisper"])
def test_trainable_tokens_keep_the_tie(tmp_path, out, family):
    base = tied_base(tmp_path, family)
    config = lora([MODULES[family][2]], trainable_token_indices=[11, 3, 7])
    adapter = train(base, tmp_path / "adapter", config)
    lorafold.merge(base, adapter.path, out)
    assert_tied(assert_merged(out, adapter), base, out)


@pytest.mark.parametrize("trained", [False, True], ids=["frozen", "trained apart"])
@pytest.mark.parametrize("family", DECODERS)
def test_grown_tables_are_untied_only_if_they_were_trained_apart(tmp_path, out, family, trained):
    base = tied_base(tmp_path, family)
    embedding, head, inner = MODULES[family]
    model = models.load(base, "CausalLM")
    model.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    config = lora([inner], modules_to_save=[embedding, head] if trained else None)
    save = {"save_embedding_layers": True}
    adapter = train(base, tmp_path / "adapter", config, model=model, save=save)
    lorafold.merge(base, adapter.path, out)
    merged = assert_merged(out, adapter)
    assert merged.config.vocab_size == VOCAB + 3
    if trained:
        assert_untied(merged, out)
    else:
        assert_tied(merged, base, out)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_initial_factors_are_not_taken_out_of_a_saved_head_again(tmp_path, start, tied):
    base = models.save_base(tmp_path / "base", "llama", tie_word_embeddings=tied)
    config = models.lora(["lm_head", "q_proj"], init_lora_weights=start)
    adapter = models.train(base, tmp_path / "lora", config)
    lorafold.merge(base, adapter.path, tmp_path / "out")
    models.assert_merged(tmp_path / "out", adapter)
