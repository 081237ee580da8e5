"""Reads repositories on the Hugging Face Hub as folders, whose files are fetched when opened."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from lorafold.call_log import call_log
from lorafold.deferred import huggingface_hub
from lorafold.errors import InputError, LorafoldError
from lorafold.storage.containers import container_for
from lorafold.storage.files import File, Folder, LocalFile, LocalFolder
from lorafold.storage.hub_failures import cause_of, may_pass, retried
from lorafold.storage.streaming import Stream

Progress = Callable[[str, int, int], None]  # is given the stage, bytes done and total bytes

_REFERENCE = re.compile(
    r"(?:hf://)?(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>refs/pr/\d+|[^/]+))?"
    r"(?:/(?P<path>.*?))?/?",
    re.ASCII,
)
_RANGE_BYTES = 2**12  # the least that one range request fetches
# The cache is searched by file, so a cached folder is found by one of these files in it.
_FOLDER_MARKERS = ("config.json", "adapter_config.json", "model_index.json")


@dataclass(frozen=True)
class HubReference:
    """A place on the Hub as a user writes it: `[hf://]owner/name[@revision][/path]`."""

    repo: str
    revision: str | None
    path: str  # of a file or folder in the repository, or "" for all of it

    @staticmethod
    def parse(text: str) -> HubReference | None:
        """Returns the reference that a text spells, or None if it has another form."""
        found = _REFERENCE.fullmatch(text)
        if not found:
            return None
        revision = unquote(found["revision"]) if found["revision"] else None
        return HubReference(found["repo"], revision, found["path"] or "")

    @property
    def repo_at_revision(self) -> str:
        """The repository's name, followed by `@revision` if one was given."""
        return f"{self.repo}@{self.revision}" if self.revision else self.repo


@dataclass(frozen=True)
class HubAccess:
    """The way a job reads Hub files: downloaded into the cache, or by ranges and not kept."""

    download: bool = True  # false for a job that needs little more than headers
    progress: Progress | None = None
    stream: Stream | None = None  # if given, even a job that reads all values does so by ranges


@dataclass(frozen=True, kw_only=True)
class _Repository:
    """One commit of a repository, from which all its files are read."""

    name: str
    commit: str
    revision: str  # the branch, tag or commit that the user named
    files: list[str]
    access: HubAccess


class HubFolder(Folder):
    """A Hub repository at one commit, or a folder in it."""

    def __init__(self, repository: _Repository, path: str) -> None:
        self._repository = repository
        self._prefix = f"{path}/" if path else ""
        self.label = f"{repository.name}/{path}".rstrip("/")

    @cached_property
    def names(self) -> list[str]:
        inside = (name for name in self._repository.files if name.startswith(self._prefix))
        return sorted(name.removeprefix(self._prefix) for name in inside if is_contained(name))

    def find(self, name: str) -> File | None:
        kind = StreamedFile if self._repository.access.stream else HubFile
        return kind(self._repository, self._prefix + name) if name in self.names else None


class HubFile(File):
    """A file in a Hub repository. Its `path` is None until it has been downloaded."""

    def __init__(self, repository: _Repository, name: str) -> None:
        self._repository = repository
        self._name = name
        self.label = f"{repository.name}/{name}"
        self.path = None
        self.is_skimmed = not repository.access.download

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        repository = self._repository
        if repository.access.download:
            self.path = self.path or self._download()
            with LocalFile(self.path, self.label).open() as stream:
                yield stream
            return
        with _as_input_error(self.label):
            remote = huggingface_hub.HfFileSystem().open(
                f"{repository.name}@{repository.commit}/{self._name}", block_size=_RANGE_BYTES
            )
        with remote, _as_input_error(self.label, OSError):
            yield remote

    def __reduce__(self) -> tuple[type[LocalFile], tuple[Path, str]]:
        """Pickles it as its downloaded copy, which other nodes then read from the shared cache."""
        return LocalFile, (self.path or self._download(), self.label)

    def _download(self) -> Path:
        repository = self._repository
        progress, stage = repository.access.progress, f"Downloading {self._name}"

        class DownloadProgress(huggingface_hub.utils.tqdm):  # type: ignore[name-defined, misc]
            """A silent progress bar that passes the download's progress to the callback."""

            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **{**options, "disable": False, "file": io.StringIO()})

            def display(self, *args: object, **options: object) -> None:
                if progress and self.total:
                    progress(stage, int(self.n), int(self.total))

        with _as_input_error(self.label):
            path = huggingface_hub.hf_hub_download(
                repository.name, self._name, revision=repository.commit, tqdm_class=DownloadProgress
            )
        _record_revision(repository, Path(path), self._name)
        return Path(path)


class StreamedFile(HubFile):
    """A Hub file that is read by ranges, unless the cache has it already. It has no `path`."""

    is_streamed = True

    @cached_property
    def _copy(self) -> File | None:
        repository = self._repository
        found = huggingface_hub.try_to_load_from_cache(
            repository.name, self._name, revision=repository.commit
        )
        return LocalFile(Path(found), self.label) if isinstance(found, str) else None

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        repository, stream = self._repository, self._repository.access.stream
        assert stream
        place = repository.name, repository.commit, self._name
        with self._copy.open() if self._copy else stream.open(*place) as reader:
            yield reader

    def download(self) -> None:
        """Puts it into the cache after all, from where it is read from now on."""
        self._copy = self._copy or LocalFile(self._download(), self.label)


def _record_revision(repository: _Repository, downloaded: Path, name: str) -> None:
    """Records in the cache which commit a branch is at, as a download by that branch would.

    Without this, the cached files could not be found by their branch when the Hub is out of reach.
    """
    snapshots = downloaded.parents[name.count("/") + 1]
    if snapshots.name == "snapshots" and repository.revision != repository.commit:
        ref = snapshots.with_name("refs") / repository.revision
        with suppress(OSError):  # the cache may be read-only
            if not ref.exists() or ref.read_text() != repository.commit:
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(repository.commit)


def locate(reference: HubReference, access: HubAccess) -> tuple[Folder, str | None]:
    """Returns the folder that a reference names or lies in, and the file's name if it names one.

    Within one call, every reference to a repository's branch gets the same commit.
    """
    commits, key = call_log().hub_commits, reference.repo_at_revision
    revision = commits.get(key, reference.revision)
    try:
        with _as_input_error(reference.repo):
            if access.stream:
                info = _streamed_info(reference, revision, access.stream)
            else:
                info = huggingface_hub.model_info(reference.repo, revision=revision)
    except InputError as error:
        cached = _from_cache(reference, revision, error)
        if not cached or (access.stream and not any(map(container_for, cached[0].names))):
            raise
        return cached
    if not info.sha:
        raise InputError(f"the Hub does not say which commit {key} is at; try again later")
    commits[key] = info.sha
    files = [sibling.rfilename for sibling in info.siblings or ()]
    repository = _Repository(
        name=info.id,
        commit=info.sha,
        revision=reference.revision or "main",
        files=files,
        access=access,
    )
    if reference.path in files:
        parent, _, name = reference.path.rpartition("/")
        return HubFolder(repository, parent), name
    folder = HubFolder(repository, reference.path)
    if not folder.names:
        raise InputError(
            f"the Hub repository {info.id} has nothing at {reference.path!r}; check that path "
            "against its list of files"
        )
    return folder, None


def _streamed_info(reference: HubReference, revision: str | None, stream: Stream) -> Any:
    """Returns the Hub's listing of a repository, at the commit of any run that is resumed."""

    def info_at(revision: str | None) -> Any:
        timeout = huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        return retried(
            lambda: huggingface_hub.model_info(reference.repo, revision=revision, timeout=timeout)
        )

    key, info = reference.repo_at_revision, info_at(revision)
    if (earlier := stream.resumed_commits.get(key, info.sha)) != info.sha:
        # If that commit is gone, the journal refuses to go on with another one.
        with suppress(huggingface_hub.errors.RevisionNotFoundError):
            newest, info = info.sha, info_at(earlier)
            call_log().warnings.append(
                f"{key} has moved on to commit {newest[:7]}, but the interrupted run began at "
                f"{earlier[:7]}, and was finished from that"
            )
    stream.commits[key] = info.sha
    return info


def _from_cache(
    reference: HubReference, revision: str | None, failure: InputError
) -> tuple[Folder, str | None] | None:
    """Finds what an earlier download left, and warns that it may be stale or incomplete."""
    for name in (reference.path, *(f"{reference.path}/{n}".lstrip("/") for n in _FOLDER_MARKERS)):
        try:
            found = huggingface_hub.try_to_load_from_cache(reference.repo, name, revision=revision)
        except ValueError:  # not a name that the Hub allows
            return None
        if not isinstance(found, str):
            continue
        log, path = call_log(), Path(found)
        commit = log.hub_commits[reference.repo_at_revision] = path.parents[name.count("/")].name
        stale = "" if reference.revision == commit else "may be out of date, and "
        log.warnings.append(
            f"{reference.repo} was read from the local cache, at commit {commit[:7]}, because the "
            f"Hub did not give it ({cause_of(failure.__cause__ or failure)}); that copy {stale}has "
            "only the files that were downloaded before"
        )
        if name == reference.path:
            return LocalFolder(path.parent), path.name
        return LocalFolder(path.parent, f"{reference.repo}/{reference.path}".rstrip("/")), None
    return None


def is_contained(name: str) -> bool:
    """Returns whether a relative name stays inside its folder, on every platform."""
    return not re.search(r"^[/\\]|^\w:|\0|(^|[/\\])\.\.([/\\]|$)", name)


@contextmanager
def _as_input_error(label: str, kind: type[Exception] = Exception) -> Iterator[None]:
    """Raises the failures of the Hub client, and of its HTTP library, as `InputError`."""
    try:
        yield
    except LorafoldError:
        raise
    except kind as error:
        cause = cause_of(error)
        if may_pass(error):
            cause = f"{cause.rstrip('.')}; check the name and the connection, or try again later"
        raise InputError(
            f"{label} is not a local path, and cannot be fetched from the Hub: {cause}"
        ) from error
