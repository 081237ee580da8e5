"""A merged model's config, generation config and GGUF header follow the adapter's tokenizer."""

import json

import pytest
import torch
import transformers

import lorafold
from tests.support import models, plain, quantised, widths

TEMPLATE = "{% for m in messages %}w7 {{ m.content }}{% endfor %}"


def save_tokenizer(folder, template=None, **tokens):
    tokenizer = widths.tokenizer()
    tokenizer.add_special_tokens({"eos_token": "w1"} | tokens)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)


@pytest.fixture
def llama(tmp_path):
    model = widths.transformer("llama")
    model.save_pretrained(tmp_path / "base")
    save_tokenizer(tmp_path / "base")
    plain.save_peft(tmp_path / "adapter", plain.factors(["model.layers.0.mlp.up_proj"], (80, 48)))
    return model


def merged(tmp_path):
    report = lorafold.merge(tmp_path / "base", tmp_path / "adapter", tmp_path / "out", force=True)
    return report, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_generation_stops_at_the_adapters_end_token(llama, tmp_path, has_generation_config):
    if not has_generation_config:
        (tmp_path / "base/generation_config.json").unlink()
    prompt = torch.tensor([[4, 9, 12]])
    first, *rest = merged(tmp_path)[1].generate(prompt, max_new_tokens=6)[0, 3:].tolist()
    assert len(rest) == 5
    save_tokenizer(tmp_path / "adapter", eos_token=f"w{first}", pad_token="w3")
    report, model = merged(tmp_path)
    assert model.generate(prompt, max_new_tokens=6)[0, 3:].tolist() == [first]
    assert (model.config.eos_token_id, model.config.pad_token_id) == (first, 3)
    assert model.generation_config.eos_token_id == ([first, 1] if has_generation_config else first)
    assert not report.warnings


def test_the_bases_own_tokenizer_changes_no_setting(llama, tmp_path):
    save_tokenizer(tmp_path / "adapter")
    assert not merged(tmp_path)[0].config_changes


@pytest.mark.parametrize(
    ("own", "ends", "top_k"),
    [({}, [1, 2], 7), ({"eos_token_id": 5, "transformers_version": "5.0.0"}, [5, 1, 2], None)],
    ids=["by hand", "saved"],
)
def test_an_adapters_generation_config_keeps_the_bases_end_tokens(
    llama, tmp_path, own, ends, top_k
):
    old = {"eos_token_id": [1, 2], "pad_token_id": 3, "do_sample": True, "top_k": 7}
    (tmp_path / "base/generation_config.json").write_text(json.dumps(old))
    new = own | {"repetition_penalty": 1.25}
    (tmp_path / "adapter/generation_config.json").write_text(json.dumps(new))
    found = merged(tmp_path)[1].generation_config
    assert (found.repetition_penalty, found.eos_token_id, found.pad_token_id) == (1.25, ends, 3)
    assert models.read_config(tmp_path / "out", "generation_config.json").get("top_k") == top_k


def test_a_damaged_generation_config_is_refused(llama, tmp_path):
    (tmp_path / "adapter/generation_config.json").write_text('{"top_k": 3,}')
    with pytest.raises(lorafold.LorafoldError, match=r"generation_config\.json"):
        merged(tmp_path)


def test_an_added_token_with_no_row_is_named(llama, tmp_path):
    beyond = {"<tool>": llama.config.vocab_size, "<fits>": 5}
    (tmp_path / "adapter/added_tokens.json").write_text(json.dumps(beyond))
    (warning,) = merged(tmp_path)[0].warnings
    assert "<tool>" in warning and "<fits>" not in warning


def test_an_end_token_that_cannot_be_numbered_is_named(llama, tmp_path):
    (tmp_path / "adapter/tokenizer.model").write_bytes(b"pieces")
    (tmp_path / "adapter/tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"}))
    (warning,) = merged(tmp_path)[0].warnings
    assert "<end>" in warning and "generation_config.json" in warning


def test_a_gguf_file_gets_the_chat_template_and_the_end_token(llama, tmp_path):
    base = quantised.save_model(tmp_path / "base.gguf", llama)
    lorafold.merge(base, tmp_path / "adapter", tmp_path / "plain.gguf")
    save_tokenizer(tmp_path / "adapter", TEMPLATE, eos_token="w7")
    report = lorafold.merge(base, tmp_path / "adapter", out := tmp_path / "out.gguf")
    fresh = {"tokenizer.chat_template": TEMPLATE, "tokenizer.ggml.eos_token_id": 7}
    assert quantised.fields(out) == quantised.fields(base) | fresh
    assert quantised.read(out)[1] == quantised.read(tmp_path / "plain.gguf")[1]
    assert report.config_changes == fresh and not report.warnings


def test_a_token_that_a_gguf_file_lacks_is_named(llama, tmp_path):
    base = quantised.save_model(tmp_path / "base.gguf", llama)
    (tmp_path / "adapter/added_tokens.json").write_text(json.dumps({"<tool>": 5}))
    (warning,) = lorafold.merge(base, tmp_path / "adapter", tmp_path / "out.gguf").warnings
    assert "<tool>" in warning


@pytest.mark.slow_except("True")
@pytest.mark.parametrize("above", [True, False, None])
def test_a_nested_config_is_untied_at_every_level(tmp_path, above):
    base = models.save_base(tmp_path / "base", "llava", tie_word_embeddings=True)
    text = models.read_config(base)["text_config"] | {"tie_word_embeddings": True}
    stated = {"drop": ["tie_word_embeddings"]} if above is None else {"tie_word_embeddings": above}
    models.edit_config(base, text_config=text, **stated)
    adapter = models.train(base, tmp_path / "adapter", models.lora(["lm_head"]))
    lorafold.merge(base, tmp_path / "adapter", tmp_path / "out")
    config = models.assert_merged(tmp_path / "out", adapter).config
    assert not config.tie_word_embeddings and not config.text_config.tie_word_embeddings


def test_a_dry_run_refuses_a_tokenizer_that_was_never_downloaded(llama, tmp_path):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 5\n"
    (tmp_path / "base/tokenizer.json").write_text(pointer)
    with pytest.raises(lorafold.LorafoldError, match="LFS"):
        lorafold.merge(tmp_path / "base", tmp_path / "adapter", tmp_path / "out", dry_run=True)
