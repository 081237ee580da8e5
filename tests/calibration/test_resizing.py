"""Ranks that are lowered for the activations on a text."""

import json

import peft
import pytest
import torch

import lorafold
from tests.support import widths


@pytest.mark.slow_except("gpt2-*")
@pytest.mark.parametrize(
    ("kind", "targets"), [("llama", ["q_proj", "down_proj", "embed_tokens"]), ("gpt2", ["c_fc"])]
)
def test_the_kl_is_that_in_peft_and_below_the_plain_one(kind, targets, tmp_path):
    def build():
        """With a few loud channels, as trained models have."""
        model = widths.transformer(kind)
        for name, values in model.named_parameters():
            if values.ndim == 1 and name.endswith("weight"):
                values.data *= torch.logspace(0.5, -1.5, 48)
        return model

    base, text = widths.saved(build(), tmp_path / "base"), tmp_path / "a.txt"
    config = peft.LoraConfig(r=8, lora_alpha=0.3, target_modules=targets, init_lora_weights=False)
    peft.get_peft_model(build(), config).save_pretrained(tmp_path / "old")
    text.write_text(" ".join(word[:2] for word in widths.words()))  # a few words, as in one domain
    (unseen := tmp_path / "b.txt").write_text(
        " ".join(word[:2] for word in widths.words(63, seed=1))
    )
    options = {"base": base, "calibrate": text, "evaluate": unseen}
    report = lorafold.resize(tmp_path / "old", tmp_path / "new", rank=3, **options)
    lorafold.resize(tmp_path / "old", tmp_path / "plain", rank=3)

    tokens = widths.tokenizer()(unseen.read_text(), return_tensors="pt")["input_ids"]
    old, new, plain = (
        peft.PeftModel.from_pretrained(build(), tmp_path / name)(tokens)
        .logits[0, :-1]
        .double()
        .log_softmax(1)
        for name in ("old", "new", "plain")
    )
    expected = [(old.exp() * (old - other)).sum(1).mean().item() for other in (new, plain)]
    assert [report.kl, report.svd_kl] == pytest.approx(expected, rel=1e-2)
    assert report.kl < report.svd_kl
    assert report.error > report.svd_error
    limit = report.size_bytes
    assert lorafold.resize(tmp_path / "old", max_size=limit, **options).size_bytes <= limit


@pytest.mark.slow_except("False")
@pytest.mark.parametrize("only_template", [False, True])
def test_chats_are_evaluated_in_the_adapters_own_template(tmp_path, only_template):
    base = widths.saved(widths.transformer("llama"), tmp_path / "base")
    config = peft.LoraConfig(r=4, lora_alpha=1, target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(widths.transformer("llama"), config).save_pretrained(tmp_path / "adapter")
    chat = {"messages": [{"role": "user", "content": " ".join(widths.words(40))}]}
    (text := tmp_path / "chat.jsonl").write_text(json.dumps(chat))

    def kl(**options):
        return lorafold.resize(tmp_path / "adapter", rank=1, base=base, evaluate=text, **options).kl

    untemplated, tokenizer = kl(), widths.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}w7 w8 {{ m.content }} w9{% endfor %}"
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    if only_template:
        (tmp_path / "adapter/chat_template.jinja").write_text(tokenizer.chat_template)
    else:
        tokenizer.save_pretrained(tmp_path / "adapter")
    assert kl() == kl(tokenizer=tmp_path / "tokenizer") != untemplated
