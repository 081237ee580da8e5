"""Reading and writing safetensors, against the library that defines it."""

import json
from unittest.mock import ANY

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save, save_file

import lorafold
from lorafold.errors import InputError, LorafoldError
from lorafold.storage.containers import read_shard
from lorafold.storage.files import LocalFile
from tests.support import plain

TYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8]
TYPES += [torch.bool, torch.float8_e4m3fn]
SPECS = st.tuples(st.sampled_from(TYPES), st.lists(st.integers(0, 4), max_size=3))


def raw(tensor):
    return tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).tolist()


def framed(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start, stop, shape=(1,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


@given(st.dictionaries(st.text("abé./ ", min_size=1, max_size=5), SPECS, max_size=6))
def test_untouched_tensors_of_any_type_and_shape_keep_their_bytes(tmp_path_factory, specs):
    folder = tmp_path_factory.mktemp("round")
    others = {name: (4 * plain.noise(*shape)).abs().to(t) for name, (t, shape) in specs.items()}
    save_file(others | plain.base_tensors(1), folder / "base.safetensors", {"note": "kept ✓"})
    adapter = plain.save_peft(folder / "adapter", plain.factors(plain.projections(1)))
    lorafold.merge(folder / "base.safetensors", adapter, folder / "out.safetensors")
    written = load_file(folder / "out.safetensors")
    assert {n: raw(written[n]) for n in others} == {n: raw(t) for n, t in others.items()}
    with safe_open(folder / "out.safetensors", "pt") as file:
        assert file.metadata()["note"] == "kept ✓"


WHOLE = save({"a": torch.ones(4)})
DAMAGE = {
    "empty": (b"", "it is empty"),
    "cut in the header": (WHOLE[:20], "its header claims"),
    "cut in the data": (WHOLE[:-1], "truncated"),
    "trailing bytes": (WHOLE + b"\0", "too long"),
    "a Git LFS pointer": (b"version https://git-lfs.github.com/spec/v1\noid", "git lfs pull"),
    "a web page": (b"<!DOCTYPE html><html>", "neither safetensors, GGUF nor"),
    "not JSON": (framed(b"{nope"), "not valid JSON"),
    "a huge header": (b"\xff" * 8 + b"{}", "its header claims"),
    "overlap": (framed({"a": entry(0, 4), "b": entry(2, 6)}, bytes(6)), "does not start where"),
    "a gap": (framed({"a": entry(4, 8)}, bytes(8)), "does not start where"),
    "a wrong shape": (framed({"a": entry(0, 4, [2])}, bytes(4)), "does not fit its bytes"),
    "a negative shape": (framed({"a": entry(0, 4, [-1, -1])}, bytes(4)), "does not fit"),
    "no offsets": (framed({"a": {"dtype": "F32", "shape": []}}), "malformed"),
    "an unknown type": (framed({"a": entry(0, 4, dtype="F33")}, bytes(4)), "unknown type"),
    "nested metadata": (framed({"__metadata__": {"a": {}}}), "map of strings"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named(tmp_path, kind):
    data, cause = DAMAGE[kind]
    (tmp_path / "x.safetensors").write_bytes(data)
    with pytest.raises(LorafoldError, match=cause) as caught:
        read_shard(LocalFile(tmp_path / "x.safetensors"), "x")
    assert "x.safetensors" in str(caught.value)


def test_a_file_that_shrinks_after_planning_is_an_error(tmp_path):
    path = tmp_path / "x.safetensors"
    path.write_bytes(WHOLE)
    tensor = read_shard(LocalFile(path), "x").tensors["a"]
    path.write_bytes(WHOLE[:-4])
    with pytest.raises(InputError, match="ends inside a"):
        tensor.load()


def test_hashes_of_the_old_weights_are_dropped(job, tmp_path):
    metadata = {"modelspec.hash_sha256": "0x12", "modelspec.title": "mine"}
    save_file(job.tensors, tmp_path / "in.safetensors", metadata)
    lorafold.merge(tmp_path / "in.safetensors", job.adapter, tmp_path / "out.safetensors")
    with safe_open(tmp_path / "out.safetensors", "pt") as file:
        assert file.metadata() == {
            "format": "pt",
            "modelspec.title": "mine",
            "lorafold.recipe": ANY,
        }
