"""An output appears whole or not at all, and never at the cost of another file."""

import errno
import os
import shutil
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

import lorafold
from lorafold.errors import OutputError
from lorafold.execution import sinks
from lorafold.merging import batches
from tests.support import native, plain


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def intact(job, tmp_path):
    """With an earlier output in place, checks afterwards that no file changed."""
    lorafold.merge(job.base, (job.adapter, 0.5), job.out)
    before = plain.listing(tmp_path)
    yield
    assert plain.listing(tmp_path) == before


def test_an_existing_output_needs_force(job, intact):
    with pytest.raises(OutputError, match="--force"):
        lorafold.merge(job.base, job.adapter, job.out)


def test_force_leaves_nothing_of_the_old_output(job, tmp_path):
    lorafold.merge(job.base, (job.adapter, 2), job.out, max_shard_size=1500)
    lorafold.merge(job.base, job.adapter, job.out, force=True)
    assert names(job.out) == ["README.md", "config.json", "model.safetensors"]
    assert names(tmp_path) == ["adapter", "base", "out"]
    plain.assert_same(load_file(job.out / "model.safetensors"), job.expected)


@pytest.mark.parametrize(
    "output", ["base", "adapter", ".", "base/model.safetensors", "out/../base"]
)
def test_an_input_is_never_the_output(job, intact, tmp_path, output):
    with pytest.raises(OutputError, match="is, or contains, the input"):
        lorafold.merge(job.base, job.adapter, tmp_path / output, force=True)


def test_force_spares_a_folder_that_is_no_model(job):
    job.out.mkdir()
    (job.out / "thesis.tex").write_text("precious")
    with pytest.raises(OutputError, match="not even --force"):
        lorafold.merge(job.base, job.adapter, job.out, force=True)
    assert names(job.out) == ["thesis.tex"]


def test_space_is_checked_before_writing(job, intact, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(OutputError, match=r"only 1\.0 kB free"):
        lorafold.merge(job.base, job.adapter, job.out, force=True)


@pytest.mark.parametrize("failing", [(sinks.FileSink, "write_whole"), (os, "fsync")])
def test_a_disk_that_fills_midway_leaves_the_earlier_output(job, intact, monkeypatch, failing):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(*failing, full)
    with pytest.raises(OutputError, match=r"cannot write .*No space left"):
        lorafold.merge(job.base, job.adapter, job.out, force=True)


def test_a_disk_that_fills_within_a_large_tensor_does_too(job, intact, monkeypatch):
    def full(*_):
        raise sinks._WriteError(OSError(errno.ENOSPC, "No space left on device"))

    monkeypatch.setattr(batches, "_member", lambda *_: None)  # so that no tensor counts as small
    monkeypatch.setattr(sinks._FileWriter, "write", full)
    with pytest.raises(OutputError, match=r"cannot write .*No space left"):
        lorafold.merge(job.base, job.adapter, job.out, force=True)


def test_an_interrupt_leaves_the_earlier_output(job, intact):
    def interrupt(stage, done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        lorafold.merge(job.base, job.adapter, job.out, force=True, progress=interrupt)


def test_a_second_run_at_one_output_is_refused(job):
    def second_run(stage, done, total):
        with pytest.raises(OutputError, match="another run"):
            lorafold.merge(job.base, (job.adapter, 3), job.out)

    lorafold.merge(job.base, job.adapter, job.out, progress=second_run)
    plain.assert_same(load_file(job.out / "model.safetensors"), job.expected)


def test_what_a_killed_run_left_is_removed(job, tmp_path):
    (tmp_path / ".out.lorafold/new").mkdir(parents=True)
    (tmp_path / ".out.lorafold/new/half.safetensors").write_text("half")
    lorafold.merge(job.base, job.adapter, job.out)
    assert not list(tmp_path.rglob("half*")) and not list(tmp_path.glob(".*"))


@pytest.mark.skipif(os.name != "posix", reason="Windows treats looping links otherwise")
@pytest.mark.parametrize("output", ["loop", "loop/out", "loop/out.safetensors"])
def test_an_output_behind_a_looping_link_is_refused(job, tmp_path, output):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OutputError, match="link that leads to itself"):
        lorafold.merge(job.base, job.adapter, tmp_path / output)


@pytest.mark.parametrize(
    ("command", "options"), [("resize", {"rank": 2}), ("convert", {"to": "kohya"})]
)
def test_a_file_that_an_option_names_is_an_input_too(command, options, tmp_path):
    _, pairs = native.rwkv()
    factors = native.with_loralib_keys(pairs)
    start = {key.replace("lora_", "init_lora_"): 2 * t for key, t in factors.items()}
    initial = native.saved(tmp_path / "start.pth", start)
    with pytest.raises(OutputError, match="is, or contains, the input"):
        getattr(lorafold, command)(factors, initial, initial=initial, force=True, **options)
