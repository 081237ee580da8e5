"""Tensors that an adapter holds whole: heads, norms, grown tables and trained tokens."""

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import lorafold
from tests.support import models
from tests.support.models import PREFIX, VOCAB, assert_merged, lora, read_config, train

QV = ["q_proj", "v_proj"]
SEQUENCE = "SequenceClassification"


@pytest.fixture
def base(tmp_path):
    return models.save_base(tmp_path / "base", "llama")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def classifier(base, folder, targets, labels=3):
    return train(base, folder, lora(targets, task_type="SEQ_CLS"), SEQUENCE, num_labels=labels)


@pytest.mark.parametrize("saved", [["lm_head"], ["embed_tokens"], ["input_layernorm"], ["mlp"]])
def test_saved_modules_replace_those_of_the_base(tmp_path, base, out, saved):
    adapter = train(base, tmp_path / "adapter", lora(QV, modules_to_save=saved))
    report = lorafold.merge(base, adapter.path, out)
    assert_merged(out, adapter)
    assert set(report.replaced) == {n for n in models.read_tensors(base) if saved[0] in n}
    assert not report.added
    assert read_config(out) == read_config(base)


@pytest.mark.parametrize(
    "options",
    [{"modules_to_save": ["lm_head"]}, {"bias": "all"}, {"trainable_token_indices": [7, 3]}],
    ids=["module", "biases", "tokens"],
)
def test_replacements_are_taken_whole_at_any_strength(tmp_path, out, options):
    base = models.save_base(tmp_path / "base", "llama", attention_bias=True)
    adapter = train(base, tmp_path / "adapter", lora(QV, **options))
    weaker = train(base, tmp_path / "weaker", lora(QV, lora_alpha=models.ALPHA / 4, **options))
    lorafold.merge(base, adapter.path, out, strength=0.25)
    assert_merged(out, weaker)


@pytest.mark.one_case_in(6)
@pytest.mark.parametrize(
    ("family", "targets", "task", "task_type", "labels"),
    [
        ("llama", QV, SEQUENCE, "SEQ_CLS", 3),
        ("llama", QV, SEQUENCE, "SEQ_CLS", 1),
        ("llama", QV, "TokenClassification", "TOKEN_CLS", 5),
        ("gpt2", ["c_attn"], SEQUENCE, "SEQ_CLS", 3),
        ("distilbert", ["q_lin"], SEQUENCE, "SEQ_CLS", 6),
        ("roberta", ["value"], SEQUENCE, "SEQ_CLS", 4),
        ("bert", ["value"], "TokenClassification", "TOKEN_CLS", 7),
    ],
)
def test_new_head_sets_the_architecture_and_labels(
    tmp_path, out, family, targets, task, task_type, labels
):
    base = models.save_base(tmp_path / "base", family)
    config = lora(targets, task_type=task_type, fan_in_fan_out=family == "gpt2")
    adapter = train(base, tmp_path / "adapter", config, task, num_labels=labels)
    report = lorafold.merge(base, adapter.path, out)
    model = assert_merged(out, adapter)
    assert read_config(out)["architectures"] == [type(model).__name__]
    assert model.config.num_labels == labels
    assert report.added
    assert "architectures" in report.config_changes


@pytest.mark.parametrize("declared", [None, ["absent", "absent"]])
def test_head_in_the_file_is_taken_whatever_the_config_declares(tmp_path, base, out, declared):
    adapter = classifier(base, tmp_path / "adapter", QV)
    models.edit_adapter_config(adapter.path, modules_to_save=declared)
    lorafold.merge(base, adapter.path, out)
    assert_merged(out, adapter)


def test_auto_mapping_names_the_class_when_there_is_no_task(tmp_path, base, out):
    config = lora(QV, modules_to_save=["score"])
    adapter = train(base, tmp_path / "adapter", config, SEQUENCE, num_labels=3)
    assert read_config(adapter.path, "adapter_config.json")["task_type"] is None
    lorafold.merge(base, adapter.path, out)
    assert_merged(out, adapter)
    assert read_config(out)["architectures"] == ["LlamaForSequenceClassification"]


@pytest.mark.parametrize("labels", [3, 5])
def test_label_names_are_kept_only_while_they_fit_the_head(tmp_path, out, labels):
    names = {0: "cat", 1: "dog", 2: "eel"}
    numbers = {name: number for number, name in names.items()}
    base = models.save_base(tmp_path / "base", "vit", id2label=names, label2id=numbers)
    config = lora(["q_proj"], modules_to_save=["classifier"])
    options = {} if labels == 3 else {"num_labels": labels, "ignore_mismatched_sizes": True}
    adapter = train(base, tmp_path / "adapter", config, **options)
    lorafold.merge(base, adapter.path, out)
    config = assert_merged(out, adapter).config
    assert len(config.id2label) == labels
    assert ("cat" in config.id2label.values()) == (labels == 3)
    assert ("cat" in (config.label2id or {})) == (labels == 3)


def test_leftover_copies_of_a_head_from_old_releases_are_not_used(tmp_path, base, out):
    adapter = classifier(base, tmp_path / "adapter", QV)
    tensors = models.read_tensors(adapter.path)
    head = tensors[f"{PREFIX}score.weight"]
    tensors[f"{PREFIX}score.original_module.weight"] = torch.zeros_like(head)
    tensors[f"{PREFIX}score.modules_to_save.weight"] = head
    models.write_tensors(adapter.path, tensors)
    lorafold.merge(base, adapter.path, out)
    assert_merged(out, adapter)
    assert {name for name in models.read_tensors(out) if "score" in name} == {"score.weight"}


def test_update_goes_on_top_of_the_table_saved_with_it(tmp_path, base, out):
    model = models.load(base, "CausalLM")
    model.lm_head.weight.data *= -1
    adapter = train(base, tmp_path / "adapter", lora(["lm_head"]), model=model)
    assert f"{PREFIX}lm_head.base_layer.weight" in models.read_tensors(adapter.path)
    lorafold.merge(base, adapter.path, out)
    assert_merged(out, adapter)


@pytest.mark.parametrize(
    ("targets", "options"),
    [
        (QV, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (["embed_tokens", "lm_head"], {}),
        (QV, {}),
        (QV, {"trainable_token_indices": [VOCAB + 1, VOCAB]}),
    ],
    ids=["saved tables", "adapted tables", "frozen tables", "trained tokens"],
)
def test_grown_vocabulary_brings_its_size_and_tokenizer(tmp_path, base, out, targets, options):
    words = WordLevel({f"w{i}": i for i in range(VOCAB)}, unk_token="w0")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))
    tokenizer.save_pretrained(base)
    tokenizer.add_tokens(["<a>", "<b>", "<c>"])
    model = models.load(base, "CausalLM")
    model.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    config, save = lora(targets, **options), {"save_embedding_layers": True}
    adapter = train(base, tmp_path / "adapter", config, model=model, save=save)
    tokenizer.save_pretrained(adapter.path)
    report = lorafold.merge(base, adapter.path, out)
    assert assert_merged(out, adapter).config.vocab_size == VOCAB + 3
    assert "vocab_size" in report.config_changes
    assert AutoTokenizer.from_pretrained(out).convert_tokens_to_ids("<c>") == VOCAB + 2


@pytest.mark.parametrize(
    "indices",
    [[11, 3, 7], {"embed_tokens": [11, 3, 7], "lm_head": [9, 4]}],
    ids=["list", "map"],
)
def test_trainable_tokens_overwrite_their_rows_in_listed_order(tmp_path, base, out, indices):
    adapter = train(base, tmp_path / "adapter", lora(QV, trainable_token_indices=indices))
    lorafold.merge(base, adapter.path, out)
    assert_merged(out, adapter)
    old, new = (models.read_tensors(f)["model.embed_tokens.weight"] for f in (base, out))
    assert (old != new).any(dim=1).nonzero().flatten().tolist() == [3, 7, 11]


def test_adapters_that_replace_a_tensor_differently_are_refused(tmp_path, base, out):
    first = train(base, tmp_path / "first", lora(QV, modules_to_save=["lm_head"]))
    second = train(base, tmp_path / "second", lora(QV, modules_to_save=["lm_head"]), seed=4)
    with pytest.raises(lorafold.LorafoldError, match="lm_head"):
        lorafold.merge(base, [first.path, second.path], out)
    assert not out.exists()


def test_adapters_that_replace_a_tensor_alike_are_merged(tmp_path, base, out):
    first = train(base, tmp_path / "first", lora(QV, modules_to_save=["lm_head"]))
    second = train(base, tmp_path / "second", lora(QV, modules_to_save=["lm_head"]))
    lorafold.merge(base, [(first.path, 0.25), (second.path, 0.75)], out)
    assert_merged(out, first)
