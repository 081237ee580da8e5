"""A merged folder stands in for its base: shards, index and side files."""

import json

import pytest

import lorafold
from lorafold.errors import InputError, UsageError
from tests.support import models, plain

INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(tmp_path):
    models.build("llama").save_pretrained(tmp_path / "base", max_shard_size="6KB")
    adapter = models.train(tmp_path / "base", tmp_path / "lora", models.lora(["q_proj", "up_proj"]))
    return tmp_path / "base", adapter, tmp_path / "out"


def names(folder):
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())


def test_shards_and_index_are_mirrored(sharded):
    base, adapter, out = sharded
    lorafold.merge(base, adapter.path, out)
    assert set(names(out)) == {*names(base), "README.md"} and len(names(out)) > 5
    assert models.read_config(out, INDEX) == models.read_config(base, INDEX)
    models.assert_merged(out, adapter)


@pytest.mark.parametrize(("limit", "several"), [("9KB", True), (10**6, False)])
def test_resharding_keeps_each_file_within_the_limit(sharded, limit, several):
    base, adapter, out = sharded
    lorafold.merge(base, adapter.path, out, max_shard_size=limit)
    sizes = [file.stat().st_size for file in out.glob("*.safetensors")]
    assert (len(sizes) > 1) == several == (out / INDEX).exists()
    assert max(sizes) <= (9000 if several else limit)
    models.assert_merged(out, adapter)


def test_shards_can_become_one_file(sharded):
    base, adapter, out = sharded
    lorafold.merge(base, adapter.path, out / "model.safetensors")
    (out / "config.json").write_bytes((base / "config.json").read_bytes())
    models.assert_merged(out, adapter)
    with pytest.raises(UsageError, match="needs a folder"):
        lorafold.merge(base, adapter.path, out / "x.safetensors", max_shard_size="1MB")


def test_side_files_are_copied_and_stale_weights_are_not(sharded):
    base, adapter, out = sharded
    kept = ["tokenizer.json", "chat_template.jinja", "1_Pooling/config.json"]
    for name in [*kept, "pytorch_model.bin", "onnx/model.onnx", "onnx/config.json", "q4.gguf"]:
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text(f'"{name}"')
    report = lorafold.merge(base, adapter.path, out)
    assert all((out / name).read_text() == f'"{name}"' for name in kept)
    assert set(report.left_out) == {"pytorch_model.bin", "onnx", "q4.gguf"}
    assert not any((out / name).exists() for name in report.left_out)


def test_a_symlinked_cache_gives_real_files(sharded, tmp_path):
    base, adapter, out = sharded
    (snapshot := tmp_path / "snap shot é").mkdir()
    for file in base.iterdir():
        (snapshot / file.name).symlink_to(file)
    lorafold.merge(snapshot, adapter.path, out)
    assert not any(file.is_symlink() for file in out.iterdir())
    models.assert_merged(out, adapter)


def test_configs_saved_on_windows_give_the_same_result(sharded):
    base, adapter, out = sharded
    for file in (base / "config.json", base / INDEX, adapter.path / "adapter_config.json"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    lorafold.merge(base, adapter.path, out, dtype="float64")
    models.assert_merged(out, adapter)


def edit_index(base, change):
    index = models.read_config(base, INDEX)
    change(index["weight_map"])
    (base / INDEX).write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda base: next(base.glob("*00002-of*")).unlink(), "lacks the shard model-00002"),
        (lambda base: (base / INDEX).unlink(), "has shards .* but no"),
        (lambda base: edit_index(base, lambda m: m.update(x="../y")), "outside its folder"),
        (lambda base: edit_index(base, lambda m: m.update(x=m["lm_head.weight"])), "no shard"),
        (lambda base: edit_index(base, dict.clear), "no weight_map"),
    ],
)
def test_an_incomplete_base_is_refused(sharded, damage, cause):
    base, adapter, out = sharded
    damage(base)
    with pytest.raises(InputError, match=cause):
        lorafold.merge(base, adapter.path, out)
    assert not out.exists()


def test_a_chat_template_that_the_output_lacks_is_named(job, tmp_path):
    (job.adapter / "chat_template.jinja").write_text("{{ messages }}")
    assert lorafold.merge(job.base, job.adapter, job.out).left_out == ()
    report = lorafold.merge(job.base, job.adapter, tmp_path / "out.safetensors")
    assert report.left_out == (str(job.adapter / "chat_template.jinja"),)
    other = plain.save_peft(tmp_path / "other", job.pairs)
    (other / "chat_template.jinja").write_text("another")
    report = lorafold.merge(job.base, [job.adapter, other], job.out, force=True)
    assert report.left_out == (str(other / "chat_template.jinja"),)
