"""Names an input for a recipe: by its Hub repository and commit, or else without its folders."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from lorafold import limits
from lorafold.adapters.files import ADAPTER_WEIGHTS_NAMES, PEFT_CONFIG
from lorafold.call_log import call_log
from lorafold.errors import InputError, LorafoldError
from lorafold.publishing.provenance import RecordedInput
from lorafold.storage.checkpoints import WEIGHTS_NAMES, Checkpoint
from lorafold.storage.files import File, LocalFile, LocalFolder
from lorafold.storage.hub import HubAccess, HubReference
from lorafold.storage.opening import open_checkpoint
from lorafold.storage.sources import local_path
from lorafold.storage.tensors import FileTensor

_IN_HUB_CACHE = re.compile(
    r"(?:^|/)models--(?P<repo>[\w.-]+)/snapshots/(?P<commit>[0-9a-f]{40})(?:/(?P<path>.+))?$"
)
_REPO = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*", re.ASCII)
# A relative path looks like a repository, and most begin with one of these.
_FOLDER_WORDS = "model models checkpoint checkpoints ckpt weights output outputs out data".split()
_SAMPLE_BYTES = 256  # of each tensor
_FINGERPRINT_LENGTH = 16


def recorded_input(role: str, source: object) -> RecordedInput:
    """Returns what a recipe says of a source. One that lies in memory has no name.

    A path into the Hub's cache counts as the repository and commit that it was downloaded from.
    """
    if not isinstance(source, str | os.PathLike):
        return RecordedInput(role=role)
    text = os.fspath(source)
    path = Path(os.path.normpath(local_path(text).absolute()))  # a link keeps its own name
    reference = None if os.path.exists(path) else HubReference.parse(text)
    if reference and (commit := call_log().hub_commits.get(reference.repo_at_revision)):
        name = reference.path or None
        return RecordedInput(role=role, name=name, repo=reference.repo, commit=commit)
    # A cached file is a link to a blob, whose own name tells nothing.
    linked = path if os.path.isdir(path) else path.parent
    for spelling in (path, Path(os.path.realpath(linked), path.relative_to(linked))):
        if cached := _IN_HUB_CACHE.search(spelling.as_posix()):
            repo = cached_repo(cached[0])
            return RecordedInput(role=role, name=cached["path"], repo=repo, commit=cached["commit"])
    return RecordedInput(
        role=role, name=path.name, fingerprint=_fingerprint(role, local_path(text))
    )


def cached_repo(path: str) -> str | None:
    """Returns the repository that a path in a Hub cache holds, even one of another machine."""
    cached = _IN_HUB_CACHE.search(path.replace("\\", "/").rstrip("/"))
    return cached["repo"].replace("--", "/") if cached else None


def is_repo(name: str) -> bool:
    """Tells whether a name looks like a Hub repository with its owner, and not like a path."""
    found = _REPO.fullmatch(name)
    return found is not None and found["owner"].lower() not in _FOLDER_WORDS


def repo_of_copy(base: Checkpoint, named: Iterable[object]) -> str | None:
    """Returns the Hub repository that a local folder is a copy of, if its name shows that.

    `named` are the bases that configs state. One counts if the folder has the name that `git clone`
    gives it. A folder of any other name may well hold another model of the same shape.
    """
    folder = base.location.folder if base.location and base.is_folder else None
    if isinstance(folder, LocalFolder):
        spelled = Path(os.path.normpath(folder.path.absolute())).as_posix()
        for name in filter(is_repo, map(str, named)):
            is_its_path = spelled.endswith(f"/{name}")
            if spelled.lower().endswith(name[name.index("/") :].lower()) and not is_its_path:
                return name
    return None


def _fingerprint(role: str, path: Path) -> str | None:
    """Returns a short hash by which a local adapter or config can be told from another one."""
    with suppress(LorafoldError):  # the command itself reports what is wrong with an input
        if role in ("adapter", "config"):
            parts = _adapter_samples(path) if role == "adapter" else [_settings(LocalFile(path))]
            return hashlib.sha256(b"".join(parts)).hexdigest()[:_FINGERPRINT_LENGTH]
    return None


def _adapter_samples(path: Path) -> Iterator[bytes]:
    """Yields an adapter's config and header, and the bytes in the middle of each of its tensors.

    Training changes every tensor throughout, so these samples tell two saves apart, at far less
    than the cost of reading the file.
    """
    names = (*ADAPTER_WEIGHTS_NAMES, *WEIGHTS_NAMES)
    checkpoint = open_checkpoint(path, HubAccess(download=False), names)
    if config := checkpoint.beside(PEFT_CONFIG):
        yield _settings(config)
    yield _canonical(checkpoint.metadata)
    for shard in checkpoint.shards:
        yield from (entry.data for entry in (shard.header or {}).values())
        assert shard.file
        with shard.file.open() as stream:
            for name in sorted(shard.tensors):
                tensor = shard.tensors[name]
                yield f"[{json.dumps(name)}, {_described(tensor.dtype.name, tensor.shape)}".encode()
                if isinstance(tensor, FileTensor):
                    size_bytes = min(whole_bytes := tensor.size_bytes, _SAMPLE_BYTES)
                    stream.seek(tensor.offset_bytes + (whole_bytes - size_bytes) // 2)
                    yield stream.read(size_bytes)


@lru_cache(maxsize=256)
def _described(dtype: str, shape: tuple[int, ...]) -> str:
    """Returns the end of the JSON list that has a tensor's name, type and shape."""
    return json.dumps([dtype, shape]).removeprefix("[")


def _settings(config: File) -> bytes:
    """Returns what a config says, apart from where its base lies and how its sets were ordered."""
    try:
        settings = config.read_json()
    except InputError:  # it is YAML or Python
        return config.read_within(limits.HEADER_BYTES)
    settings.pop("base_model_name_or_path", None)
    settings.pop("_name_or_path", None)
    if isinstance(targets := settings.get("target_modules"), list):
        settings["target_modules"] = sorted(map(str, targets))
    return _canonical(settings)


def _canonical(value: Mapping[str, object] | list[object]) -> bytes:
    return json.dumps(value, sort_keys=True).encode()
