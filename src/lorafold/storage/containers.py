"""The kinds of file that hold tensors. Inputs are told apart by content, outputs by ending."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath

from lorafold.errors import InputError
from lorafold.storage import gguf, safetensors
from lorafold.storage.archives import reading, writing
from lorafold.storage.files import File
from lorafold.storage.shards import Contents, FilePlan, Shard


@dataclass(frozen=True)
class Container:
    name: str
    endings: tuple[str, ...]
    recognises: Callable[[bytes], bool]
    read: Callable[[File, str], Shard]
    plan: Callable[[Contents], FilePlan]


SAFETENSORS = Container(
    "safetensors",
    (".safetensors", ".sft"),
    safetensors.recognises,
    safetensors.read,
    safetensors.plan,
)
ARCHIVE = Container(
    "torch archive",
    (".pth", ".pt", ".bin", ".ckpt"),
    reading.recognises,
    reading.read,
    writing.plan,
)
GGUF = Container("GGUF", (".gguf",), gguf.recognises, gguf.read, gguf.plan)
CONTAINERS = (GGUF, SAFETENSORS, ARCHIVE)


def container_for(name: str | PurePath) -> Container | None:
    ending = PurePath(name).suffix.lower()
    return next((container for container in CONTAINERS if ending in container.endings), None)


def container_of(shard: Shard) -> Container:
    if shard.header is not None:
        return GGUF
    return SAFETENSORS if shard.envelope is None else ARCHIVE


def read_shard(file: File, name: str) -> Shard:
    head = file.read(64)
    for container in CONTAINERS:
        if container.recognises(head):
            return container.read(file, name)
    content = f"it starts with {head[:16]!r}" if head else "it is empty"
    raise InputError(
        f"{file.label} is neither safetensors, GGUF nor a torch archive ({content}); "
        "download or save it again"
    )
