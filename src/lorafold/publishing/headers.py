"""Reads a file's header as plain values, and lays out a copy of the file under another header."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from lorafold.publishing import gguf_values
from lorafold.storage import gguf
from lorafold.storage.dtypes import DTYPES
from lorafold.storage.shards import Contents, FilePlan, Shard
from lorafold.storage.tensors import FileTensor, LazyTensor

LEGACY_HASH = "sshs_legacy_hash"
_LEGACY_START, _LEGACY_BYTES = 0x100000, 0x10000
_METADATA = "__metadata__"


def entries_of(shard: Shard) -> dict[str, object]:
    """Returns a header's entries. For a torch archive, those are the values around its tensors."""
    if shard.header is not None:
        return {key: gguf_values.value_of(entry) for key, entry in shard.header.items()}
    if shard.envelope:
        return dict(_plain_values(shard.envelope.root, set(shard.envelope.kept), ""))
    return dict(shard.metadata)


def _plain_values(
    entries: Mapping[Any, Any], kept: set[str], prefix: str
) -> Iterator[tuple[str, object]]:
    for key, value in entries.items():
        if (name := f"{prefix}{key}") in kept:
            yield name, value
        elif isinstance(value, dict):
            yield from _plain_values(value, kept, f"{name}.")


def with_legacy_hash(shard: Shard, old: Shard) -> Shard:
    """Renews kohya's short hash, which covers the `ss_` entries, if any of those has changed.

    The other hashes in a header cover only the tensors' bytes, and so they still hold.
    """
    notes, old_notes = (
        {key: value for key, value in own.metadata.items() if key.startswith("ss_")}
        for own in (shard, old)
    )
    stored = old.metadata.get(LEGACY_HASH)
    if notes == old_notes or not stored or shard.metadata.get(LEGACY_HASH) != stored:
        return shard
    head, data = _safetensors_parts(shard, notes)
    covered = head[_LEGACY_START : _LEGACY_START + _LEGACY_BYTES]
    with data.file.open() as stream:
        stream.seek(data.offset_bytes + max(0, _LEGACY_START - len(head)))
        covered += stream.read(_LEGACY_BYTES - len(covered))
    renewed = hashlib.sha256(covered).hexdigest()[:8]
    return replace(shard, metadata=shard.metadata | {LEGACY_HASH: renewed})


def plan_copy(shard: Shard) -> tuple[FilePlan, dict[str, LazyTensor]]:
    """Returns the layout of a shard's file under its present header, and the ranges to copy.

    The ranges have the shard's name in theirs, so that those of several files can be told apart.
    """
    if shard.header is None:
        head, data = _safetensors_parts(shard, shard.metadata)
        plan = FilePlan(len(head) + data.size_bytes, {shard.name: len(head)}, lambda _: [(0, head)])
        return plan, {shard.name: data}
    plan = gguf.plan(Contents(shard.tensors, header=shard.header))
    offsets = {f"{shard.name}/{name}": offset for name, offset in plan.offsets.items()}
    return replace(plan, offsets=offsets), {
        f"{shard.name}/{name}": tensor for name, tensor in shard.tensors.items()
    }


def _safetensors_parts(shard: Shard, metadata: Mapping[str, str]) -> tuple[bytes, FileTensor]:
    """Returns a head with that metadata, and all the bytes after the old head as one range."""
    assert shard.file
    with shard.file.open() as stream:
        length = int.from_bytes(stream.read(8), "little")
        tensors = json.loads(stream.read(length))
    tensors.pop(_METADATA, None)
    header = ({_METADATA: dict(metadata)} if metadata else {}) | tensors
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False)
    head = text.encode(errors="backslashreplace")
    head += b" " * (-len(head) % 8)
    data = FileTensor(
        DTYPES["uint8"],
        (shard.file.size_bytes - 8 - length,),
        shard.name,
        shard.file.label,
        file=shard.file,
        offset_bytes=8 + length,
    )
    return len(head).to_bytes(8, "little") + head, data
