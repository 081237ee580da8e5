"""Keeps the outputs of a library off its inputs, wherever links and nested folders put them."""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath

from lorafold.errors import LorafoldError, OutputError
from lorafold.operations.each.finding import Candidate, Library
from lorafold.publishing.stamps import read_provenance
from lorafold.storage.containers import ARCHIVE, container_of
from lorafold.storage.files import real_path
from lorafold.storage.hub import HubAccess
from lorafold.storage.opening import open_checkpoint
from lorafold.wording import some


class InputGuard:
    """Knows where a library's files really lie, since links can lead an output onto them."""

    def __init__(self, library: Library, root: Path, outputs: Collection[PurePosixPath]) -> None:
        """Refuses a folder for the `outputs` that is the library, contains it or is part of it."""
        source = library.root
        if (
            source
            and root.exists()
            and any(map(root.samefile, (source, *real_path(source).parents)))
        ):
            raise OutputError(
                f"{root} is, or contains, the input {library.label}; choose another output"
            )
        if library.has_left_out and (originals := _originals(root, outputs)):
            raise OutputError(
                f"{root} lies in {library.label} and holds {some(originals)}, which lorafold did "
                "not write; choose another output"
            )
        folders = {
            real_path(source / home): files for home, files in library.files.items() if source
        }
        paths = (folder / name for folder, names in folders.items() for name in names)
        self._linked = {real_path(path) for path in paths if os.path.islink(path)}
        self._homes_of_linked = {path.parent for path in self._linked}
        self._folders = folders.keys()

    def require_clear(self, path: Path, is_folder: bool = False) -> None:
        """Refuses to write a file or a folder that is an input, or lies among the inputs."""
        home = real_path(path if is_folder else path.parent)
        is_input = home in self._homes_of_linked if is_folder else home / path.name in self._linked
        if is_input or home in self._folders:
            raise OutputError(
                f"a link puts {path} among the inputs; remove the link, or choose another output"
            )


def _originals(root: Path, outputs: Collection[PurePosixPath]) -> list[str]:
    """Returns the weights in an output's folder that are no results, and so may be inputs."""
    candidates = Library.at(root).candidates()
    return [str(one.path) for one in candidates if _is_original(root, one, outputs)]


def _is_original(root: Path, one: Candidate, outputs: Collection[PurePosixPath]) -> bool:
    with suppress(LorafoldError):  # a damaged file is named when its turn comes
        path = root / one.path
        checkpoint = open_checkpoint(path, HubAccess(download=False), (one.weights or "",))
        has_no_header = container_of(checkpoint.shards[0]) is ARCHIVE
        return not read_provenance(checkpoint) and not (has_no_header and one.path in outputs)
    return False
