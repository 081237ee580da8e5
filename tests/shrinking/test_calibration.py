"""Texts, perplexity, and what the calibrated methods gain."""

import json
import sys

import pytest
import torch
import transformers

import lorafold
from lorafold.errors import LorafoldError
from tests.support import plain, widths


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2"])
def test_perplexity_is_that_of_transformers(kind, text, tmp_path):
    model = widths.transformer(kind, **{"sliding_window": 7} if kind == "mistral" else {})
    source, out = widths.saved(model, tmp_path / "model"), tmp_path / "out"
    report = lorafold.shrink(source, out, hidden=36, evaluate=text, dtype="bfloat16")
    tokens = torch.tensor([int(word[1:]) for word in widths.words()[: 16 * 63]]).view(16, 63)
    tokens = torch.nn.functional.pad(tokens, (1, 0), value=1)
    expected = [
        m(tokens, labels=tokens).loss.exp().item() for m in (model, widths.loaded(model, out))
    ]
    assert [report.perplexity_before, report.perplexity] == pytest.approx(expected, rel=1e-5)


@pytest.mark.one_case_in(3)
@pytest.mark.parametrize("sizes", [{"hidden": 42}, {"mlp": 60}, {"heads": 4}], ids=str)
def test_the_refit_stays_closest_to_the_original(sizes, llama, text, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    unseen = widths.tokenizer()([" ".join(widths.words(63, seed)) for seed in range(1, 17)])
    unseen = torch.tensor(unseen["input_ids"])

    def loss(**options):
        lorafold.shrink(llama, tmp_path / "out", force=True, **sizes, **options)
        return widths.distance(widths.loaded(model, tmp_path / "out")(unseen)[0], model(unseen)[0])

    assert loss(calibrate=text) < min(loss(calibrate=text, refit=False), loss())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["llama", "out", "sample.txt"]


def test_narrowing_the_mlp_leaves_all_else(llama, text):
    before = lorafold.shrink(llama, mlp=80).tensors
    after = lorafold.shrink(llama, mlp=60, calibrate=text).tensors
    assert all(torch.equal(before[name], after[name]) != (".mlp." in name) for name in before)


def test_sources_are_mixed_evenly(llama, text, tmp_path):
    (short := tmp_path / "short.txt").write_text("w2 w3 w4 w5")
    (long := tmp_path / "long.txt").write_text(" ".join(widths.words(9000)))
    report = lorafold.shrink(llama, mlp=60, calibrate=[text, long, short], windows=12)
    assert (report.method, report.refit) == ("rotate", True)
    assert [source.tokens for source in report.calibration] == [256, 256, 5]
    assert "short.txt gives only 5 tokens" in report.warnings[0]


@pytest.mark.one_case_in(4)
@pytest.mark.parametrize(
    "record",
    [
        lambda line: line,
        lambda line: {"id": "w9", "text": line},
        lambda line: {"prompt": line.split()[0], "completion": line.partition(" ")[2]},
        lambda line: {"messages": [{"role": "user", "content": line}]},
    ],
)
def test_json_lines_give_what_their_text_gives(record, llama, text, tmp_path):
    words = widths.words()
    lines = [json.dumps(record(" ".join(words[i : i + 30]))) for i in range(0, len(words), 30)]
    (path := tmp_path / "a.jsonl").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    ours, theirs = (lorafold.shrink(llama, mlp=60, calibrate=p).tensors for p in (path, text))
    plain.assert_same(ours, theirs)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_an_array_over_several_lines_gives_what_its_text_gives(name, llama, text, tmp_path):
    (path := tmp_path / name).write_text("\n" + json.dumps([{"text": text.read_text()}], indent=1))
    ours, theirs = (lorafold.shrink(llama, mlp=60, calibrate=p).tensors for p in (path, text))
    plain.assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "no text"),
        ("a.txt", "w2 w3".encode("utf-16"), "not UTF-8"),
        ("a.jsonl", b'"w2"\n{"text": ', "line 2, is not JSON"),
        ("a.json", b'\n[\n"w2",\n"w3" "w4"\n]', "line 4, is not JSON"),
        ("a.txt", "w2 café".encode("cp1252"), "save it as UTF-8"),
        ("a.jsonl", b'{"body": "w2"}', "has the fields body"),
    ],
)
def test_a_bad_text_is_named(name, content, message, llama, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LorafoldError, match=message):
        lorafold.shrink(llama, tmp_path / "out", mlp=60, calibrate=tmp_path / name)
    assert {path.name for path in tmp_path.iterdir()} == {"llama", name}


def test_what_calibration_needs_is_named(llama, text, tmp_path, monkeypatch):
    with pytest.raises(LorafoldError, match="needs --calibrate"):
        lorafold.shrink(llama, mlp=60, method="rotate")
    gpt2 = widths.transformer("gpt2")
    options = {"config": gpt2.config.to_dict(), "mlp": 60, "calibrate": text}
    with pytest.raises(LorafoldError, match="not for gpt2; use slice or activation"):
        lorafold.shrink(gpt2.state_dict(), method="rotate", **options)
    with pytest.raises(LorafoldError, match="no tokenizer; pass --tokenizer"):
        lorafold.shrink(gpt2.state_dict(), **options)
    assert lorafold.shrink(gpt2.state_dict(), tokenizer=llama, **options).method == "activation"
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(
        LorafoldError, match=r"needs transformers; run .*pip.* install.*transformers"
    ):
        lorafold.shrink(llama, mlp=60, calibrate=text)


def test_only_one_block_is_ever_loaded(llama, text):
    blocks, loaded = set(), set()

    def count(module, inputs):
        if type(module).__name__ == "LlamaDecoderLayer":
            blocks.add(module)
        loaded.add(sum(not next(block.parameters()).is_meta for block in blocks))

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        lorafold.shrink(llama, hidden=36, calibrate=text, evaluate=text)
    assert loaded == {0, 1}


@pytest.mark.slow
@pytest.mark.reference
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-bert/bert-base-uncased"])
def test_published_checkpoints_have_a_role_for_every_tensor(name, hub):
    report = lorafold.shrink(name, hidden=512, dry_run=True)
    assert (report.widths.heads, report.widths.head_dim) == (8, 64)


@pytest.mark.parametrize("content", ["w2 w3", "w2 " * 5000])
def test_a_text_that_shows_next_to_nothing_still_gives_a_model(content, llama, text):
    text.write_text(content)
    tensors = lorafold.shrink(llama, hidden=36, mlp=60, calibrate=text).tensors
    assert all(tensor.isfinite().all() for tensor in tensors.values())


def test_an_array_of_records_is_read_like_lines(llama, text, tmp_path):
    first, _, rest = text.read_text().partition(" ")
    turns = [{"from": "human", "value": rest}]
    (path := tmp_path / "a.json").write_text(
        json.dumps([first, {"text": None}, {"conversations": turns}], indent=1)
    )
    plain.assert_same(*(lorafold.shrink(llama, mlp=60, calibrate=p).tensors for p in (path, text)))
