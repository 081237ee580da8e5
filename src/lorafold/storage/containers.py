"""The file formats that hold tensors, which the code calls containers.

An input's format is told from its first bytes, and an output's from the ending of its name.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath

from lorafold.call_log import call_log, file_version
from lorafold.errors import InputError
from lorafold.storage import gguf, safetensors
from lorafold.storage.archives import reading, writing
from lorafold.storage.files import File
from lorafold.storage.shards import Contents, FilePlan, Shard


@dataclass(frozen=True, kw_only=True)
class Container:
    """A file format for tensors, with the functions that recognise, read and lay out its files."""

    name: str
    endings: tuple[str, ...]  # the usual one comes first
    recognises: Callable[[bytes], bool]  # is given a file's first bytes
    read: Callable[[File, str], Shard]  # is given a file and its name, and reads only the header
    plan: Callable[[Contents], FilePlan]


SAFETENSORS = Container(
    name="safetensors",
    endings=(".safetensors", ".sft"),
    recognises=safetensors.recognises,
    read=safetensors.read,
    plan=safetensors.plan,
)
ARCHIVE = Container(
    name="torch archive",
    endings=(".pth", ".pt", ".bin", ".ckpt"),
    recognises=reading.recognises,
    read=reading.read,
    plan=writing.plan,
)
GGUF = Container(
    name="GGUF",
    endings=(".gguf",),
    recognises=gguf.recognises,
    read=gguf.read,
    plan=gguf.plan,
)
CONTAINERS = (GGUF, SAFETENSORS, ARCHIVE)


def container_for(name: str | PurePath) -> Container | None:
    """Returns the format that a file name's ending stands for, if any."""
    ending = PurePath(name).suffix.lower()
    return next((container for container in CONTAINERS if ending in container.endings), None)


def container_of(shard: Shard) -> Container:
    """Returns the format that a shard was read from, which for tensors in memory is safetensors."""
    if shard.header is not None:
        return GGUF
    return SAFETENSORS if shard.envelope is None else ARCHIVE


def read_shard(file: File, name: str) -> Shard:
    """Reads the header of a weights file in any format. `name` is the file's name in its folder.

    A call that opens a file again, as for the recipe of its result, gets the same shard.
    """
    if not file.path:
        return _read_shard(file, name)
    headers, key = call_log().headers, (file.path, file.label, name, file_version(file.path))
    shard: Shard = headers.get(key) or headers.setdefault(key, _read_shard(file, name))
    return shard


def _read_shard(file: File, name: str) -> Shard:
    head = file.read(64)
    for container in CONTAINERS:
        if container.recognises(head):
            return container.read(file, name)
    content = f"it starts with {head[:16]!r}" if head else "it is empty"
    raise InputError(
        f"{file.label} is neither safetensors, GGUF nor a torch archive ({content}); "
        "download or save it again"
    )
