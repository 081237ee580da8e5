"""Files as users really save them give every command the same result as clean ones."""

import builtins
import io
import json
import os
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import lorafold
from lorafold.errors import InputError
from lorafold.storage.files import MemoryFile
from tests.support import commands, models, plain

TEXTS = (".json", ".jsonl", ".yaml", ".py", ".txt")


@pytest.fixture
def inputs(clean_run, tmp_path):
    return shutil.copytree(clean_run[0], tmp_path / "inputs")


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def in_other_order(path):
    def reverse(text):
        return json.dumps(json.loads(text, object_pairs_hook=lambda pairs: dict(pairs[::-1])))

    text = path.read_text()
    if path.name == "tokenizer.json":  # which its own library reads
        return text.encode()
    lines = {".jsonl": map(reverse, text.splitlines()), ".yaml": text.splitlines()[::-1]}
    return (
        reverse(text) if path.suffix == ".json" else "\n".join(lines.get(path.suffix, [text]))
    ).encode()


@pytest.mark.parametrize(
    "resaved",
    [
        lambda path: b"\xef\xbb\xbf" + path.read_bytes(),
        lambda path: path.read_bytes().replace(b"\n", b"\r\n"),
        in_other_order,
    ],
    ids=["byte-order mark", "CRLF", "key order"],
)
def test_texts_that_an_editor_saved(resaved, inputs, clean_run, tmp_path):
    for path in files(inputs):
        if path.suffix in TEXTS:
            path.write_bytes(resaved(path))
    commands.assert_same(commands.run_all(inputs, tmp_path / "out"), clean_run[1])
    for folder in (tmp_path / "out/merged", tmp_path / "out/narrow"):
        assert models.reload(folder, "CausalLM") and AutoTokenizer.from_pretrained(folder)


def test_paths_with_spaces_and_other_letters(inputs, clean_run, tmp_path):
    folder = inputs.rename(tmp_path / "Mes modèles [v2] 模型")
    commands.assert_same(commands.run_all(folder, tmp_path / "résultat n° 1"), clean_run[1])


def test_endings_in_upper_case(inputs, clean_run, tmp_path):
    def spell(name):
        return Path(name).stem + Path(name).suffix.upper()

    for path in [*inputs.glob("*.*"), inputs / "adapter/adapter_model.safetensors"]:
        path.rename(path.with_name(spell(path.name)))
    commands.assert_same(commands.run_all(inputs, tmp_path / "out", spell), clean_run[1])
    assert (tmp_path / "out/merged.PTH").is_file()


def test_a_cache_of_links_to_blobs(inputs, clean_run, tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    for number, path in enumerate(files(inputs)):
        path.symlink_to(os.path.relpath(path.rename(blobs / f"{number:040x}"), path.parent))
    commands.assert_same(commands.run_all(inputs, out := tmp_path / "out"), clean_run[1])
    assert not any(path.is_symlink() for path in out.rglob("*"))


def test_inputs_that_are_read_only(inputs, clean_run, tmp_path, monkeypatch):
    """Root may write anyway, so the opening of a file is also watched."""
    before, really_open = plain.listing(inputs), io.open

    def opening(file, mode="r", *rest, **options):
        assert not str(file).startswith(str(inputs)) or set(mode) <= set("rbt")
        return really_open(file, mode, *rest, **options)

    for owner in (io, builtins):
        monkeypatch.setattr(owner, "open", opening)
    for path in (inputs, *inputs.rglob("*")):
        path.chmod(0o555 if path.is_dir() else 0o444)
    commands.assert_same(commands.run_all(inputs, out := tmp_path / "out"), clean_run[1])
    assert plain.listing(inputs) == before
    assert all(path.stat().st_mode & 0o200 for path in out.rglob("*"))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "utf-8-sig"])
def test_configs_and_templates_are_copied_as_utf8(job, encoding):
    texts = {"config.json": '{"model_type": "tøy"}', "chat_template.jinja": "{{ 'é' }}\n"}
    texts |= {"vocab.txt": "[PAD]\né\n", "model_config.yaml": "name: tøy\n"}
    for name, text in texts.items():
        (job.base / name).write_text(text, encoding=encoding)
    lorafold.merge(job.base, job.adapter, job.out)
    assert {name: (job.out / name).read_bytes().decode() for name in texts} == texts


@pytest.mark.parametrize(
    "name",
    [
        "adapter/adapter_config.json",
        "adapter/chat_template.jinja",
        "adapter/additional_chat_templates/tools.jinja",
        "adapter/merges.txt",
        "adapter/tokenizer_config.json",
        "base/1_Pooling/config.json",
        "base/chat_template.jinja",
        "base/config.json",
        "base/model_config.yaml",
        "base/modeling_toy.py",
        "base/tokenizer.json",
        "base/vocab.txt",
    ],
)
def test_text_that_loaders_need_is_refused_in_a_legacy_encoding(job, tmp_path, name):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text(" " * 200_000 + '{"name": "café"}', encoding="cp1252")
    with pytest.raises(InputError, match=f"{path.name} is not Unicode text; save it as UTF-8"):
        lorafold.merge(job.base, job.adapter, job.out)
    assert not job.out.exists()


@pytest.mark.parametrize("folder", ["base", "adapter"])
def test_inspect_foresees_the_refusal_of_a_template(job, tmp_path, folder):
    (tmp_path / folder / "chat_template.jinja").write_text("{{ 'é' }}", encoding="cp1252")
    assert "save it as UTF-8" in lorafold.inspect(job.adapter, base=job.base).fit.problem


def test_a_text_that_ends_inside_a_character_is_refused(job):
    (job.base / "vocab.txt").write_bytes("[PAD]\né".encode()[:-1])
    with pytest.raises(InputError, match="save it as UTF-8"):
        lorafold.merge(job.base, job.adapter, job.out)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("base/tokenizer_config.json", '{"eos_token": "</s>",}', "not valid JSON: .* line 1"),
        ("base/preprocessor_config.json", "", "not valid JSON: it is empty"),
        ("adapter/special_tokens_map.json", "// mine\n{}", "not valid JSON"),
    ],
)
def test_tokenizer_settings_that_are_not_json_are_refused(job, tmp_path, name, text, message):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{path.name} is {message}"):
        lorafold.merge(job.base, job.adapter, job.out)


def test_an_empty_yaml_file_is_called_empty():
    with pytest.raises(InputError, match="should hold a mapping, but is empty"):
        MemoryFile("model_config.yaml", b"\n").read_yaml()


def test_other_files_are_copied_as_they_are(job):
    names = ["NOTICE.md", "LICENSE.txt", "results.json", "preprocessing_v2.py", "tokenizer.model"]
    contents = dict.fromkeys(names, "café\n".encode("cp1252"))
    contents["vocab.txt"] = "模型\n".encode() * 100_000  # its characters lie across blocks
    contents["tokenizer_config.json"] = (
        b'{"legacy": true, "legacy": false}'  # loaders take the last
    )
    for name, content in contents.items():
        (job.base / name).write_bytes(content)
    lorafold.merge(job.base, job.adapter, job.out)
    assert {name: (job.out / name).read_bytes() for name in contents} == contents


LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"


@pytest.mark.parametrize(
    "name", ["base/spiece.model", "adapter/vocab.txt", "base/2_Dense/model.bin"]
)
def test_a_pointer_in_place_of_a_file_that_loaders_need_is_refused(job, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(LFS_POINTER)
    with pytest.raises(lorafold.LorafoldError, match="Git LFS pointer"):
        lorafold.merge(job.base, job.adapter, job.out)
    assert "Git LFS pointer" in lorafold.inspect(job.adapter, base=job.base).fit.problem


def test_a_pointer_in_place_of_a_picture_is_named(job):
    (job.base / "banner.png").write_text(LFS_POINTER)
    (warning,) = lorafold.merge(job.base, job.adapter, job.out).warnings
    assert "banner.png is a Git LFS pointer" in warning


def test_a_pointer_is_no_text(clean_run, tmp_path):
    (text := tmp_path / "text.txt").write_text(LFS_POINTER)
    with pytest.raises(lorafold.LorafoldError, match="Git LFS pointer"):
        lorafold.shrink(clean_run[0] / "base", mlp=40, calibrate=text)
