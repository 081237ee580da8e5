"""Which files of a folder count as adapters."""

import os

import pytest
import torch
from safetensors.torch import save_file

import lorafold
from lorafold.errors import InputError, UsageError
from tests.support import plain
from tests.support.libraries import save_kohya, statuses


def listed(folder):
    return statuses(lorafold.inspect(folder, each=True))


def test_files_and_peft_folders_are_found_at_any_depth_in_step_order(tmp_path):
    for name in ("b.safetensors", "deep/er/a.pt", "run/sampler.safetensors"):
        save_kohya(tmp_path / name)
    for step in (1000, 500):
        folder = plain.save_peft(tmp_path / f"run/checkpoint-{step}", plain.factors(["a"]))
        torch.save({"state": {}}, folder / "optimizer.pt")
        (folder / "training_args.bin").write_bytes(b"not weights")
    (tmp_path / "._b.safetensors").write_bytes(b"macOS keeps attributes here")
    assert list(listed(tmp_path).items()) == [
        ("b.safetensors", "done"),
        ("deep/er/a.pt", "done"),
        ("run/checkpoint-500", "done"),
        ("run/checkpoint-1000", "done"),
        ("run/sampler.safetensors", "done"),
    ]


def test_models_and_embeddings_among_adapters_are_named_and_are_no_failure(tmp_path):
    save_kohya(tmp_path / "a.safetensors")
    plain.save_model(tmp_path / "base", plain.base_tensors())
    save_file(plain.base_tensors(), tmp_path / "full.safetensors")
    save_file({"emb_params": plain.noise(2, 8)}, tmp_path / "word.safetensors")
    others = dict.fromkeys(["base", "full.safetensors", "word.safetensors"], "ignored")
    assert listed(tmp_path) == {"a.safetensors": "done"} | others


@pytest.mark.skipif(os.name != "posix", reason="Windows treats looping links otherwise")
def test_links_are_followed_but_never_in_a_circle(tmp_path):
    save_kohya(tmp_path / "in/sub/a.safetensors")
    save_kohya(tmp_path / "elsewhere/b.safetensors", seed=1)
    links = {"in/sub/top": "in", "in/up": ".", "in/more": "elsewhere", "elsewhere/back": "in"}
    for link, target in (links | {"in/alias": "in/sub", "in/self": "in/self"}).items():
        (tmp_path / link).symlink_to(tmp_path / target)
    report = lorafold.inspect(tmp_path / "in", each=True)
    assert statuses(report) == {"more/b.safetensors": "done", "sub/a.safetensors": "done"}
    assert sum("is not followed" in warning for warning in report.warnings) == 4


@pytest.mark.skipif(os.name != "posix", reason="it makes a named pipe")
def test_a_broken_link_and_a_config_without_weights_fail_and_a_pipe_is_not_opened(tmp_path):
    (tmp_path / "gone.safetensors").symlink_to("nowhere")
    folder = plain.save_peft(tmp_path / "half", plain.factors(["a"]))
    (folder / "adapter_model.safetensors").unlink()
    os.mkfifo(tmp_path / "pipe.safetensors")
    assert listed(tmp_path) == {"gone.safetensors": "failed", "half": "failed"}


def test_a_source_that_is_no_folder_of_adapters_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no adapter"):
        listed(tmp_path)
    tensors = save_kohya(tmp_path / "a.safetensors")
    for source in (tmp_path / "a.safetensors", tensors):
        with pytest.raises(UsageError, match="needs a folder"):
            listed(source)
