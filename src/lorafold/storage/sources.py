"""Turns what a user names (a path, a Hub reference, a state dict) into something to read."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from lorafold.call_log import call_log
from lorafold.deferred import torch
from lorafold.errors import InputError, UsageError
from lorafold.storage import hub
from lorafold.storage.containers import container_for
from lorafold.storage.dtypes import DTYPES
from lorafold.storage.files import File, Folder, LocalFolder, MemoryFile, refuse_broken_link
from lorafold.storage.shards import Shard
from lorafold.storage.tensors import LazyTensor, MemoryTensor

Source: TypeAlias = "str | os.PathLike[str] | Mapping[str, torch.Tensor]"

IN_MEMORY = "the state dict"  # what messages call tensors that a caller passed
# The characters that no path can hold. Python uses the other surrogates for undecodable bytes.
_ILLEGAL_IN_PATHS = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")


@dataclass(frozen=True)
class Location:
    """A folder, or one file in it, that a user named. `label` is what messages call it."""

    label: str
    folder: Folder
    name: str | None  # of the file, or None if the folder itself is meant

    @property
    def file(self) -> File:
        """The file that it names. A folder or a missing file is refused."""
        if self.name is None or not (file := self.folder.find(self.name)):
            raise InputError(f"{self.label} is not a file; name the file itself, not its folder")
        return file


def locate(source: str | os.PathLike[str], access: hub.HubAccess) -> Location:
    """Returns the location of a path or a Hub reference, and refuses one that does not exist.

    A local path wins over a Hub reference of the same spelling.
    """
    if not isinstance(source, str | os.PathLike):
        hint = "; pass its .state_dict()" if hasattr(source, "state_dict") else ""
        raise UsageError(
            f"expected a path, a Hub reference or a dict, not a {type(source).__name__}{hint}"
        )
    text = os.fspath(source)
    path = local_path(text)
    if text and os.path.isdir(path):
        return Location(text, LocalFolder(path), None)
    if os.path.isfile(path):
        return Location(text, LocalFolder(path.parent), path.name)
    refuse_broken_link(path)
    reference = hub.HubReference.parse(text) if isinstance(source, str) else None
    if reference is None or container_for(reference.repo) or os.path.isdir(reference.repo):
        remedy = _similar_path(path) or "check the path"
        raise InputError(f"{text or 'an empty path'}: no such file or folder; {remedy}")
    try:
        return Location(text, *hub.locate(reference, access))
    except InputError as error:
        if question := _similar_path(path):  # a mistyped path also has the form of a Hub name
            raise InputError(f"{error} ({question})") from error.__cause__
        raise


def _similar_path(path: Path) -> str | None:
    """Asks whether a missing path is a misspelling of one that exists, if there is such a one."""
    try:
        names = get_close_matches(path.name, [own.name for own in path.parent.iterdir()], 1, 0.8)
    except OSError:
        return None
    return f"did you mean {path.parent / names[0]}?" if names and names != [path.name] else None


def local_path(text: str) -> Path:
    """Returns a text as a path with `~` expanded, and refuses characters that no path can have."""
    if _ILLEGAL_IN_PATHS.search(text):
        raise UsageError(f"{text[:200]!r} cannot be the name of a file")
    return Path(os.path.expanduser(text))


class SavedInMemory(dict[str, "torch.Tensor"]):
    """A state dict with the small files that would lie beside it, had it been saved."""

    def __init__(
        self, label: str, tensors: Mapping[str, torch.Tensor], files: Mapping[str, bytes]
    ) -> None:
        super().__init__(tensors)
        self.label, self.files = label, files


class _MemoryFolder(Folder):
    """The folder that a `SavedInMemory` stands for."""

    def __init__(self, saved: SavedInMemory) -> None:
        self.label, self._files = saved.label, saved.files

    @cached_property
    def names(self) -> list[str]:
        return sorted(self._files)

    def find(self, name: str) -> File | None:
        content = self._files.get(name)
        return None if content is None else MemoryFile(f"{self.label}'s {name}", content)


def location_in_memory(state: Mapping[str, torch.Tensor]) -> Location | None:
    """Returns the folder of files that go with a state dict, or None for a bare one."""
    if not isinstance(state, SavedInMemory):
        return None
    return Location(state.label, _MemoryFolder(state), None)


def shard_in_memory(state: Mapping[str, torch.Tensor]) -> Shard:
    """Wraps a caller's state dict, whose tensors must not change until the call ends."""
    tensors = {key: in_memory(key, value) for key, value in state.items()}
    # Torch counts the changes of every tensor, except of those made in inference mode.
    versioned = [value for value in state.values() if not value.is_inference()]
    call_log().watch(object(), IN_MEMORY, lambda: [value._version for value in versioned])
    return Shard("model.safetensors", tensors)


def in_memory(name: str, tensor: torch.Tensor, origin: str = IN_MEMORY) -> LazyTensor:
    """Wraps a dense torch tensor as a `LazyTensor` without a copy, and refuses anything else."""
    if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
        raise InputError(f"{origin} must map names to tensors, which its entry {name!r} does not")
    dtype = DTYPES.get(str(tensor.dtype).removeprefix("torch."))
    is_wrapper = hasattr(tensor, "__tensor_flatten__")  # as quantised and sharded tensors are
    if dtype is None or is_wrapper or tensor.is_meta or tensor.layout != torch.strided:
        raise InputError(
            f"{origin}: {name} is not a dense tensor with values of a known type; pass plain "
            "tensors, and not quantised, sharded or meta ones"
        )
    return MemoryTensor(
        dtype,
        tuple(tensor.shape),
        name,
        origin,
        tensor=tensor.detach().resolve_conj().resolve_neg(),
    )
