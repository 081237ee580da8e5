"""Finds a checkpoint's weights files, by name, by index or by number, and reads their headers."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePosixPath

from lorafold import limits
from lorafold.errors import InputError
from lorafold.storage.archives.checksums import require_undamaged
from lorafold.storage.checkpoints import INDEX_ENDING, WEIGHTS_NAMES, Checkpoint
from lorafold.storage.containers import ARCHIVE, container_for, read_shard
from lorafold.storage.files import File, Folder
from lorafold.storage.gguf import SPLIT
from lorafold.storage.hub import HubAccess, is_contained
from lorafold.storage.sources import (
    IN_MEMORY,
    Location,
    Source,
    locate,
    location_in_memory,
    shard_in_memory,
)
from lorafold.wording import some

_ANY_INDEX = re.compile(r"\.index(\.\w+)?\.json$", re.IGNORECASE)  # also `.index.fp16.json`


def open_checkpoint(
    source: Source, access: HubAccess, names: tuple[str, ...] = WEIGHTS_NAMES
) -> Checkpoint:
    """Opens a file, folder, Hub reference or state dict, and reads and checks every header.

    In a folder, `names` are the weights files to look for first.
    """
    if isinstance(source, Mapping):
        location = location_in_memory(source)
        label = location.label if location else IN_MEMORY
        return Checkpoint(label, (shard_in_memory(source),), location=location)
    return read_checkpoint(locate(source, access), names, access)


def read_checkpoint(location: Location, names: tuple[str, ...], access: HubAccess) -> Checkpoint:
    """Opens the checkpoint at a location, as `open_checkpoint` does.

    If the job will read the values (`access.download`), those of a torch archive are checked
    against its checksums, which reads the whole file.
    """
    checkpoint = _read_headers(location, names)
    if access.download:
        require_undamaged(checkpoint.shards, access.progress)
    return checkpoint


def _read_headers(location: Location, names: tuple[str, ...]) -> Checkpoint:
    name = location.name or _weights_name(location.folder, names)
    file = replace(location, name=name).file
    if _ANY_INDEX.search(name):
        return _read_sharded(replace(location, name=None), name, file)
    shard = read_shard(file, name)
    if shard.header and (count := shard.header.get("split.count")) and count.value not in (0, 1):
        return _read_split(location, name, count.value)
    if not shard.tensors:
        raise InputError(f"{file.label} holds no tensors; save it again, or name another file")
    return Checkpoint(location.label, (shard,), location=location)


def _read_split(location: Location, name: str, count: object) -> Checkpoint:
    """Opens all the numbered parts of a split GGUF model, given the name of any one of them."""
    if not (found := SPLIT.search(name)) or int(found[1]) != count:
        raise InputError(
            f"{location.label} is one of {count} files of a split GGUF model, but no longer named "
            "as such; give the parts their original names, which end like -00001-of-00002.gguf"
        )
    names = [SPLIT.sub(f"-{n:05}-of-{found[1]}", name) for n in range(1, int(found[1]) + 1)]
    if missing := [part for part in names if not location.folder.find(part)]:
        raise InputError(
            f"{location.label} lacks its other parts, {some(missing)}; put them in the same folder"
        )
    shards = tuple(read_shard(replace(location, name=part).file, part) for part in names)
    checkpoint = Checkpoint(location.label, shards, location=location)
    if checkpoint.gguf_field("split.tensors.count") not in (None, len(checkpoint.tensors)):
        raise InputError(
            f"{location.label}: its parts come from different saves; download or split the model "
            "again"
        )
    return checkpoint


def _weights_name(folder: Folder, preferred: tuple[str, ...]) -> str:
    """Returns the name of a folder's weights file or shard index, and refuses to guess it."""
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
        example = shlex.quote(f"{folder.label}/{files[0]}")
        raise InputError(
            f"{folder.label} has several weights files ({some(files)}); name one, such as "
            f"{example}. To work on a whole folder of adapters, run inspect, "
            "resize or convert with --each"
        )
    deeper = [name for name in folder.names if PurePosixPath(name).name in preferred]
    hint = "; name the folder that holds the weights, or the file itself"
    if deeper:
        hint = f"; did you mean {folder.label}/{PurePosixPath(deeper[0]).parent}?"
    raise InputError(f"{folder.label} has no weights file, such as {preferred[0]}{hint}")


def _read_sharded(location: Location, index_name: str, index_file: File) -> Checkpoint:
    """Opens the shards that an index lists, and checks that they hold each tensor once."""
    index = index_file.read_json()
    weight_map = index.get("weight_map")
    if (
        not weight_map
        or not isinstance(weight_map, dict)
        or not all(isinstance(n, str) for n in weight_map.values())
    ):
        raise InputError(
            f"{index_file.label} has no weight_map from tensors to files; download it again"
        )
    limits.require_within(limits.TENSORS, len(weight_map), index_file.label, "tensors")
    files = {}
    for name in sorted(set(weight_map.values())):
        if not is_contained(name):
            raise InputError(
                f"{index_file.label} names {name!r}, which is outside its folder; correct the "
                "name, and keep the shards beside the index"
            )
        if not (file := location.folder.find(name)):
            raise InputError(f"{location.label} lacks the shard {name}; download it again")
        files[PurePosixPath(name).as_posix()] = file  # `./a` and `a` are one shard
    shards = tuple(read_shard(file, name) for name, file in files.items())

    shard_of: dict[str, str] = {}
    for shard in shards:
        for key in shard.tensors:
            if shard_of.setdefault(key, shard.name) != shard.name:
                raise InputError(
                    f"{location.label}: {key} is in {shard_of[key]} and in {shard.name}; its "
                    "shards may come from different saves, so download it again"
                )
    if missing := [key for key in weight_map if key not in shard_of]:
        raise InputError(
            f"{index_file.label} lists {some(missing)}, which no shard holds; the files come from "
            "different saves, so download or save the model again"
        )
    metadata = index.get("metadata")
    return Checkpoint(
        location.label,
        shards,
        location=location,
        index_name=index_name,
        index_metadata=metadata if isinstance(metadata, dict) else {},
    )
