"""Torch archives as base, adapter and output, against torch's own loader."""

import argparse
import os
import pickle
import zipfile
from collections import OrderedDict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import lorafold
from lorafold.errors import InputError
from lorafold.storage.containers import read_shard
from lorafold.storage.files import LocalFile
from tests.support import models, plain


def merge_archive(job, content, **options):
    base, out = job.base.with_name("base.pth"), job.base.with_name("out.pth")
    torch.save(content, base, **options)
    report = lorafold.merge(base, job.adapter, out)
    assert zipfile.ZipFile(out).testzip() is None
    torch.load(out, weights_only=True, mmap=True)
    return torch.load(out, weights_only=True), report


@pytest.mark.parametrize("zipped", [True, False])
def test_order_wrapper_and_plain_values_are_kept(job, zipped):
    state = OrderedDict(reversed(job.tensors.items()))
    content = {"epoch": 3, "state_dict": state, "meta": {"names": ["a", "é"], "lr": 0.5}}
    written, _ = merge_archive(job, content, _use_new_zipfile_serialization=zipped)
    assert list(written) == list(content) and list(written["state_dict"]) == list(state)
    assert (written["epoch"], written["meta"]) == (3, content["meta"])
    plain.assert_same(written["state_dict"], job.expected)


def test_shared_storage_stays_shared_until_one_name_is_changed(job):
    table, flat, adapted = job.tensors["embed.weight"], plain.noise(30), "layers.0.proj.weight"
    extra = {"head": table, "low": flat[:10], "high": flat[5:].view(5, 5).T}
    written, _ = merge_archive(job, job.tensors | extra | {"twin": job.tensors[adapted]})

    def storage(name):
        return written[name].untyped_storage().data_ptr()

    assert storage("head") == storage("embed.weight") and storage("low") == storage("high")
    plain.assert_same(written, job.expected | extra | {"twin": job.tensors[adapted]})


def test_a_transposed_view_is_merged_by_its_values(job):
    tensors = {n: t.T.contiguous().T if t.ndim == 2 else t for n, t in job.tensors.items()}
    plain.assert_same(merge_archive(job, tensors)[0], job.expected)


@given(st.permutations([0, 1, 2]), st.integers(1, 3), st.integers(0, 2), st.integers(1, 50))
def test_any_view_reads_as_torch_reads_it(tmp_path_factory, order, stride, start, step):
    view = plain.noise(5, 6, 7).permute(order)[start:, ::stride]
    torch.save({"v": view}, path := tmp_path_factory.mktemp("view") / "v.pt")
    stored = read_shard(LocalFile(path), "v").tensors["v"]
    chunks = [chunk.clone() for chunk in stored.chunks(range(1, view.numel()), step)]
    assert torch.equal(torch.cat(chunks), view.flatten()[1:])


def test_checksums_hold_across_tasks(job, monkeypatch):
    monkeypatch.setattr("lorafold.execution.tasks.TASK_BYTES", 64)
    plain.assert_same(merge_archive(job, job.tensors)[0], job.expected)


def test_foreign_objects_are_left_out_and_named(job):
    content = {"model": job.tensors, "args": argparse.Namespace(lr=1), "step": 7}
    content["optimizer"] = {"state": {0: {"exp_avg": torch.ones(2)}}}
    written, report = merge_archive(job, content)
    assert list(written) == ["model", "step"]
    assert set(report.left_out) == {"args", "optimizer"}


def test_containers_mix(job, tmp_path):
    lorafold.merge(job.base, job.adapter, tmp_path / "a.CKPT")
    lorafold.merge(tmp_path / "a.CKPT", (job.adapter, -1), tmp_path / "b.safetensors")
    plain.assert_same(torch.load(tmp_path / "a.CKPT", weights_only=True), job.expected)
    plain.assert_same(load_file(tmp_path / "b.safetensors"), job.tensors)


def test_sharded_archives_load_in_transformers(tmp_path):
    base = models.save_base(tmp_path / "base", "llama")
    adapter = models.train(base, tmp_path / "lora", models.lora(["q_proj", "down_proj"]))
    tensors, homes = models.read_tensors(base), {}
    (base / "model.safetensors").unlink()
    for number in (1, 2):
        shard, name = dict([*tensors.items()][number - 1 :: 2]), f"pytorch_model-{number}-of-2.bin"
        torch.save(shard, base / name)
        homes |= dict.fromkeys(shard, name)
    (base / "pytorch_model.bin.index.json").write_text("{}")
    models.edit_config(base, "pytorch_model.bin.index.json", weight_map=homes, metadata={})
    lorafold.merge(base, adapter.path, tmp_path / "out")
    assert len(list((tmp_path / "out").glob("*.bin"))) == 2
    models.assert_merged(tmp_path / "out", adapter)


def test_a_pickle_that_runs_code_is_refused_unrun(job, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(job.tensors | {"x": Trap()}, tmp_path / "trap.pth")
    with pytest.raises(InputError, match="tries to run code"):
        lorafold.merge(tmp_path / "trap.pth", job.adapter, job.out)
    assert not (tmp_path / "ran").exists() and not job.out.exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_truncated_archive_is_refused(job, tmp_path, zipped):
    torch.save(job.tensors, path := tmp_path / "cut.pth", _use_new_zipfile_serialization=zipped)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match="truncated or damaged"):
        lorafold.merge(path, job.adapter)


def test_a_plain_pickle_is_refused(job, tmp_path):
    (tmp_path / "x.pt").write_bytes(pickle.dumps({"a": 1}))
    with pytest.raises(InputError, match=r"not written by torch\.save"):
        lorafold.merge(tmp_path / "x.pt", job.adapter)
