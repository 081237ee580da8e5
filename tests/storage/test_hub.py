"""Hub references, against a stand-in for the Hub client."""

from types import SimpleNamespace

import huggingface_hub
import pytest
from safetensors.torch import load_file

import lorafold
from lorafold import deferred
from lorafold.errors import InputError
from lorafold.storage.hub import HubReference
from tests.support import models, plain

COMMIT = "c" * 40


@pytest.fixture
def fake_hub(job, monkeypatch):
    """Serves the base as org/base and the adapter as org/lora, and records the downloads."""
    folders, hub = {"org/base": job.base, "org/lora": job.adapter}, SimpleNamespace(downloads=[])

    def model_info(repo, revision):
        if repo not in folders:
            raise hub.failure
        files = [SimpleNamespace(rfilename=file.name) for file in folders[repo].iterdir()]
        return SimpleNamespace(id=repo, siblings=files, sha=COMMIT)

    def download(repo, name, revision, **_):
        hub.downloads.append((name, revision))
        return folders[repo] / name

    def remote(path, **_):
        repo, _, rest = path.partition("@")
        return (folders[repo] / rest.partition("/")[2]).open("rb")

    stand_ins = {
        "model_info": model_info,
        "hf_hub_download": download,
        "HfFileSystem": lambda: SimpleNamespace(open=remote),
        "try_to_load_from_cache": lambda *_, **__: None,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(deferred.huggingface_hub, name, stand_in)
    return hub


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("org/name", ("org/name", None, "")),
        ("org/name/sub/file.safetensors", ("org/name", None, "sub/file.safetensors")),
        ("hf://org/name@v1.0/sub", ("org/name", "v1.0", "sub")),
        ("hf://org/name@refs/pr/3/sub", ("org/name", "refs/pr/3", "sub")),
    ],
)
def test_references_are_split(text, parts):
    assert HubReference.parse(text) == HubReference(*parts)


def test_other_copies_of_the_weights_are_not_downloaded(job, fake_hub):
    for name in ("pytorch_model.bin", "model.onnx", "tokenizer.json"):
        (job.base / name).write_text("{}")
    lorafold.merge("hf://org/base@v2", job.adapter, job.out)
    wanted = ("config.json", "model.safetensors", "tokenizer.json")
    assert set(fake_hub.downloads) == {(name, COMMIT) for name in wanted}
    plain.assert_same(load_file(job.out / "model.safetensors"), job.expected)


def test_an_adapter_alone_brings_its_base(job, fake_hub):
    models.edit_adapter_config(job.adapter, base_model_name_or_path="org/base")
    report = lorafold.merge("org/lora")
    plain.assert_same(report.tensors, job.expected)
    assert not report.warnings


def test_a_dry_run_downloads_nothing(job, fake_hub):
    report = lorafold.merge("org/base", "org/lora", job.out, dry_run=True)
    assert len(report.modules) == 3
    assert not fake_hub.downloads and not job.out.exists()


@pytest.mark.parametrize(
    ("kind", "status", "remedy"),
    [("GatedRepoError", 403, "accept its terms"), ("RepositoryNotFoundError", 404, "missing or")],
)
def test_a_repository_that_cannot_be_read_names_the_remedy(job, fake_hub, kind, status, remedy):
    error = getattr(huggingface_hub.errors, kind)
    fake_hub.failure = error.__new__(error)
    fake_hub.failure.response = SimpleNamespace(status_code=status)
    with pytest.raises(InputError, match=f"org/other .*{remedy}"):
        lorafold.merge("org/other", job.adapter, job.out)
    assert not job.out.exists()
