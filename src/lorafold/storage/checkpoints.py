"""A model's files: which of them hold the weights, and which merely go with them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from lorafold.errors import InputError
from lorafold.storage.containers import ARCHIVE, container_for, container_of, read_shard
from lorafold.storage.files import File, Folder, LocalFolder
from lorafold.storage.gguf import SPLIT
from lorafold.storage.hub import Access, is_contained
from lorafold.storage.shards import Shard
from lorafold.storage.sources import IN_MEMORY, Location, Source, locate, shard_in_memory
from lorafold.storage.tensors import Stored
from lorafold.wording import some

INDEX_ENDING = ".index.json"
_ANY_INDEX = re.compile(r"\.index(\.\w+)?\.json$")  # a variant, such as fp16, comes before .json
# In the order in which loaders prefer them; each may also be sharded behind an index.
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
_DESCRIBING = re.compile(
    r"(^|/)(\.[^/]*|README\.md|LICENSE\S*|(vocab|merges)\.txt|(vocab|modules|model_index)\.json"
    r"|[^/]*(config|token|template|hyperparameters)[^/]*\.(json|ya?ml))$|\.(jinja|model)$"
)


def is_weights_file(name: str) -> bool:
    return bool(_ANY_WEIGHTS.search(name))


def is_model_file(name: str) -> bool:
    return is_weights_file(name) or bool(_DESCRIBING.search(name))


@dataclass(frozen=True)
class Checkpoint:
    label: str
    shards: tuple[Shard, ...]
    location: Location | None = None
    index_name: str | None = None
    index_metadata: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        return {name: tensor for shard in self.shards for name, tensor in shard.tensors.items()}

    @cached_property
    def metadata(self) -> dict[str, str]:
        return {key: value for shard in self.shards for key, value in shard.metadata.items()}

    @property
    def size_bytes(self) -> int:
        return sum(shard.size_bytes for shard in self.shards)

    @property
    def is_folder(self) -> bool:
        return self.location is not None and self.location.name is None

    @property
    def paths(self) -> list[Path]:
        """What an output must never replace."""
        paths = [shard.file.path for shard in self.shards if shard.file and shard.file.path]
        if self.location and self.is_folder and isinstance(self.location.folder, LocalFolder):
            paths.append(self.location.folder.path)
        return paths

    @property
    def is_gguf(self) -> bool:
        return self.shards[0].header is not None

    def noted(self, key: str) -> Any:
        """A value in a GGUF header."""
        entry = (self.shards[0].header or {}).get(key)
        return entry.value if entry else None

    def beside(self, name: str) -> File | None:
        """The file of that name in the checkpoint's folder."""
        return self.location.folder.find(name) if self.location else None

    def side_files(self) -> tuple[dict[str, File], list[str]]:
        """The files that go with the weights, and the names of stale copies of the weights."""
        if not self.location or not self.is_folder:
            return {}, []
        own = {shard.name for shard in self.shards} | {self.index_name}
        names = [name for name in self.location.folder.names if name not in own]
        tops = {name: name.partition("/")[0] for name in names}
        stale = {
            top
            for name, top in tops.items()
            if name == "adapter_config.json"  # with it, a loader would apply an adapter again
            or (_ANY_WEIGHTS.search(name) and not (top != name and _PART_FOLDER.match(top)))
        }
        kept = {name: self.beside(name) for name, top in tops.items() if top not in stale}
        return {name: file for name, file in kept.items() if file}, sorted(stale)

    def left_out(self, output: Path | None) -> list[str]:
        """The archive entries and files that an output which mirrors it does not get."""
        names = [name for shard in self.shards for name in shard.left_out]
        if output:
            container = container_for(output)
            if (container or container_of(self.shards[0])) is not ARCHIVE:
                names += [name for s in self.shards if s.envelope for name in s.envelope.kept]
            if not container:
                names += self.side_files()[1]
        return list(dict.fromkeys(names))


def open_checkpoint(
    source: Source, access: Access, names: tuple[str, ...] = WEIGHTS_NAMES
) -> Checkpoint:
    """Reads and checks every header. In a folder, `names` are the weights files to prefer."""
    if isinstance(source, Mapping):
        return Checkpoint(IN_MEMORY, (shard_in_memory(source),))
    return read_checkpoint(locate(source, access), names)


def read_checkpoint(location: Location, names: tuple[str, ...]) -> Checkpoint:
    name = location.name or _weights_name(location.folder, names)
    file = replace(location, name=name).file
    if _ANY_INDEX.search(name):
        return _read_sharded(replace(location, name=None), name, file)
    shard = read_shard(file, name)
    if shard.header and (count := shard.header.get("split.count")) and count.value not in (0, 1):
        return _read_split(location, name, count.value)
    if not shard.tensors:
        raise InputError(f"{file.label} holds no tensors")
    return Checkpoint(location.label, (shard,), location)


def _read_split(location: Location, name: str, count: object) -> Checkpoint:
    """From any of its files."""
    if not (found := SPLIT.search(name)) or int(found[1]) != count:
        raise InputError(f"{location.label} is one of {count} files, but no longer named as such")
    names = [SPLIT.sub(f"-{n:05}-of-{found[1]}", name) for n in range(1, int(found[1]) + 1)]
    if missing := [own for own in names if not location.folder.find(own)]:
        raise InputError(f"{location.label} lacks its other parts, {some(missing)}")
    shards = tuple(read_shard(replace(location, name=own).file, own) for own in names)
    checkpoint = Checkpoint(location.label, shards, location)
    if checkpoint.noted("split.tensors.count") not in (None, len(checkpoint.tensors)):
        raise InputError(f"{location.label}: its parts come from different saves")
    return checkpoint


def _weights_name(folder: Folder, preferred: tuple[str, ...]) -> str:
    for name in preferred:
        for candidate in (name, name + INDEX_ENDING):
            if folder.find(candidate):
                return candidate
    top = [name for name in folder.names if "/" not in name and not name.startswith(".")]
    indexes = [name for name in top if _ANY_INDEX.search(name)]
    files = [name for name in top if container_for(name) and name != "training_args.bin"]
    if len({PurePosixPath(name).stem for name in files}) == 1:  # one variant in two containers
        files = [name for name in files if container_for(name) is not ARCHIVE] or files
    if len({SPLIT.sub("", name) for name in files}) == 1 and SPLIT.search(files[0]):
        return files[0]
    if len(indexes) == 1:
        return indexes[0]
    if any(re.search(r"-\d+-of-\d+", name) for name in files):
        raise InputError(
            f"{folder.label} has shards ({some(files)}) but no {INDEX_ENDING} file that lists "
            "them; download it again"
        )
    if len(files) == 1:
        return files[0]
    if files:
        raise InputError(f"{folder.label} has several weights files ({some(files)}); name one")
    deeper = [name for name in folder.names if PurePosixPath(name).name in preferred]
    hint = f"; did you mean {folder.label}/{PurePosixPath(deeper[0]).parent}?" if deeper else ""
    raise InputError(f"{folder.label} has no weights file, such as {preferred[0]}{hint}")


def _read_sharded(location: Location, index_name: str, index_file: File) -> Checkpoint:
    index = index_file.read_json()
    homes = index.get("weight_map")
    if (
        not homes
        or not isinstance(homes, dict)
        or not all(isinstance(n, str) for n in homes.values())
    ):
        raise InputError(f"{index_file.label} has no weight_map from tensors to files")
    files = {}
    for name in sorted(set(homes.values())):
        if not is_contained(name):
            raise InputError(f"{index_file.label} names {name!r}, which is outside its folder")
        if not (file := location.folder.find(name)):
            raise InputError(f"{location.label} lacks the shard {name}; download it again")
        files[name] = file
    shards = tuple(read_shard(file, name) for name, file in files.items())

    found: dict[str, str] = {}
    for shard in shards:
        for key in shard.tensors:
            if found.setdefault(key, shard.name) != shard.name:
                raise InputError(f"{location.label}: {key} is in {found[key]} and in {shard.name}")
    if missing := [key for key in homes if key not in found]:
        raise InputError(
            f"{index_file.label} lists {some(missing)}, which no shard holds; "
            "the files come from different saves"
        )
    metadata = index.get("metadata")
    return Checkpoint(
        location.label, shards, location, index_name, metadata if isinstance(metadata, dict) else {}
    )
