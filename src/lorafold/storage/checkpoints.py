"""A model's files, divided into those that hold the weights and those that only go with them."""

from __future__ import annotations

import re
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from lorafold.storage.containers import ARCHIVE, container_for, container_of
from lorafold.storage.files import File, Folder, LocalFile, LocalFolder
from lorafold.storage.shards import Shard
from lorafold.storage.sources import Location
from lorafold.storage.tensors import LazyTensor

INDEX_ENDING = ".index.json"
# The usual weights files, in the order in which loaders prefer them. Each may instead be split into
# shards, which an index with its name and `INDEX_ENDING` lists.
WEIGHTS_NAMES = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.bin",
    "lit_model.pth",
)
_ANY_WEIGHTS = re.compile(
    r"\.(safetensors|sft|bin|pth?|ckpt|onnx(.data)?|gguf|h5|msgpack|ot|tflite|npz|nemo|keras|pb"
    r"|mlmodel|lora)(\.index(\.\w+)?\.json)?$",
    re.IGNORECASE,
)
# Subfolders whose weights are further parts of the model, such as 2_Dense, not copies of it.
_PART_FOLDER = re.compile(r"\d+_|.*tokenizer")
_READ_BY_LOADERS = re.compile(
    r"(^|/)((vocab|merges)\.txt|(vocab|modules|model_index)\.json"
    r"|[^/]*(config|token|template|hyperparameters)[^/]*\.(json|ya?ml))$"
    r"|\.(jinja|model|tiktoken|py)$"
)


def is_weights_file(name: str) -> bool:
    """Returns whether a name is that of weights or their index, in any framework's format."""
    return bool(_ANY_WEIGHTS.search(name))


def is_model_file(name: str) -> bool:
    """Returns whether a loader may read a file of that name, unlike a README, licence or log."""
    return is_weights_file(name) or bool(_READ_BY_LOADERS.search(name))


def side_file(folder: Folder, name: str) -> File | None:
    """Returns a file that is to be copied along with the weights, or None if it is not there.

    Unless loaders read it, it may change during the call without an error, as a training log does.
    """
    file = folder.find(name)
    if isinstance(file, LocalFile) and not is_model_file(name):
        return LocalFile(file.path, is_watched=False)
    return file


@dataclass(frozen=True)
class Checkpoint:
    """The weights files of one model or adapter, of which only the headers have been read."""

    label: str  # what messages call it
    shards: tuple[Shard, ...]
    _: KW_ONLY
    location: Location | None = None  # None for tensors that lie in memory
    index_name: str | None = None  # the file that lists the shards, if there is one
    index_metadata: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def tensors(self) -> dict[str, LazyTensor]:
        """The tensors of all shards, by name."""
        return {name: tensor for shard in self.shards for name, tensor in shard.tensors.items()}

    @cached_property
    def metadata(self) -> dict[str, str]:
        """The safetensors metadata of all shards, where a later shard's value wins."""
        return {key: value for shard in self.shards for key, value in shard.metadata.items()}

    @property
    def size_bytes(self) -> int:
        """The size of all shards together."""
        return sum(shard.size_bytes for shard in self.shards)

    @property
    def is_folder(self) -> bool:
        """Whether it is a folder (or a shard index in one), so that the other files are its own."""
        return self.location is not None and self.location.name is None

    @property
    def paths(self) -> list[Path]:
        """Its local files and folder, which an output must never replace."""
        paths = [shard.file.path for shard in self.shards if shard.file and shard.file.path]
        if self.location and self.is_folder and isinstance(self.location.folder, LocalFolder):
            paths.append(self.location.folder.path)
        return paths

    @property
    def is_gguf(self) -> bool:
        """Whether its files are GGUF."""
        return self.shards[0].header is not None

    def gguf_field(self, key: str) -> Any:
        """Returns a value of the GGUF header, or None if it is absent or a long array."""
        entry = (self.shards[0].header or {}).get(key)
        return entry.value if entry else None

    def beside(self, name: str) -> File | None:
        """Returns the file of that name in the checkpoint's folder, if there is one."""
        return self.location.folder.find(name) if self.location else None

    def config_beside(self, name: str) -> File | None:
        """Returns a config file as `beside` does, but refuses one whose name is in another case."""
        return self.location.folder.find_config(name) if self.location else None

    def side_files(self) -> tuple[dict[str, File], list[str]]:
        """Returns the folder's other files to copy, and the top-level names to leave out.

        Left out are `adapter_config.json` and whatever holds another copy of the weights, which
        would be stale beside changed ones. Both results are empty unless the checkpoint is a
        folder.
        """
        if not self.location or not self.is_folder:
            return {}, []
        own = {shard.name for shard in self.shards} | {self.index_name}
        names = [name for name in self.location.folder.names if name not in own]
        top_levels = {name: name.partition("/")[0] for name in names}
        stale = {
            top
            for name, top in top_levels.items()
            if name == "adapter_config.json"  # with it, a loader would apply an adapter again
            or (_ANY_WEIGHTS.search(name) and not (top != name and _PART_FOLDER.match(top)))
        }
        folder = self.location.folder
        kept = {
            name: side_file(folder, name) for name, top in top_levels.items() if top not in stale
        }
        return {name: file for name, file in kept.items() if file}, sorted(stale)

    def left_out(self, output: Path | None) -> list[str]:
        """Returns the names of the archive entries and files that an output made from it lacks.

        These depend on the `output`: only a torch archive keeps plain values such as `epoch`, and
        the folder's stale files are named only if the output is a folder too.
        """
        names = [name for shard in self.shards for name in shard.left_out]
        if output:
            container = container_for(output)
            if (container or container_of(self.shards[0])) is not ARCHIVE:
                names += [name for s in self.shards if s.envelope for name in s.envelope.kept]
            if not container:
                names += self.side_files()[1]
        return list(dict.fromkeys(names))
