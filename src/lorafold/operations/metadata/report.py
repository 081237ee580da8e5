"""Defines the report of `lorafold.metadata`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lorafold.operations.reports import Report
from lorafold.publishing.headers import entries_of
from lorafold.publishing.provenance import Provenance
from lorafold.storage.containers import container_of
from lorafold.storage.shards import Shard


@dataclass(frozen=True, kw_only=True)
class FileHeader:
    """The header of one weights file after any changes, with the keys that those touched."""

    name: str
    container: str
    tensor_count: int
    metadata: Mapping[str, Any] = field(hash=False)
    removed: tuple[str, ...]
    changed: tuple[str, ...]
    added: tuple[str, ...]

    @staticmethod
    def of(old: Shard, new: Shard) -> FileHeader:
        """Returns the record of a file whose header was that of `old`, and is that of `new`."""
        before, after = (shard.header or shard.metadata for shard in (old, new))
        return FileHeader(
            name=old.name,
            container=container_of(old).name,
            tensor_count=len(old.tensors),
            metadata=entries_of(new),
            removed=tuple(sorted(before.keys() - after.keys())),
            changed=tuple(sorted(k for k in after if before.get(k, after[k]) != after[k])),
            added=tuple(sorted(after.keys() - before.keys())),
        )


@dataclass(frozen=True, kw_only=True)
class MetadataReport(Report):
    """The header of a file or of a folder's files, and how that of a copy differs."""

    source: str
    output: str | None
    dry_run: bool
    size_bytes: int  # of the copy, or of the weights if nothing was to be changed
    # These four are of all files together. Where files differ in a value, the first one's is given.
    metadata: Mapping[str, Any] = field(hash=False)
    removed: tuple[str, ...]
    changed: tuple[str, ...]
    added: tuple[str, ...]
    recipe: Provenance | None
    files: tuple[FileHeader, ...]
    edited_files: tuple[str, ...]  # the configs and the card that `strip` took a path out of
    left_out: tuple[
        str, ...
    ]  # the logs, trainer's state and hidden files that `strip` did not copy
