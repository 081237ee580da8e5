"""No result mixes two versions of an input."""

import os
import shutil

import pytest
from safetensors.torch import load_file

import lorafold
from lorafold.errors import InputChangedError
from tests.support import plain, widths


def saving_again(path, keeps_time=False):
    """A progress callback that does what a trainer does, with the same bytes."""

    def progress(stage, done, total):
        before = path.stat()
        shutil.copy(path, copy := path.with_name(".new"))
        if keeps_time:
            os.utime(copy, ns=(before.st_atime_ns, before.st_mtime_ns))
        copy.replace(path)

    return progress


COMMANDS = {
    "merge": lambda job, **o: lorafold.merge(job.base, job.adapter, job.out, **o),
    "in memory": lambda job, **o: lorafold.merge(job.base, job.adapter, **o),
    "resumable": lambda job, **o: lorafold.merge(job.base, job.adapter, job.out, resume=True, **o),
    "verify": lambda job, **o: lorafold.verify(job.base, job.base, job.adapter, **o),
    "inspect": lambda job, **o: lorafold.inspect(job.adapter, spectrum=True, **o),
    "resize": lambda job, **o: lorafold.resize(job.adapter, job.out, rank=1, **o),
    "convert": lambda job, **o: lorafold.convert(job.adapter, job.out, to="peft", **o),
    "combine": lambda job, **o: lorafold.combine([job.adapter] * 2, job.out, **o),
}


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_config.json"])
@pytest.mark.parametrize("command", COMMANDS)
def test_an_adapter_that_is_saved_again_stops_every_command(job, tmp_path, command, name):
    with pytest.raises(InputChangedError, match=name):
        COMMANDS[command](job, progress=saving_again(job.adapter / name, keeps_time=True))
    assert {path.name for path in tmp_path.iterdir()} == {"base", "adapter"}


def test_a_model_that_is_saved_again_stops_extract_and_shrink(job, tmp_path):
    progress = saving_again(job.base / "model.safetensors")
    with pytest.raises(InputChangedError):
        lorafold.extract(job.base, job.expected, job.out, rank=3, progress=progress)
    model = widths.saved(widths.transformer("llama"), tmp_path / "llama")
    with pytest.raises(InputChangedError):
        lorafold.shrink(model, job.out, mlp=40, progress=saving_again(model / "config.json"))
    assert not job.out.exists()


def test_a_state_dict_that_goes_on_training_stops_the_merge(job):
    with pytest.raises(InputChangedError, match="the state dict"):
        weight = job.tensors["layers.2.proj.weight"]
        lorafold.merge(job.tensors, job.adapter, progress=lambda *_: weight.add_(1))


def test_a_log_that_grows_beside_the_base_stops_nothing(job):
    (log := job.base / "train.log").write_text("step 1\n")
    lorafold.merge(job.base, job.adapter, job.out, progress=saving_again(log))
    plain.assert_same(load_file(job.out / "model.safetensors"), job.expected)
