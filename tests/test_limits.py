"""An input past a limit is refused by name, before it can cost much time or memory."""

import json
import pickle
import struct
import zipfile

import pytest
import torch

import lorafold
from lorafold import limits
from tests.support import models, native, plain


def safetensors(path, header, length=None):
    text = json.dumps(header).encode()
    with path.open("wb") as stream:
        stream.write((length or len(text)).to_bytes(8, "little") + text)
        stream.truncate(8 + (length or len(text)))
    return path


def empty(*shape):
    return {"dtype": "F32", "shape": [0, *shape], "data_offsets": [0, 0]}


@pytest.mark.parametrize(
    ("header", "length", "what"),
    [
        ({}, limits.HEADER_BYTES + 1, "bytes of header"),
        ({"a" * 1001: empty()}, None, "characters in a tensor's name"),
        ({"a": empty(*[1] * 16)}, None, "axes in a"),
        ({"a": empty(2**40)}, None, "elements that are not stored in a"),
        ({"a": json.loads("[" * 200 + "]" * 200)}, None, "levels of nesting"),
    ],
)
def test_of_a_safetensors_header(tmp_path, header, length, what):
    with pytest.raises(lorafold.LorafoldError, match=f"more than .* {what}"):
        lorafold.inspect(safetensors(tmp_path / "a.safetensors", header, length))


def test_tensors_are_counted_before_they_are_read(tmp_path):
    path = safetensors(tmp_path / "a.safetensors", {"a": ["data_offsets"] * (limits.TENSORS + 1)})
    (tmp_path / "a.gguf").write_bytes(struct.pack("<4sIQQ", b"GGUF", 3, 2**40, 0))
    for source in (path, tmp_path / "a.gguf"):
        with pytest.raises(lorafold.LorafoldError, match="more than 1,000,000 tensors"):
            lorafold.inspect(source)


@pytest.mark.parametrize(
    ("steps", "what"),
    [
        (b"})" + pickle.TUPLE1 * 10**6 + b"Ns", "levels of nesting"),
        (b"})" + (pickle.DUP + pickle.TUPLE2) * 80 + b"Ns", "repeated values"),
        (pickle.BYTEARRAY8 + (2**36).to_bytes(8, "little"), "bytes of header"),
        (b"}" + pickle.LONG_BINPUT + b"\xff" * 4, "holds no tensors"),
    ],
    ids=["deep key", "doubling key", "long value", "high memo number"],
)
def test_of_a_pickle(tmp_path, steps, what):
    with zipfile.ZipFile(tmp_path / "a.pth", "w") as archive:
        archive.writestr("a/data.pkl", b"\x80\x02" + steps + pickle.STOP)
    with pytest.raises(lorafold.LorafoldError, match=what):
        lorafold.inspect(tmp_path / "a.pth")


def test_a_broadcast_tensor_cannot_stand_for_terabytes(tmp_path):
    native.saved(tmp_path / "a.pth", {"a": torch.ones(1).expand(2**20, 2**20)})
    with pytest.raises(lorafold.LorafoldError, match="elements that are not stored"):
        lorafold.inspect(tmp_path / "a.pth")


def test_a_checkpoint_with_many_tensors_and_a_long_log_is_within_them(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "REPEATED_VALUES", 2000)
    state = {f"layers.{n}.weight": torch.ones(2, 3) for n in range(2000)}
    log = [(step, {"loss": 0.5}) for step in range(5000)]
    report = lorafold.inspect(native.saved(tmp_path / "a.pth", {"model": state, "log": log}))
    assert report.parameters == 12_000


DOUBLING = "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(24))


@pytest.mark.parametrize(
    ("name", "text", "what"),
    [
        ("c.py", "x = 1\n" + "x = dict(a=x, b=x)\n" * 60, "repeated values"),
        ("c.py", "x = 1\n" + "x = [x]\n" * 200, "levels of nesting"),
        ("c.py", "x = " + "1+" * 900_000 + "1", "not a config|levels of nesting"),
        ("c.py", "#" * (limits.CONFIG_BYTES + 1), "bytes"),
        ("c.yaml", "a0: &a0 {b: 1}\n" + DOUBLING, "repeated values"),
        ("c.yaml", "a: &a [*a]", "levels of nesting"),
    ],
    ids=["doubling", "deep", "long sum", "large", "doubling YAML", "circular YAML"],
)
def test_of_a_config(tmp_path, name, text, what):
    native.mmpretrain(tmp_path)
    (tmp_path / name).write_text(text)
    with pytest.raises(lorafold.LorafoldError, match=what):
        lorafold.inspect(tmp_path / "epoch.pth", config=tmp_path / name)


def test_parents_that_repeat_are_counted_each_time(tmp_path):
    native.mmpretrain(tmp_path)
    for number in range(40):
        (tmp_path / f"{number}.py").write_text(f"_base_ = ['{number + 1}.py'] * 2")
    (tmp_path / "40.py").touch()
    with pytest.raises(lorafold.LorafoldError, match="repeated values"):
        lorafold.inspect(tmp_path / "epoch.pth", config=tmp_path / "0.py")


@pytest.mark.parametrize(
    ("pattern", "what"),
    [
        (r"(a|aa)+\1b", "takes too long"),
        ("(a{9999}){9999}", "repeats are too high"),
        ("a|" * 250_001, "is too long"),
        ("[\0-\uffff]" * 1001, "is too long"),
    ],
    ids=["backtracking", "repeats", "long", "wide sets"],
)
def test_of_a_pattern(tmp_path, pattern, what):
    adapter = plain.save_peft(tmp_path / "a", plain.factors(["a" * 80]))
    models.edit_adapter_config(adapter, rank_pattern={pattern: 3})
    with pytest.raises(lorafold.LorafoldError, match=what):
        lorafold.inspect(adapter)


def test_a_log_of_large_arrays_that_refers_to_itself_is_within_them(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "HEADER_BYTES", 10_000)
    log = {"loss": torch.rand(10**5).numpy()}
    log["parent"] = log
    content = {"model": {"a": torch.ones(3)}, "log": log, "again": log}
    assert lorafold.inspect(native.saved(tmp_path / "a.pth", content)).parameters == 3


def test_many_small_counts_in_a_pattern_are_within_them(job):
    only = "|".join(rf"layers\.\d{{2}}\.m{n}" for n in range(40)) + "|layers.0"
    assert len(lorafold.merge(job.base, job.adapter, only=only).modules) == 1
