"""A folder that exists stays itself, and holds either the earlier result or the new one."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import lorafold
from lorafold.execution import in_place, staging
from tests.support import plain


def test_the_working_folder_keeps_its_identity_and_mode(job, monkeypatch):
    job.out.mkdir(mode=0o710)
    (job.out / "lost+found").mkdir()
    before = job.out.stat()
    monkeypatch.chdir(job.out)
    for force in (False, True):
        lorafold.merge(job.base, job.adapter, ".", force=force)
        assert (job.out.stat().st_ino, job.out.stat().st_mode) == (before.st_ino, before.st_mode)
        assert {p.name for p in Path().iterdir()} == {
            "README.md",
            "config.json",
            "model.safetensors",
            "lost+found",
        }
        plain.assert_same(load_file("model.safetensors"), job.expected)


def test_nothing_is_renamed_across_the_edge_of_a_mount_point(job, monkeypatch):
    job.out.mkdir()

    def within_one_mount(rename):
        def guarded(*paths):
            if len({job.out in Path(path).parents for path in paths}) > 1 or job.out in paths:
                raise OSError(errno.EXDEV, "Invalid cross-device link")
            rename(*paths)

        return guarded

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, within_one_mount(getattr(os, name)))
    for _ in range(2):
        lorafold.merge(job.base, job.adapter, job.out, force=True, resume=True)
    plain.assert_same(load_file(job.out / "model.safetensors"), job.expected)


@pytest.mark.slow_except("False")
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_stop_at_any_move_gives_the_earlier_result_back(job, monkeypatch, is_killed):
    lorafold.merge(job.base, (job.adapter, 2), job.out, max_shard_size=1500)
    earlier, really_move = plain.listing(job.out), in_place._move
    for stop in itertools.count():
        moves = itertools.count()

        def move(names, source, target, stop=stop, moves=moves):
            for name in names:
                if next(moves) == stop:
                    if is_killed:  # what is on the disk now is all that a killed run leaves
                        shutil.copytree(job.out, job.out.with_name("killed"))
                    raise KeyboardInterrupt
                really_move([name], source, target)

        monkeypatch.setattr(in_place, "_move", move)
        try:
            lorafold.merge(job.base, job.adapter, job.out, force=True)
            break
        except KeyboardInterrupt:
            assert plain.listing(job.out) == earlier
        if is_killed:
            with staging.Destination.of(killed := job.out.with_name("killed"), True).claimed():
                pass
            assert plain.listing(killed) == earlier
            shutil.rmtree(killed)
    assert stop > 5
    plain.assert_same(load_file(job.out / "model.safetensors"), job.expected)
