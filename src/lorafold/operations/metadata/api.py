"""Defines `lorafold.metadata`, which shows a header, or writes a copy under another one."""

from __future__ import annotations

import os
from collections import ChainMap
from collections.abc import Iterable, Mapping

from lorafold.adapters.files import ADAPTER_WEIGHTS_NAMES, PEFT_CONFIG
from lorafold.errors import UsageError
from lorafold.execution.outputs import write_files
from lorafold.execution.runner import Runner
from lorafold.execution.staging import Destination
from lorafold.execution.tasks import copies
from lorafold.matching.selection import Patterns
from lorafold.operations.calls import operation
from lorafold.operations.metadata.copying import HeaderCopy, HeaderSource
from lorafold.operations.metadata.report import FileHeader, MetadataReport
from lorafold.publishing.edits import HeaderEdit, NewEntries
from lorafold.publishing.stamps import read_provenance
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.sources import Location, locate


@operation
def metadata(
    file: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    set: NewEntries | None = None,
    remove: Patterns = None,
    strip: bool = False,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> MetadataReport:
    """Returns the header of a weights file, or writes a copy in which only the header differs.

    `file` may also be a folder or a Hub reference. `strip` takes out paths, lists of data and tags,
    and comments. Then `remove` drops the keys that its patterns are found in, and `set`, a dict or
    `KEY=VALUE` texts, adds or replaces entries. With no `output`, the report has the header that
    would result. The tensors keep their bytes, and are never held in memory.

    Raises `LorafoldError`, and then leaves no output.
    """
    edit = HeaderEdit.parse(set, remove, strip)
    if output is not None and not edit:
        raise UsageError("the copy would be no different; add --set, --remove or --strip")
    if isinstance(file, Mapping):
        raise UsageError("a state dict has no header; pass a file, a folder or a Hub reference")
    writes = output is not None and not dry_run
    location = locate(file, HubAccess(download=writes, progress=progress))
    destination = None if output is None else Destination.of(output, force, _is_adapter(location))
    source = HeaderSource.at(location)
    if edit:
        source.require_editable(edit, destination)
    if destination:
        destination.check(source.paths)

    edited = [edit.applied_to(s) if edit and not s.envelope else s for s in source.shards]
    changes = list(zip(source.shards, edited, strict=True))
    copy = HeaderCopy(source, edited, edit.strip) if edit else None
    warnings = (*edit.warnings(changes), *copy.warnings()) if copy else ()
    if copy and destination and writes:
        ranges, runner = copy.ranges, Runner(progress=progress).at("Copying")
        write_files(destination, copy.layout, lambda name: copies(name, ranges[name]), runner)

    files = [FileHeader.of(old, new) for old, new in changes]
    return MetadataReport(
        source=location.label,
        output=destination.label if destination else None,
        dry_run=dry_run,
        size_bytes=copy.layout.size_bytes if copy else sum(s.size_bytes for s in edited),
        metadata=dict(ChainMap(*(dict(one.metadata) for one in files))),
        removed=_union(one.removed for one in files),
        changed=_union(one.changed for one in files),
        added=_union(one.added for one in files),
        recipe=read_provenance(Checkpoint(location.label, tuple(edited), location=location)),
        files=tuple(files),
        edited_files=tuple(copy.layout.texts if copy else ()),
        left_out=tuple(copy.left_out if copy else ()),
        warnings=warnings,
    )


def _is_adapter(location: Location) -> bool:
    names = (PEFT_CONFIG, *ADAPTER_WEIGHTS_NAMES)
    return not location.name and any(name in location.folder.names for name in names)


def _union(lists: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(sorted({key for keys in lists for key in keys}))
