"""Repositories on the Hugging Face Hub, as folders whose files arrive when they are read."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from lorafold.deferred import huggingface_hub
from lorafold.errors import InputError, LorafoldError
from lorafold.storage.files import File, Folder, LocalFile, LocalFolder

Progress = Callable[[str, int, int], None]  # the stage, bytes done, bytes in all

_REFERENCE = re.compile(
    r"(?:hf://)?(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>refs/pr/\d+|[^/]+))?"
    r"(?:/(?P<path>.*?))?/?",
    re.ASCII,
)
_RANGE_BYTES = 2**12


@dataclass(frozen=True)
class Reference:
    repo: str
    revision: str | None
    path: str

    @staticmethod
    def parse(text: str) -> Reference | None:
        found = _REFERENCE.fullmatch(text)
        if not found:
            return None
        revision = unquote(found["revision"]) if found["revision"] else None
        return Reference(found["repo"], revision, found["path"] or "")


@dataclass(frozen=True)
class Access:
    """How files are read: downloaded into the Hub cache, or by ranges and not kept."""

    download: bool = True
    progress: Progress | None = None


@dataclass(frozen=True)
class _Repository:
    name: str
    revision: str | None
    files: list[str]
    access: Access


class HubFolder(Folder):
    def __init__(self, repository: _Repository, path: str) -> None:
        self._repository = repository
        self._prefix = f"{path}/" if path else ""
        self.label = f"{repository.name}/{path}".rstrip("/")

    @cached_property
    def names(self) -> list[str]:
        inside = (name for name in self._repository.files if name.startswith(self._prefix))
        return sorted(name.removeprefix(self._prefix) for name in inside if is_contained(name))

    def find(self, name: str) -> File | None:
        return HubFile(self._repository, self._prefix + name) if name in self.names else None


class HubFile(File):
    def __init__(self, repository: _Repository, name: str) -> None:
        self._repository = repository
        self._name = name
        self.label = f"{repository.name}/{name}"
        self.path = None

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        repository = self._repository
        if repository.access.download:
            self.path = self.path or self._download()
            with LocalFile(self.path, self.label).open() as stream:
                yield stream
            return
        with _explained(self.label):
            revision = quote(repository.revision or "main", safe="")
            remote = huggingface_hub.HfFileSystem().open(
                f"{repository.name}@{revision}/{self._name}", block_size=_RANGE_BYTES
            )
        with remote, _explained(self.label, OSError):
            yield remote

    def __reduce__(self) -> tuple[type[LocalFile], tuple[Path, str]]:
        """Another node reads this one's copy."""
        return LocalFile, (self.path or self._download(), self.label)

    def _download(self) -> Path:
        repository = self._repository
        progress, stage = repository.access.progress, f"Downloading {self._name}"

        class Bar(huggingface_hub.utils.tqdm):  # type: ignore[name-defined, misc]
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **{**options, "disable": False, "file": io.StringIO()})

            def display(self, *args: object, **options: object) -> None:
                if progress and self.total:
                    progress(stage, int(self.n), int(self.total))

        with _explained(self.label):
            return Path(
                huggingface_hub.hf_hub_download(
                    repository.name, self._name, revision=repository.revision, tqdm_class=Bar
                )
            )


def locate(reference: Reference, access: Access) -> tuple[Folder, str | None]:
    """The folder that a reference names or lies in, and the file's name if it names a file."""
    parent, _, name = reference.path.rpartition("/")
    try:
        with _explained(reference.repo):
            info = huggingface_hub.model_info(reference.repo, revision=reference.revision)
    except InputError:
        if not (cached := _cached(reference)):
            raise
        if cached.is_file():
            return LocalFolder(cached.parent), name
        return LocalFolder(cached, f"{reference.repo}/{reference.path}".rstrip("/")), None
    files = [sibling.rfilename for sibling in info.siblings or ()]
    repository = _Repository(info.id, reference.revision, files, access)
    if reference.path in files:
        return HubFolder(repository, parent), name
    folder = HubFolder(repository, reference.path)
    if not folder.names:
        raise InputError(f"the Hub repository {info.id} has nothing at {reference.path!r}")
    return folder, None


def _cached(reference: Reference) -> Path | None:
    """What an earlier download left, for use without a connection."""
    for name in (reference.path, *(f"{reference.path}/{n}" for n in _ANCHORS)):
        try:
            found = huggingface_hub.try_to_load_from_cache(
                reference.repo, name.strip("/"), revision=reference.revision
            )
        except ValueError:  # not a name that the Hub allows
            return None
        if isinstance(found, str):
            return Path(found) if name == reference.path else Path(found).parent
    return None


_ANCHORS = ("config.json", "adapter_config.json", "model_index.json")


def is_contained(name: str) -> bool:
    """Whether a relative name stays inside its folder, on every platform."""
    return not re.search(r"^[/\\]|^\w:|\0|(^|[/\\])\.\.([/\\]|$)", name)


@contextmanager
def _explained(label: str, kind: type[Exception] = Exception) -> Iterator[None]:
    """Turns the failures of the Hub client, and of whichever HTTP library it uses, into ours."""
    try:
        yield
    except LorafoldError:
        raise
    except kind as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, huggingface_hub.errors.GatedRepoError):
            cause = "it is gated; accept its terms on the Hub, then run `hf auth login`"
        elif isinstance(error, huggingface_hub.errors.RevisionNotFoundError):
            cause = "it has no such revision"
        elif status in (401, 403, 404):
            cause = "it is missing or private; check the name, or run `hf auth login`"
        else:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{label} is not a local path, and cannot be fetched from the Hub: {cause}"
        ) from error
