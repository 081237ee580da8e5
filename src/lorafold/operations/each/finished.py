"""Tells whether an output that exists is the one that a call would write."""

from __future__ import annotations

import filecmp
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.files import PEFT_CONFIG, AdapterHints
from lorafold.dialects.reading import open_adapter
from lorafold.errors import LorafoldError, OutputError
from lorafold.execution.earlier_result import file_names
from lorafold.operations.each.mirroring import WITH_CONFIG
from lorafold.operations.recording import provenance_of
from lorafold.operations.writing import WrittenAdapter
from lorafold.publishing.provenance import Provenance
from lorafold.publishing.stamps import read_provenance
from lorafold.storage.checkpoints import is_model_file
from lorafold.storage.hub import HubAccess, Progress

_REMEDY = "delete it, or pass --force to write every output anew"


@dataclass(frozen=True, kw_only=True)
class AdapterCall:
    """The call of a command on one adapter of a folder, all but its output."""

    function: Callable[..., WrittenAdapter]
    source: Path | str
    adapter: object  # the source, with any strength and alpha
    options: Mapping[str, Any]
    hints: AdapterHints
    progress: Progress

    def run(self, output: Path | None, **overrides: object) -> WrittenAdapter:
        """Makes the call."""
        options = {**self.options, **overrides}
        return self.function(self.adapter, output, **options, progress=self.progress)


def finished_adapter(call: AdapterCall, output: Path, is_folder: bool) -> Adapter:
    """Opens an earlier output, and raises `OutputError` unless the call would write the same.

    Its recipe usually tells. But a torch archive has none, and a recipe only samples its source.
    So where doubt remains, the output is made again in a temporary folder, and compared.
    """
    if output.is_dir() != is_folder:
        raise OutputError(
            f"{output} exists and is a {'file' if is_folder else 'folder'}; move it away, or "
            "choose another output"
        )
    try:
        adapter = open_adapter(output, HubAccess(download=False), call.hints)
    except LorafoldError as error:
        raise OutputError(f"{output} exists, but cannot be read ({error}); {_REMEDY}") from error
    recipe = read_provenance(adapter.checkpoint)
    if recipe and recipe != (wanted := provenance_of(call.function, call.adapter, **call.options)):
        raise OutputError(f"{output} exists, but {_difference(recipe, wanted)}; {_REMEDY}")
    lacks_config = is_folder and adapter.dialect in WITH_CONFIG
    lacks_config = lacks_config and not adapter.checkpoint.beside(PEFT_CONFIG)
    is_in_doubt = not recipe or lacks_config or _has_newer_input(call, adapter)
    if is_in_doubt and not _is_made_again(call, output, is_folder):
        raise OutputError(f"{output} exists, but is not what this command writes; {_REMEDY}")
    return adapter


def _difference(found: Provenance, wanted: Provenance) -> str:
    if found.problem:
        return f"the record of how it was made cannot be used, since {found.problem}"
    if found.text == wanted.text:
        return "its source has changed since it was made"
    return f"was made by another command, `{found.text}`"


def _has_newer_input(call: AdapterCall, output: Adapter) -> bool:
    """Says whether the source, or a file that an option names, was saved after the output."""
    written = (shard.file.path for shard in output.checkpoint.shards if shard.file)
    # The mark on a file that lorafold writes sets its time of modification back a little.
    made_at = min(max(path.stat().st_mtime, path.stat().st_ctime) for path in written if path)
    named = [call.source, *map(call.options.get, ("base", "config", "calibrate"))]
    return any(path.stat().st_mtime > made_at for one in named for path in _local_files(one))


def _local_files(source: object) -> Iterator[Path]:
    if isinstance(source, list | tuple):
        yield from (path for one in source for path in _local_files(one))
    elif isinstance(source, str | os.PathLike) and os.path.isdir(source):
        yield from (p for p in Path(source).iterdir() if is_model_file(p.name) and p.is_file())
    elif isinstance(source, str | os.PathLike) and os.path.isfile(source):
        yield Path(source)


def _is_made_again(call: AdapterCall, output: Path, is_folder: bool) -> bool:
    """Makes the call, and says whether that gives the same files for a loader as the output has."""
    with tempfile.TemporaryDirectory(prefix="lorafold-") as folder:
        fresh = Path(folder, "adapter" if is_folder else output.name)
        call.run(fresh, dry_run=False)
        names = filter(is_model_file, file_names(fresh)) if is_folder else [""]
        return all(
            (output / name).is_file() and filecmp.cmp(fresh / name, output / name, shallow=False)
            for name in names
        )
