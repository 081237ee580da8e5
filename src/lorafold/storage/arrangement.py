"""Which files an output consists of, and which tensors each of them holds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePath, PurePosixPath

from lorafold.errors import UnsupportedError
from lorafold.storage import hashes
from lorafold.storage.checkpoints import INDEX_ENDING, Checkpoint
from lorafold.storage.containers import ARCHIVE, GGUF, Container, container_for, container_of
from lorafold.storage.dtypes import GgmlType
from lorafold.storage.files import File, json_bytes
from lorafold.storage.shards import Contents, FilePlan, Shard, View
from lorafold.storage.tensors import FileTensor, LazyTensor, TensorSpec

_HEADER_BYTES_PER_TENSOR = 128  # beyond its name; generous for either container


@dataclass(frozen=True)
class OutputLayout:
    """Files by their relative names. An output that is one file has the name `""`."""

    plans: dict[str, FilePlan]
    texts: dict[str, bytes] = field(default_factory=dict)
    copies: dict[str, File] = field(default_factory=dict)
    storages: dict[str, LazyTensor] = field(default_factory=dict)  # that several tensors view

    @property
    def size_bytes(self) -> int:
        return (
            sum(plan.size_bytes for plan in self.plans.values())
            + sum(map(len, self.texts.values()))
            + sum(file.size_bytes for file in self.copies.values())
        )


@dataclass(frozen=True)
class OutputTensors:
    """What is to be stored."""

    specs: Mapping[str, TensorSpec]
    unchanged: Collection[str] = ()  # those that are the input's own, byte for byte
    identities: Mapping[str, Hashable] = field(default_factory=dict)  # equal for aliases
    metadata: Mapping[str, str] | None = None  # by default the input's, without its hashes


def arrange(
    source: Checkpoint, tensors: OutputTensors, output: PurePath, max_shard_bytes: int | None = None
) -> OutputLayout:
    """Mirrors `source`, unless the output's ending or a shard size says otherwise."""
    first = source.shards[0]
    metadata = source.metadata
    header = first.header and {k: e for k, e in first.header.items() if not k.startswith("split.")}
    pooled = replace(first, tensors=source.tensors, metadata=metadata, header=header)
    _require_fitting(source, tensors, container_for(output) or container_of(first), max_shard_bytes)
    if container := container_for(output):
        return _planned({"": (pooled, list(tensors.specs))}, container, tensors)

    container = container_of(first)
    index_name = source.index_name
    if max_shard_bytes is None:
        homes = {name: shard.name for shard in source.shards for name in shard.tensors}
        files = {_file_name(shard, container): (shard, list[str]()) for shard in source.shards}
        last = list(files)[-1]
        for name in tensors.specs:
            files.get(homes.get(name, last), files[last])[1].append(name)
    else:
        whole = PurePosixPath(
            index_name.rpartition(".index.")[0] if index_name else _file_name(first, container)
        )
        groups = _split(tensors.specs, metadata, max_shard_bytes)
        count = len(groups)
        names = [f"{whole.stem}-{i + 1:05}-of-{count:05}{whole.suffix}" for i in range(count)]
        names, index_name = (names, f"{whole}{INDEX_ENDING}") if count > 1 else ([str(whole)], None)
        files = {name: (pooled, group) for name, group in zip(names, groups, strict=True)}
    arrangement = _planned(files, container, tensors)
    if index_name:
        homes = {name: file for file, (_, group) in files.items() for name in group}
        arrangement.texts[index_name] = _index(source, tensors.specs, homes)
    return arrangement


def _require_fitting(
    source: Checkpoint, tensors: OutputTensors, container: Container, max_shard_bytes: int | None
) -> None:
    """A language model's GGUF file has its own names and row order, and holds its tokenizer."""
    if container is GGUF and not source.is_gguf:
        raise UnsupportedError(
            f"{source.label} is no GGUF file; write safetensors, and convert that with llama.cpp"
        )
    if container is GGUF and max_shard_bytes:
        raise UnsupportedError(
            "a GGUF file is split by llama-gguf-split, and not by --max-shard-size"
        )
    if source.is_gguf and container is not GGUF:
        if any(name.startswith(("blk.", "token_embd.")) for name in tensors.specs):
            raise UnsupportedError(
                f"{source.label} has llama.cpp's names, so the output must be .gguf"
            )
        if any(isinstance(spec.dtype, GgmlType) for spec in tensors.specs.values()):
            raise UnsupportedError(f"only GGUF holds the types of {source.label}; pass --dtype")


def _file_name(shard: Shard, container: Container) -> str:
    known = container_for(shard.name) or "-of-" in shard.name or shard.name.endswith(".lora")
    return shard.name if known else f"model{container.endings[0]}"


def _split(
    specs: Mapping[str, TensorSpec], metadata: Mapping[str, str], limit: int
) -> list[list[str]]:
    """In order. A tensor above the limit gets a file of its own."""
    groups: list[list[str]] = []
    room = 0
    for name, spec in specs.items():
        size_bytes = spec.size_bytes + len(name) + _HEADER_BYTES_PER_TENSOR
        if size_bytes > room:
            groups.append([])
            room = limit - len(json_bytes(metadata))
        groups[-1].append(name)
        room -= size_bytes
    return groups


def _index(source: Checkpoint, specs: Mapping[str, TensorSpec], homes: Mapping[str, str]) -> bytes:
    metadata = source.index_metadata | {"total_size": sum(s.size_bytes for s in specs.values())}
    if isinstance(metadata.get("total_parameters"), int):
        metadata["total_parameters"] += sum(spec.count for spec in specs.values()) - sum(
            tensor.count for tensor in source.tensors.values()
        )
    return json_bytes({"metadata": metadata, "weight_map": dict(sorted(homes.items()))})


def _planned(
    files: Mapping[str, tuple[Shard, list[str]]], container: Container, tensors: OutputTensors
) -> OutputLayout:
    arrangement = OutputLayout({})
    for file, (shard, names) in files.items():
        metadata = {k: v for k, v in shard.metadata.items() if k not in hashes.KEYS}
        contents = Contents(
            {name: tensors.specs[name] for name in names},
            {"format": "pt", **metadata} if tensors.metadata is None else tensors.metadata,
            shard.envelope,
            header=shard.header,
        )
        if container is ARCHIVE:
            views, storages = _shared(shard, names, tensors)
            contents = replace(contents, views=views, storages=storages)
            arrangement.storages.update(storages)
        arrangement.plans[file] = container.plan(contents)
    return arrangement


def _shared(
    shard: Shard, names: list[str], tensors: OutputTensors
) -> tuple[dict[str, View], dict[str, LazyTensor]]:
    """Keeps a storage whole while all its views are unchanged, and aliases as aliases."""
    groups: dict[Hashable, list[FileTensor]] = defaultdict(list)
    for tensor in shard.tensors.values():
        if isinstance(tensor, FileTensor) and tensor.storage:
            groups[tensor.origin, tensor.storage].append(tensor)
    views: dict[str, View] = {}
    storages: dict[str, LazyTensor] = {}
    here = set(names)
    for group in groups.values():
        head, kept = group[0], all(t.name in tensors.unchanged and t.name in here for t in group)
        if not kept or len({t.identity for t in group}) < 2 or len({t.dtype for t in group}) > 1:
            continue
        assert head.storage
        key, step = f"the storage of {head.name}", head.dtype.size_bytes
        flat = (len(head.storage) // step,)
        storages[key] = FileTensor(
            head.dtype, flat, key, head.origin, head.file, head.storage.start
        )
        for t in group:
            views[t.name] = View(key, (t.offset_bytes - head.storage.start) // step, t.strides)
    owners: dict[Hashable, str] = {}
    for name in names:
        identity = tensors.identities.get(name, name)
        if name not in views and owners.setdefault(identity, name) != name:
            views[name] = View(owners[identity])
    return views, storages
