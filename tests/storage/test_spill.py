"""Tensors that wait on the disk, alone and under the commands that write an adapter."""

import errno
import tempfile
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

import lorafold
from lorafold.errors import OutputError
from lorafold.storage import spill
from lorafold.storage.spill import Spill
from tests.support import models, plain, single_files


@pytest.fixture
def opened(monkeypatch):
    """The temporary files that are opened, each with its folder."""
    files, open_file = [], tempfile.TemporaryFile

    def record(**options):
        files.append((open_file(**options), options["dir"]))
        return files[-1][0]

    monkeypatch.setattr(tempfile, "TemporaryFile", record)
    return files


@pytest.fixture
def spill_all(monkeypatch):
    """A function after which no tensor is held in memory."""
    return partial(monkeypatch.setattr, spill, "_HELD_BYTES", 0)


def test_tensors_come_back_whole_or_by_range_and_the_file_goes_with_them(
    spill_all, opened, tmp_path
):
    spill_all()
    store = Spill(tmp_path / "new" / "out")
    values = [plain.noise(7, 5, dtype=torch.bfloat16).T, torch.ones(0, 3), plain.noise(9).double()]
    tensors = [store.put("x", value) for value in values]
    assert all(torch.equal(t.load(), value) for t, value in zip(tensors, values, strict=True))
    pieces = [chunk.clone() for chunk in tensors[2].chunks(range(2, 9), 3)]
    assert torch.equal(torch.cat(pieces), values[2][2:])
    ((file, folder),) = opened
    assert folder == tmp_path and not file.closed
    del store, tensors
    assert file.closed and not list(tmp_path.iterdir())


def commands(job, tmp_path):
    """Each way of writing an adapter, with the name of its output."""
    kohya, tuned = tmp_path / "kohya.safetensors", plain.save_model(tmp_path / "t", job.expected)
    tensors = single_files.adapter(alpha=3.0) | {"lora_unet_other.diff": plain.noise(6, 7)}
    save_file(tensors, kohya, {"sshs_model_hash": "0" * 64, "sshs_legacy_hash": "0" * 8})
    for name in ("a.safetensors", "a.pth"):
        yield name, partial(lorafold.resize, (kohya, 0.7), max_error=0.3, dtype="float16")
    yield "b.safetensors", partial(lorafold.convert, (kohya, 0.7), to="kohya")
    yield "c", partial(lorafold.extract, job.base, tuned, rank=2, resume=True)
    yield "d", partial(lorafold.combine, [job.adapter, (job.adapter, 0.5)], method="ties")
    base = models.save_base(tmp_path / "llama", "llama")
    trained = models.train(base, tmp_path / "trained", models.lora(["q_proj"])).path
    yield "e.gguf", partial(lorafold.convert, trained, to="gguf", base=base)


def test_every_writer_gives_the_same_bytes_by_way_of_the_disk(job, tmp_path, spill_all, opened):
    writers = list(commands(job, tmp_path))
    for name, write in writers:
        write(tmp_path / "held" / name)
    assert not opened
    spill_all()
    for name, write in writers:
        opened.clear()
        write(tmp_path / "spilled" / name)
        assert opened
    assert plain.listing(tmp_path / "spilled") == plain.listing(tmp_path / "held")


def test_dry_runs_and_results_in_memory_write_no_factors(job, spill_all, opened):
    spill_all()
    dry, held = (lorafold.resize(job.adapter, rank=2, dry_run=dry) for dry in (True, False))
    assert not opened
    written = lorafold.resize(job.adapter, job.out, rank=2)
    assert dry.modules == held.modules == written.modules
    plain.assert_same(load_file(job.out / "adapter_model.safetensors"), held.tensors, 0)


def test_a_full_disk_is_named_and_leaves_nothing(job, tmp_path, spill_all, monkeypatch):
    def refuse(**options):
        raise OSError(errno.ENOSPC, "No space left on device")

    spill_all()
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    before = plain.listing(tmp_path)
    with pytest.raises(OutputError, match=r"beside .*out: No space left on device; make room"):
        lorafold.resize(job.adapter, job.out, rank=2)
    assert plain.listing(tmp_path) == before


def test_what_was_stored_before_the_disk_filled_can_still_be_read(spill_all, tmp_path):
    resource = pytest.importorskip("resource")
    spill_all()
    store, values = Spill(tmp_path), plain.noise(300)
    first, limits = store.put("x", values), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (values.nbytes + 100, limits[1]))
    try:
        with pytest.raises(OutputError, match="make room"):
            store.put("y", values)
        read = first.load()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert torch.equal(read, values)
    assert torch.equal(store.put("z", -values).load(), -values)
