"""`metadata` shows a header, and writes copies in which nothing else differs."""

import hashlib
import json
import subprocess
import sys
import tracemalloc

import gguf
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save, save_file

import lorafold
from lorafold.errors import LorafoldError
from tests.support import plain, quantised
from tests.support.stand_ins import publishing
from tests.support.stand_ins.publishing import PRIVATE, PUBLIC

Kind = gguf.GGUFValueType


def header(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def data(content):
    return content[8 + int.from_bytes(content[:8], "little") :]


@pytest.fixture
def trained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    publishing.save(tmp_path)
    return tmp_path / "trained.safetensors"


@pytest.fixture
def model_gguf(tmp_path):
    def describe(writer):
        writer.add_name("/home/ada/phi3")
        writer.add_context_length(128)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_token_list(["/home/ada", *map(str, range(99))])
        writer.add_chat_template("Look in /mnt/data")
        writer.add_tags(["mine"])
        writer.add_string("quantize.imatrix.file", "imatrix.dat")
        writer.add_dataset_count(1)
        writer.add_dataset_name(0, "diary")
        writer.add_custom_alignment(64)

    tensors = {"a.weight": plain.noise(3, 32), "b": plain.noise(5), "c": plain.noise(7)}
    return lambda name="m.gguf", **options: quantised.write(
        tmp_path / name, tensors, "llama", quantised.Type.Q8_0, describe, **options
    )


def test_strip_remove_and_set_apply_in_that_order(trained, cli):
    edits = ["--strip", "--remove", "dim$", "--set", "ss_training_comment=a=é", "--set", "x="]
    report = json.loads(cli("metadata", trained, "-o", "b.safetensors", *edits, "--json").out)
    expected = PUBLIC | {"ss_training_comment": "a=é", "x": ""}
    del expected["ss_network_dim"]
    assert header("b.safetensors") == report["metadata"] == expected
    assert (report["changed"], report["added"]) == (["ss_training_comment"], ["x"])
    assert set(report["removed"]) == (PRIVATE | PUBLIC).keys() - expected.keys()
    assert "trigger" in report["warnings"][0]
    assert header(trained) == PRIVATE | PUBLIC


@given(st.dictionaries(st.text(min_size=1), st.text()), st.randoms())
def test_any_header_is_written_and_the_data_keep_their_order(tmp_path_factory, entries, random):
    sizes, end, listed = [("U8", 1), ("F32", 4), ("F16", 2)], 0, {}
    random.shuffle(sizes)
    for code, size in sizes:
        listed[code] = {"dtype": code, "shape": [8], "data_offsets": [end, end := end + 8 * size]}
    head, values = json.dumps(listed).encode(), random.randbytes(end)
    source = tmp_path_factory.mktemp("any") / "a.safetensors"
    source.write_bytes(len(head).to_bytes(8, "little") + head + values)
    lorafold.metadata(source, out := source.with_stem("b"), set=entries, strip=True)
    assert (header(out) or {}) == entries and data(out.read_bytes()) == values


def test_kohyas_hashes_hold_for_the_copy(tmp_path):
    def hashes(notes):
        content = save(tensors, {k: v for k, v in notes.items() if k.startswith("ss_")})
        return {
            "sshs_model_hash": hashlib.sha256(data(content)).hexdigest(),
            "sshs_legacy_hash": hashlib.sha256(content[0x100000:0x110000]).hexdigest()[:8],
        }

    tensors, notes = {"a": plain.noise(600, 500)}, PRIVATE | PUBLIC | {"ss_output_name": "墨" * 9}
    save_file(tensors, source := tmp_path / "a.safetensors", notes | hashes(notes))
    lorafold.metadata(source, out := tmp_path / "b.safetensors", strip=True)
    assert hashes(notes) != hashes(header(out))
    assert hashes(header(out)).items() <= header(out).items()


def test_a_copy_holds_no_tensor_in_memory(tmp_path):
    save_file({"a": torch.zeros(2**24)}, source := tmp_path / "a.safetensors")
    lorafold.metadata(source)
    tracemalloc.start()
    lorafold.metadata(source, tmp_path / "b.safetensors", set={"steps": 3})
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2**24 and header(tmp_path / "b.safetensors") == {"steps": "3"}


def test_showing_needs_no_torch(trained):
    code = "import sys, lorafold; lorafold.metadata(sys.argv[1]); exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, trained], check=False).returncode == 0


def test_gguf_keeps_its_settings_tokenizer_and_tensors(model_gguf, tmp_path):
    source = model_gguf()
    report = lorafold.metadata(source, out := tmp_path / "out.gguf", strip=True)
    fields, tensors = quantised.contents(source)
    kept = {k: v for k, v in fields.items() if not any(w in k for w in ("dataset", "imat", "tags"))}
    assert quantised.contents(out) == (kept | {"general.name": "phi3"}, tensors)
    assert report.metadata["llama.attention.layer_norm_rms_epsilon"] == 1e-5
    assert report.metadata["tokenizer.ggml.tokens"] == "<100 items>"


def test_a_gguf_value_keeps_its_type(model_gguf, tmp_path):
    new = {
        "llama.context_length": (256, [Kind.UINT32]),
        "llama.attention.layer_norm_rms_epsilon": (1, [Kind.FLOAT32]),
        "llama.rope.freq_base": (500, [Kind.FLOAT32]),
        "tokenizer.ggml.add_bos_token": (True, [Kind.BOOL]),
        "general.tags": (["a", "b"], [Kind.ARRAY, Kind.STRING]),
        "general.version": ("2", [Kind.STRING]),
    }
    values = {key: value for key, (value, _) in new.items()}
    report = lorafold.metadata(source := model_gguf(), out := tmp_path / "out.gguf", set=values)
    found = gguf.GGUFReader(out).fields
    assert {key: (found[key].contents(), found[key].types) for key in new} == new
    assert "loaders read llama.context_length" in report.warnings[0]
    for wrong in ("llama.context_length=-1", "general.tags=a", "general.alignment=8"):
        with pytest.raises(LorafoldError, match=wrong.partition("=")[0]):
            lorafold.metadata(source, set=wrong)


def test_only_the_first_part_of_a_split_gguf_gains_an_entry(model_gguf, tmp_path):
    (tmp_path / "parts").mkdir()
    model_gguf("parts/m.gguf", split_max_tensors=2, small_first_shard=True)
    report = lorafold.metadata(tmp_path / "parts", tmp_path / "out", set="general.author=Ada")
    assert [file.added for file in report.files] == [("general.author",), (), ()]


def test_a_folder_loses_its_paths_and_the_trainers_state(job, tmp_path):
    cached = f"/home/ada/hub/models--org--toy/snapshots/{'a' * 40}"
    source = plain.save_peft(tmp_path / "run", job.pairs, base_model_name_or_path=cached)
    plain.save_peft(source / "checkpoint-5", job.pairs)
    tokenizer = {"tokenizer_file": "/home/ada/t.json", "eos_token": "/a/b"}
    (source / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    (source / "README.md").write_text("---\nbase_model: /home/ada/toy\nlicense: mit\n---\nHello")
    (source / "notes.txt").write_text("see /home/ada/notes")
    (source / ".env").write_text("HOME=/home/ada")
    torch.save({"output_dir": "/home/ada"}, source / "training_args.bin")
    report = lorafold.metadata(source, job.out, strip=True)
    assert report.left_out == (".env", "checkpoint-5", "training_args.bin")
    copied = plain.listing(job.out)
    assert [str(name) for name in copied if b"/home" in copied[name]] == ["notes.txt"]
    assert len(report.warnings) == 1 and "notes.txt" in report.warnings[0]
    assert json.loads((job.out / "tokenizer_config.json").read_text()) == {"eos_token": "/a/b"}
    assert lorafold.inspect(job.out).trained_on == "org/toy"
    plain.assert_same(lorafold.merge(job.base, job.out).tensors, job.expected)


def test_every_shard_changes_and_the_recipe_stays(job, tmp_path):
    lorafold.merge(job.base, job.adapter, job.out, max_shard_size=1500)
    report = lorafold.metadata(job.out, copy := tmp_path / "copy", strip=True, set="title=A")
    assert len(report.files) > 1 and report.recipe == lorafold.metadata(job.out).recipe
    for path in job.out.iterdir():
        if path.suffix == ".safetensors":
            assert header(copy / path.name) == header(path) | {"title": "A"}
            plain.assert_same(load_file(copy / path.name), load_file(path), 0)
        else:
            assert (copy / path.name).read_bytes() == path.read_bytes()


def test_removing_what_loaders_read_or_nothing_is_warned_of(trained):
    first, second = lorafold.metadata(trained, remove=["^ss_", "absent"]).warnings
    assert "absent matches no key" in first and "loaders read ss_network_module" in second


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("trained.safetensors --strip", 2, "say where to write"),
        ("trained.safetensors -o b.safetensors", 2, "--set, --remove or --strip"),
        ("trained.safetensors -o b.safetensors --set title", 2, "KEY=VALUE"),
        ("trained.safetensors -o b.safetensors --set =a", 2, "needs a key"),
        ("trained.safetensors -o b.safetensors --remove (", 2, "--remove"),
        ("trained.safetensors -o b.gguf --strip", 2, "must end in .safetensors"),
        ("trained.safetensors -o trained.safetensors --strip --force", 1, "the input"),
        (". -o b.safetensors --strip", 2, "is a folder"),
        ("a.pth -o b.pth --strip", 1, "torch archive"),
        ("cut.sft", 1, "cut.sft is damaged"),
    ],
)
def test_bad_input_is_one_message_and_writes_nothing(trained, cli, line, status, message):
    torch.save({"a": plain.noise(2)}, "a.pth")
    if "cut" in line:
        trained.with_name("cut.sft").write_bytes(trained.read_bytes()[:-1])
    before = plain.listing(trained.parent)
    done = cli("metadata", *line.split())
    assert (done.status, message in done.err) == (status, True), done.err
    assert plain.listing(trained.parent) == before


def test_a_torch_archive_shows_the_values_around_its_tensors(tmp_path):
    torch.save({"epoch": 3, "state_dict": {"a": plain.noise(2)}}, tmp_path / "a.pth")
    assert lorafold.metadata(tmp_path / "a.pth").metadata == {"epoch": 3}


def test_a_header_is_shown_as_text_within_80_columns(trained, cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    entries = {"a\x1b[2J": "[red]b\n", "long": "x" * 9999, "wide": "墨" * 70}
    save_file({"a": plain.noise(2)}, "a.sft", entries)
    printed = cli("metadata", "a.sft").out
    assert "a\\x1b[2J: [red]b\\n" in printed and printed.count("墨") == 70
    assert max(len(line) + line.count("墨") for line in printed.splitlines()) <= 80
    assert json.loads(cli("metadata", "a.sft", "--json").out)["metadata"] == entries


@pytest.mark.slow
@pytest.mark.reference
def test_stripped_adapters_of_every_trainer_keep_their_modules_and_scales(shared, tmp_path):
    singles = [path for path in shared.glob("golden/*/*.safetensors") if "adapter" in path.name]
    assert singles
    for number, source in enumerate([*(shared / "real").iterdir(), *singles]):
        lorafold.metadata(source, out := tmp_path / f"{number}{source.suffix}", strip=True)
        before, after = lorafold.inspect(source), lorafold.inspect(out)
        assert (after.modules, after.family) == (before.modules, before.family)
        assert after.trained_on == before.trained_on
