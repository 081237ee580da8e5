"""Files and folders to read from, on this machine or elsewhere, and the text that they hold."""

from __future__ import annotations

import codecs
import errno
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from io import BufferedReader, BytesIO
from pathlib import Path
from typing import Any

from lorafold import limits
from lorafold.call_log import call_log, file_version
from lorafold.deferred import yaml
from lorafold.errors import InputError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)  # a full disk, or a used-up quota
_LFS_POINTER = b"version https://git-lfs"
# Of the files that loaders read, those that they decode as UTF-8. A `tokenizer.model` is binary,
# and a script is run only if it has one of the names that transformers gives a model's own code.
_DECODED_BY_LOADERS = re.compile(
    r"\.(json|jinja|txt|ya?ml)$"
    r"|(^|[/\\])(modeling|configuration|tokenization|(image_)?processing)_\w+\.py$",
    re.IGNORECASE,
)
_DECODED_BLOCK_BYTES = 2**16
_JSON_CONTAINERS = frozenset({dict, list})
# The small files of a tokenizer or processor, which people edit by hand and a merge only copies.
_TOKENIZER_SETTINGS = re.compile(
    r"(^|[/\\])((tokenizer|(pre)?processor)_config|special_tokens_map|added_tokens|chat_template)"
    r"\.json$"
)


class File(ABC):
    """An input file, which may lie on a disk, on the Hub or in memory."""

    label: str  # what messages call it
    path: Path | None  # where it lies on this machine, if it does
    is_skimmed = False  # it lies on the Hub, and the job fetches little more than its header
    is_streamed = False  # it is read by ranges from one commit on the Hub

    @abstractmethod
    def open(self) -> AbstractContextManager[BufferedReader]:
        """Opens a new binary stream, whose failures are raised as `InputError`."""

    @cached_property
    def size_bytes(self) -> int:
        """The size of the file."""
        with self.open() as stream:
            return stream.seek(0, os.SEEK_END)

    def read(self, size_bytes: int = -1) -> bytes:
        """Returns the file's first bytes, or by default all of them.

        A Git LFS pointer is refused.
        """
        with self.open() as stream:
            data = stream.read(size_bytes)
        if data.startswith(_LFS_POINTER):
            raise InputError(
                f"{self.label} is a Git LFS pointer, not the file itself; run `git lfs pull`"
            )
        return data

    def require_loadable(self) -> None:
        """Refuses a file that a model's loader needs and would fail on.

        That is a file that cannot be read, a Git LFS pointer, text in no Unicode encoding, or
        tokenizer settings that are not JSON. The text of a Hub file that is only skimmed is left
        unchecked, since all of it would have to be fetched.
        """
        self.read(len(_LFS_POINTER))
        if self.is_skimmed:
            return
        self.as_utf8()
        if _TOKENIZER_SETTINGS.search(self.label):
            parse_json_object(self.read_text(limits.HEADER_BYTES), self.label, allow_repeats=True)

    @property
    def is_lfs_pointer(self) -> bool:
        """Whether it is the stub that git leaves in place of a large file that was not pulled."""
        with self.open() as stream:
            return stream.read(len(_LFS_POINTER)) == _LFS_POINTER

    def read_within(self, limit_bytes: int) -> bytes:
        """Returns all of the file's bytes, and refuses a file that is larger than the limit."""
        limits.require_within(limit_bytes, self.size_bytes, self.label, "bytes")
        return self.read(self.size_bytes)

    def read_text(self, limit_bytes: int) -> str:
        """Returns the text of a file in UTF-8, UTF-16 or UTF-32, without a byte-order mark."""
        data = self.read_within(limit_bytes)
        with self._decoding():
            return data.decode(json.detect_encoding(data))

    def read_json(self) -> dict[str, Any]:
        """Returns the JSON object that the file holds, and refuses any other content."""
        return parse_json_object(self.read_text(limits.HEADER_BYTES), self.label)

    def as_utf8(self) -> File:
        """Returns a config, tokenizer file or template as loaders need it: in plain UTF-8.

        Text with a byte-order mark, or in UTF-16 or UTF-32, is converted in memory. Text in any
        other encoding is refused, since its bytes do not say which one it is. A file that is plain
        UTF-8 already, or whose name is not that of a text file, is returned itself.
        """
        if not _DECODED_BY_LOADERS.search(self.label) or self._is_plain_utf8:
            return self
        return MemoryFile(self.label, self.read_text(limits.HEADER_BYTES).encode())

    @cached_property
    def _is_plain_utf8(self) -> bool:
        """Whether it is UTF-8 with no byte-order mark. Bytes that break UTF-8 are refused."""
        if json.detect_encoding(self.read(32)) != "utf-8":
            return False
        with self.open() as stream, self._decoding():
            blocks = iter(partial(stream.read, _DECODED_BLOCK_BYTES), b"")
            for _ in codecs.iterdecode(blocks, "utf-8"):
                pass
        return True

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError as error:
            raise InputError(f"{self.label} is not Unicode text; save it as UTF-8") from error

    def read_yaml(self) -> dict[str, Any]:
        """Returns the YAML mapping that the file holds, and refuses tags that would run code."""
        try:
            nodes = yaml.compose(self.read_text(limits.CONFIG_BYTES), yaml.SafeLoader)
            limits.Budget(self.label).spend_on(nodes, lambda node: getattr(node, "value", node))
            parsed = nodes and yaml.SafeLoader("").construct_document(nodes)
        except InputError:
            raise
        except Exception as error:  # a tag's constructor raises what its type does
            cause = " ".join(str(error).split())
            raise InputError(
                f"{self.label} is not plain YAML: {cause}; correct the file"
            ) from error
        if not isinstance(parsed, dict):
            found = "but is empty" if parsed is None else f"not a {type(parsed).__name__}"
            raise InputError(
                f"{self.label} should hold a mapping, {found}; check that it is the right file"
            )
        return parsed


class Folder(ABC):
    """An input folder, which may lie on a disk or on the Hub."""

    label: str

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """The files at any depth, as sorted relative paths with forward slashes."""

    @abstractmethod
    def find(self, name: str) -> File | None:
        """Returns the file of that relative name, if there is one."""

    def top_names(self) -> list[str]:
        """Returns the names at its top level, without a walk through its subfolders."""
        return [name for name in self.names if "/" not in name]

    def find_config(self, name: str) -> File | None:
        """Returns a config file as `find` does, but refuses one whose name differs only in case.

        Loaders on Linux do not find `config.JSON`, and to go on without it would change the result.
        """
        if file := self.find(name):
            return file
        if other := next((own for own in self.top_names() if own.lower() == name), None):
            raise InputError(
                f"{self.label} has {other}, but loaders look for {name} in small letters; "
                "rename the file"
            )
        return None


class SubFolder(Folder):
    """A folder inside another one, such as a component of a pipeline."""

    def __init__(self, parent: Folder, name: str) -> None:
        self._parent, self._prefix = parent, f"{name}/"
        self.label = f"{parent.label}/{name}"

    @cached_property
    def names(self) -> list[str]:
        inside = (name for name in self._parent.names if name.startswith(self._prefix))
        return [name.removeprefix(self._prefix) for name in inside]

    def find(self, name: str) -> File | None:
        return self._parent.find(self._prefix + name)


class LocalFile(File):
    """A file on this machine.

    If it changes after it was first opened, the call ends in an error. Pass `is_watched=False` for
    a file that may change.
    """

    def __init__(self, path: Path, label: str | None = None, is_watched: bool = True) -> None:
        self.path: Path = path
        self.label = label or str(path)
        self._log = call_log() if is_watched else None  # other threads open it too

    def __reduce__(self) -> tuple[type[LocalFile], tuple[Path, str]]:
        """Pickles it by its absolute path, since another node has another working folder."""
        return LocalFile, (self.path.absolute(), self.label)

    @contextmanager
    def open(self) -> Iterator[BufferedReader]:
        if self._log:
            self._log.watch(self.path, self.label, partial(file_version, self.path))
        try:
            with self.path.open("rb") as stream:
                yield stream
        except OSError as error:
            refuse_broken_link(self.path)
            remedy = "; check its permissions" if isinstance(error, PermissionError) else ""
            cause = error.strerror or error
            raise InputError(f"cannot read {self.label}: {cause}{remedy}") from error


class MemoryFile(File):
    """Bytes in memory that are read like a file."""

    def __init__(self, label: str, data: bytes) -> None:
        self.label, self.path, self._data = label, None, data

    def open(self) -> BufferedReader:
        return BufferedReader(BytesIO(self._data))


class LocalFolder(Folder):
    """A folder on this machine. Its listing follows links and skips hidden subfolders."""

    def __init__(self, path: Path, label: str | None = None) -> None:
        self.path = path
        self.label = label or str(path)

    @cached_property
    def names(self) -> list[str]:
        names = []
        for parent, folders, files in os.walk(self.path, followlinks=True):
            here = Path(parent)
            folders[:] = [
                name
                for name in folders
                if not name.startswith(".") and not _leads_back(here / name, self.path)
            ]
            names += [(here / name).relative_to(self.path).as_posix() for name in files]
        return sorted(names)

    def find(self, name: str) -> File | None:
        path = self.path / name
        is_there = os.path.isfile(path) or os.path.islink(path)
        return LocalFile(path) if is_there else None

    def top_names(self) -> list[str]:
        return next((files for _, _, files in os.walk(self.path)), [])


def refuse_broken_link(path: Path) -> None:
    """Refuses a path that is, or lies behind, a symbolic link whose target does not exist."""
    for place in (path, *path.parents):
        if os.path.islink(place) and not os.path.exists(place):
            raise InputError(
                f"{place} is a link that leads to no file or folder (it points to "
                f"{place.readlink()}); restore that, or replace the link with a real copy"
            )


def real_path(path: Path) -> Path:
    """Returns a path with its links followed.

    Unlike `Path.resolve`, it raises nothing for a link that leads to itself.
    """
    return Path(os.path.realpath(path))


def _leads_back(link: Path, root: Path) -> bool:
    """Returns whether following a linked folder would walk in a circle."""
    if not link.is_symlink():
        return False
    above = (root / parent for parent in link.relative_to(root).parents)
    return any(real_path(folder).is_relative_to(real_path(link)) for folder in above)


def parse_json_object(text: str | bytes, label: str, allow_repeats: bool = False) -> dict[str, Any]:
    """Returns the JSON object in a text, and refuses other values or one beyond the limits.

    A key that is given twice with different values is refused too, unless `allow_repeats` lets the
    last one win. `label` is what messages call the text.
    """

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(entries := dict(pairs)) < len(pairs):
            for key, value in pairs:
                if entries[key] is not value and entries[key] != value:
                    raise InputError(
                        f"{label} gives {key!r} twice, with different values; delete the wrong one"
                    )
        return entries

    commas = text.count(",") if isinstance(text, str) else text.count(b",")
    limits.require_within(limits.JSON_VALUES, commas, label, "values")
    try:
        parsed = json.loads(text, object_pairs_hook=None if allow_repeats else without_repeats)
    except (ValueError, RecursionError) as error:
        cause = error if text.strip() else "it is empty"
        raise InputError(
            f"{label} is not valid JSON: {cause}; correct it, or download it again"
        ) from error
    if not isinstance(parsed, dict):
        raise InputError(
            f"{label} should hold a JSON object, not a {type(parsed).__name__}; check that it is "
            "the right file"
        )
    level: list[Any] = [parsed]
    for _ in range(limits.NESTING - 1):
        groups = [own.values() if type(own) is dict else own for own in level]
        if not (level := [v for group in groups for v in group if type(v) in _JSON_CONTAINERS]):
            return parsed
    raise limits.exceeded(limits.NESTING, label, "levels of nesting")


def json_bytes(content: object) -> bytes:
    """Returns a value as the bytes of an indented JSON file."""
    return (json.dumps(content, indent=2) + "\n").encode()
