"""Plans which files an output consists of, and which tensors each of them holds."""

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
from lorafold.storage.shards import Contents, FilePlan, Shard, StorageView
from lorafold.storage.tensors import FileTensor, LazyTensor, TensorSpec

_HEADER_BYTES_PER_TENSOR = 128  # not counting its name; generous for safetensors and archives


@dataclass(frozen=True)
class OutputLayout:
    """All the files of an output, by their names relative to its folder.

    An output that is a single file has the name `""`.
    """

    plans: dict[str, FilePlan]  # the files of tensors
    texts: dict[str, bytes] = field(default_factory=dict)  # small files, such as a config or index
    copies: dict[str, File] = field(default_factory=dict)  # input files that are copied
    # The storages of a torch archive that several tensors are views of, each copied in one piece.
    storages: dict[str, LazyTensor] = field(default_factory=dict)

    @property
    def size_bytes(self) -> int:
        """The size of all the files together."""
        return (
            sum(plan.size_bytes for plan in self.plans.values())
            + sum(map(len, self.texts.values()))
            + sum(file.size_bytes for file in self.copies.values())
        )


@dataclass(frozen=True)
class OutputTensors:
    """The types and shapes of the tensors that an output is to hold, with its metadata."""

    specs: Mapping[str, TensorSpec]
    unchanged: Collection[str] = ()  # the names of those that are the input's, byte for byte
    identities: Mapping[str, Hashable] = field(default_factory=dict)  # equal for tied tensors
    metadata: Mapping[str, str] | None = None  # by default the input's, without its hashes


def arrange(
    source: Checkpoint, tensors: OutputTensors, output: PurePath, max_shard_bytes: int | None = None
) -> OutputLayout:
    """Returns the weights files of an output, and its shard index if it needs one.

    The output has the same format and shards as `source`, and a new tensor goes into the last
    shard. But an `output` with the ending of a format is one file of that format, and
    `max_shard_bytes` splits the tensors anew.
    """
    first = source.shards[0]
    metadata = source.metadata
    header = first.header and {k: e for k, e in first.header.items() if not k.startswith("split.")}
    one_shard = replace(first, tensors=source.tensors, metadata=metadata, header=header)
    _require_container_fits(
        source, tensors, container_for(output) or container_of(first), max_shard_bytes
    )
    if container := container_for(output):
        return _plan_files({"": (one_shard, list(tensors.specs))}, container, tensors)

    container = container_of(first)
    index_name = source.index_name
    if max_shard_bytes is None:
        weight_map = {name: shard.name for shard in source.shards for name in shard.tensors}
        files = {_file_name(shard, container): (shard, list[str]()) for shard in source.shards}
        last = list(files)[-1]
        for name in tensors.specs:
            files.get(weight_map.get(name, last), files[last])[1].append(name)
    else:
        unsharded = PurePosixPath(
            index_name.rpartition(".index.")[0] if index_name else _file_name(first, container)
        )
        groups = _split_into_shards(tensors.specs, metadata, max_shard_bytes)
        count = len(groups)
        names = [
            f"{unsharded.stem}-{i + 1:05}-of-{count:05}{unsharded.suffix}" for i in range(count)
        ]
        names, index_name = (
            (names, f"{unsharded}{INDEX_ENDING}") if count > 1 else ([str(unsharded)], None)
        )
        files = {name: (one_shard, group) for name, group in zip(names, groups, strict=True)}
    layout = _plan_files(files, container, tensors)
    if index_name:
        weight_map = {name: file for file, (_, group) in files.items() for name in group}
        layout.texts[index_name] = _index_json(source, tensors.specs, weight_map)
    return layout


def _require_container_fits(
    source: Checkpoint, tensors: OutputTensors, container: Container, max_shard_bytes: int | None
) -> None:
    """Refuses to write GGUF from another format or in new shards, and GGUF's contents in another.

    A language model's GGUF file has its own names and row order and holds its tokenizer, so a
    change of format would be a conversion.
    """
    if container is GGUF and not source.is_gguf:
        raise UnsupportedError(
            f"{source.label} is no GGUF file, so the output cannot be one; write safetensors and "
            "convert that with llama.cpp, or use `lorafold merge --like` with a GGUF file of the "
            "base"
        )
    if container is GGUF and max_shard_bytes:
        raise UnsupportedError(
            "--max-shard-size cannot split a GGUF file; leave it out, and split the result with "
            "llama.cpp's llama-gguf-split"
        )
    if source.is_gguf and container is not GGUF:
        if any(name.startswith(("blk.", "token_embd.")) for name in tensors.specs):
            raise UnsupportedError(
                f"{source.label} has llama.cpp's tensor names, so the output must be .gguf"
            )
        if any(isinstance(spec.dtype, GgmlType) for spec in tensors.specs.values()):
            raise UnsupportedError(
                f"only GGUF holds the types of {source.label}; end the output in .gguf, or pass "
                "--dtype"
            )


def _file_name(shard: Shard, container: Container) -> str:
    """Returns a shard's own name if that looks like a weights file's, and else `model.*`."""
    known = container_for(shard.name) or "-of-" in shard.name or shard.name.endswith(".lora")
    return shard.name if known else f"model{container.endings[0]}"


def _split_into_shards(
    specs: Mapping[str, TensorSpec], metadata: Mapping[str, str], limit_bytes: int
) -> list[list[str]]:
    """Groups the tensors' names, in order. A tensor above the limit gets a shard of its own."""
    groups: list[list[str]] = []
    room_bytes = 0
    for name, spec in specs.items():
        size_bytes = spec.size_bytes + len(name) + _HEADER_BYTES_PER_TENSOR
        if size_bytes > room_bytes:
            groups.append([])
            room_bytes = limit_bytes - len(json_bytes(metadata))
        groups[-1].append(name)
        room_bytes -= size_bytes
    return groups


def _index_json(
    source: Checkpoint, specs: Mapping[str, TensorSpec], weight_map: Mapping[str, str]
) -> bytes:
    """Returns the shard index, with the source's totals brought up to date."""
    metadata = source.index_metadata | {"total_size": sum(s.size_bytes for s in specs.values())}
    if isinstance(metadata.get("total_parameters"), int):
        metadata["total_parameters"] += sum(spec.count for spec in specs.values()) - sum(
            tensor.count for tensor in source.tensors.values()
        )
    return json_bytes({"metadata": metadata, "weight_map": dict(sorted(weight_map.items()))})


def _plan_files(
    files: Mapping[str, tuple[Shard, list[str]]], container: Container, tensors: OutputTensors
) -> OutputLayout:
    """Plans each file from the names of its tensors and the shard whose metadata it inherits."""
    layout = OutputLayout({})
    for file, (shard, names) in files.items():
        metadata = {k: v for k, v in shard.metadata.items() if k not in hashes.KEYS}
        contents = Contents(
            {name: tensors.specs[name] for name in names},
            metadata={"format": "pt", **metadata} if tensors.metadata is None else tensors.metadata,
            envelope=shard.envelope,
            header=shard.header,
        )
        if container is ARCHIVE:
            views, storages = _shared_storages(shard, names, tensors)
            contents = replace(contents, views=views, storages=storages)
            layout.storages.update(storages)
        layout.plans[file] = container.plan(contents)
    return layout


def _shared_storages(
    shard: Shard, names: list[str], tensors: OutputTensors
) -> tuple[dict[str, StorageView], dict[str, LazyTensor]]:
    """Returns the tensors of a torch archive that are views, and the storages that they share.

    A storage that several tensors of the input view is kept in one piece if all of them are
    unchanged. Tensors of equal identity, such as tied weights, are stored once.
    """
    groups: dict[Hashable, list[FileTensor]] = defaultdict(list)
    for tensor in shard.tensors.values():
        if isinstance(tensor, FileTensor) and tensor.storage:
            groups[tensor.origin, tensor.storage].append(tensor)
    views: dict[str, StorageView] = {}
    storages: dict[str, LazyTensor] = {}
    in_file = set(names)
    for group in groups.values():
        head, kept = group[0], all(t.name in tensors.unchanged and t.name in in_file for t in group)
        if not kept or len({t.identity for t in group}) < 2 or len({t.dtype for t in group}) > 1:
            continue
        assert head.storage
        key, step = f"the storage of {head.name}", head.dtype.size_bytes
        flat = (len(head.storage) // step,)
        storages[key] = FileTensor(
            head.dtype, flat, key, head.origin, file=head.file, offset_bytes=head.storage.start
        )
        for t in group:
            views[t.name] = StorageView(
                key, (t.offset_bytes - head.storage.start) // step, t.strides
            )
    owners: dict[Hashable, str] = {}
    for name in names:
        identity = tensors.identities.get(name, name)
        if name not in views and owners.setdefault(identity, name) != name:
            views[name] = StorageView(owners[identity])
    return views, storages
