"""What a user is told of a path that is mistyped, leads nowhere or cannot be written."""

import errno
import os

import pytest

import lorafold
from lorafold import deferred
from lorafold.errors import InputError, OutputError
from lorafold.execution import staging
from tests.support import plain


def failing_with(error):
    def fail(*_, **__):
        raise error

    return fail


def test_a_mistyped_path_gets_the_nearest_name(job):
    with pytest.raises(InputError, match=r"adaptr: no such file .*did you mean .*adapter\?"):
        lorafold.merge(job.base, job.adapter.with_name("adaptr"))
    with pytest.raises(InputError, match="other: no such file or folder; check the path"):
        lorafold.merge(job.base, job.adapter.with_name("other"))


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        (OSError("refused"), r"Hub: refused \(did you mean adapter\?\)"),
        (OSError(errno.ENOSPC, "No space left on device"), "cache is full; make room, or set HF_"),
        (type("RequestError", (Exception,), {})("No route."), "No route; check .* the connection"),
    ],
)
def test_a_name_that_the_hub_does_not_give_has_a_next_step(failure, words, job, monkeypatch):
    monkeypatch.chdir(job.adapter.parent)
    monkeypatch.setattr(deferred.huggingface_hub, "model_info", failing_with(failure))
    monkeypatch.setattr(deferred.huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    with pytest.raises(InputError, match=words):
        lorafold.inspect("adaptr")


@pytest.mark.parametrize(
    "name", ["base/model.safetensors", "base/config.json", "adapter/adapter_config.json"]
)
def test_a_broken_link_in_a_folder_is_named_with_its_target(name, job, tmp_path):
    (tmp_path / name).unlink()
    (tmp_path / name).symlink_to("gone")
    with pytest.raises(InputError, match=r"is a link that leads to no file .*points to gone"):
        lorafold.merge(job.base, job.adapter, job.out)
    assert not job.out.exists()


@pytest.mark.parametrize("name", ["tokenizer.json", "LICENSE"])
def test_a_broken_link_that_would_be_copied_is_named(name, job):
    (job.base / name).symlink_to("gone")
    with pytest.raises(InputError, match=f"{name} is a link .*points to gone"):
        lorafold.merge(job.base, job.adapter, job.out)


def test_a_path_behind_a_broken_link_names_the_link(job, tmp_path):
    (tmp_path / "disk").symlink_to("unplugged")
    with pytest.raises(InputError, match=r"disk is a link .*points to unplugged"):
        lorafold.merge(tmp_path / "disk/base", job.adapter)


@pytest.mark.parametrize("name", ["base/config.json", "adapter/adapter_config.json"])
def test_a_config_in_capitals_is_not_taken_for_no_config(name, job, tmp_path):
    config = tmp_path / name
    config.rename(config.with_suffix(".JSON"))
    if config.exists():
        pytest.skip("this file system ignores case, so loaders find the file too")
    with pytest.raises(InputError, match=f"has {config.stem}.JSON, but .* {config.name} .*rename"):
        lorafold.merge(job.base, job.adapter, alpha=plain.ALPHA)


def test_a_config_in_capitals_can_be_named(job):
    config = (job.adapter / "adapter_config.json").rename(job.adapter / "adapter_config.JSON")
    plain.assert_same(lorafold.merge(job.base, job.adapter, config=config).tensors, job.expected)


@pytest.mark.parametrize(
    ("number", "remedy"),
    [(errno.ENOSPC, "make room"), (errno.EROFS, "may write to"), (errno.EIO, "check the disk")],
)
def test_a_failed_write_has_the_remedy_for_its_cause(number, remedy, job, monkeypatch):
    monkeypatch.setattr(staging, "flush", failing_with(OSError(number, os.strerror(number))))
    with pytest.raises(OutputError, match=f"cannot write .*out: {os.strerror(number)}; .*{remedy}"):
        lorafold.merge(job.base, job.adapter, job.out)
