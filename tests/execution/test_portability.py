"""Every command gives the same result with only what Windows and macOS offer."""

import errno
import os
import shutil
import subprocess
import sys
import traceback

import psutil
import pytest

from tests.support import commands

NOT_EVERYWHERE = """copy_file_range posix_fadvise posix_fallocate sched_getaffinity sendfile splice
    pread preadv pwrite pwritev fdatasync O_DIRECT O_DIRECTORY O_TMPFILE"""


@pytest.fixture
def like_windows(monkeypatch):
    """It opens no folder, and neither moves nor deletes what is open."""
    really_open = os.open

    def opening(path, flags, *rest, **options):
        if os.path.isdir(path):
            raise PermissionError(errno.EACCES, "Access is denied")
        return really_open(path, flags, *rest, **options)

    def unless_open(change):
        def guarded(*paths, **options):
            held = [f"{file.path}/" for file in psutil.Process().open_files()]
            if any("filelock" in frame.filename for frame in traceback.extract_stack()):
                held = []  # it has code of its own for Windows
            if any(name.startswith(f"{os.path.realpath(p)}/") for p in paths for name in held):
                raise PermissionError(errno.EACCES, "It is being used by another process")
            return change(*paths, **options)

        return guarded

    for name in NOT_EVERYWHERE.split():
        monkeypatch.delattr(os, name, raising=False)
    for name in ("rename", "replace", "unlink"):
        monkeypatch.setattr(os, name, unless_open(getattr(os, name)))
    monkeypatch.setattr(os, "open", opening)
    monkeypatch.setattr(shutil, "_use_fd_functions", False, raising=False)
    monkeypatch.setattr(shutil, "_rmtree_impl", shutil._rmtree_unsafe, raising=False)
    monkeypatch.setattr("lorafold.execution.sinks._BLOCK_BYTES", 1000)


def test_without_the_calls_of_linux(clean_run, like_windows, tmp_path):
    inputs, expected = clean_run
    commands.assert_same(commands.run_all(inputs, tmp_path), expected)
    commands.assert_same(commands.run_all(inputs, tmp_path, force=True), expected)
    assert not [path for path in tmp_path.glob(".*/*") if path.name != "lock"]


@pytest.mark.one_case_in(2)
@pytest.mark.parametrize("copied_bytes", [0, 700])
def test_where_the_kernel_gives_up_a_copy(copied_bytes, clean_run, tmp_path, monkeypatch):
    really_copy = os.copy_file_range if hasattr(os, "copy_file_range") else pytest.skip("absent")
    turns = iter(range(10**6))

    def copy(source, target, count, *offsets):
        if not copied_bytes or next(turns) % 2:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return really_copy(source, target, min(count, copied_bytes), *offsets)

    monkeypatch.setattr(os, "copy_file_range", copy)
    commands.assert_same(commands.run_all(clean_run[0], tmp_path), clean_run[1])


def test_a_console_that_lacks_a_letter_shows_its_code(job, tmp_path):
    adapter = job.adapter.rename(tmp_path / "模型")
    command = [sys.executable, "-m", "lorafold", "inspect", adapter]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert rb"\u6a21\u578b" in printed
