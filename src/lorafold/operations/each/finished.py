"""Tells whether an output that exists is the one that a call would write."""

from __future__ import annotations

import filecmp
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.files import AdapterHints
from lorafold.dialects.reading import open_adapter
from lorafold.errors import LorafoldError, OutputError
from lorafold.execution.earlier_result import file_names
from lorafold.operations.writing import WrittenAdapter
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

    The output is made again in a temporary folder, and compared.
    """
    if output.is_dir() != is_folder:
        raise OutputError(f"{output} exists and is a {'file' if is_folder else 'folder'}; move it")
    try:
        adapter = open_adapter(output, HubAccess(download=False), call.hints)
    except LorafoldError as error:
        raise OutputError(f"{output} exists, but cannot be read ({error}); {_REMEDY}") from error
    if not _is_made_again(call, output, is_folder):
        raise OutputError(f"{output} exists, but is not what this command writes; {_REMEDY}")
    return adapter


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
