"""Finds the previews and captions that belong to an adapter, and copies them beside its output."""

from __future__ import annotations

import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from lorafold.adapters.companions import same_content
from lorafold.execution.staging import Destination
from lorafold.operations.each.finding import TOP, Candidate, Library
from lorafold.publishing.stamps import CARD
from lorafold.storage.files import File, LocalFile

_MEDIA = r"png|jpe?g|webp|gif|avif|jxl|bmp|mp4|webm|mov|mkv"
_PICTURE = re.compile(rf"\.({_MEDIA})$", re.IGNORECASE)
# A hash such as `name.sha256` is left behind, since it would be wrong for the output.
_PREVIEW = re.compile(
    rf"\.({_MEDIA}|txt|caption|md|html?|json|info|ya?ml|toml|csv)$", re.IGNORECASE
)
_NOTES = (".json", ".info", ".md")


class PreviewIndex:
    """The previews and captions of each adapter in a library.

    Such a file is called after its adapter, as `name.preview.png` is. Where it could belong to
    `style` or to `style.v2`, the longer name has it.
    """

    def __init__(self, library: Library, candidates: Sequence[Candidate]) -> None:
        self._library = library
        self._beside = defaultdict[Candidate, list[str]](list)
        self._inside = defaultdict[Candidate, list[str]](list)
        owners = defaultdict[tuple[PurePosixPath, str], list[Candidate]](list)
        for candidate in (candidate for candidate in candidates if candidate.path != TOP):
            for name in {candidate.stem, candidate.path.name}:
                owners[candidate.path.parent, name].append(candidate)
        folders = {candidate.path: candidate for candidate in candidates if candidate.is_folder}
        for home, names in library.files.items():
            for name in sorted(filter(_PREVIEW.search, names)):
                found = next((owners[home, s] for s in _stems(name) if (home, s) in owners), [])
                for candidate in found:
                    self._beside[candidate].append(name)
                if not found and (folder := folders.get(home)) and _is_of_folder(name, folder):
                    self._inside[folder].append(name)

    def notes(self, candidate: Candidate) -> list[PurePosixPath]:
        """Returns the files of an adapter in which its trigger words may be written down."""
        paths = [candidate.path.parent / name for name in self._beside.get(candidate, ())]
        if candidate.is_folder and CARD in self._library.files[candidate.path]:
            paths.append(candidate.path / CARD)
        return [path for path in paths if path.suffix.lower() in _NOTES]

    def targets(
        self, candidate: Candidate, output: Candidate
    ) -> dict[PurePosixPath, PurePosixPath]:
        """Returns an adapter's previews, by the path that each has beside or inside its output."""
        found = {}
        for name in self._inside.get(candidate, ()):
            rest = name.removeprefix(f"{_weights_stem(candidate)}.")
            beside = output.path.parent / f"{output.stem}.{rest}"
            found[output.path / name if output.is_folder else beside] = candidate.path / name
        for path in (candidate.path.parent / name for name in self._beside.get(candidate, ())):
            has_ending = not candidate.is_folder and path.name.startswith(f"{candidate.path.name}.")
            old, new = candidate.stem, output.stem
            if has_ending:  # as `name.safetensors.json` has
                old, new = candidate.path.name, output.path.name
            target = output.path.parent / (new + path.name.removeprefix(old))
            found[path if target in found else target] = path
        return found


def _stems(name: str) -> Iterator[str]:
    """Yields the parts of a name that end before a dot, the longest first."""
    while name := name.rpartition(".")[0]:
        yield name


def _weights_stem(folder: Candidate) -> str:
    return PurePosixPath(folder.weights or "").stem


def _is_of_folder(name: str, folder: Candidate) -> bool:
    """Says whether a file in an adapter's own folder is a picture, or a caption of its weights."""
    is_caption = name.startswith(f"{_weights_stem(folder)}.") and ".index." not in name
    return is_caption or bool(_PICTURE.search(name))


def copy_preview(file: File, target: Path, force: bool) -> None:
    """Copies a file, whole or not at all. Only `force` replaces another one in its place."""
    if target.is_file() and same_content(file, LocalFile(target, is_watched=False)):
        return
    destination = Destination(label=str(target), path=target.absolute(), is_file=True, force=force)
    destination.check()
    with destination.staged() as path, path.open("wb") as copy, file.open() as source:
        shutil.copyfileobj(source, copy)
