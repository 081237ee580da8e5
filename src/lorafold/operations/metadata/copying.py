"""Finds the files of a source, and lays out their copy under new headers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lorafold.errors import InputError, UnsupportedError, UsageError
from lorafold.execution.staging import Destination
from lorafold.publishing import private_files
from lorafold.publishing.edits import HeaderEdit
from lorafold.publishing.headers import plan_copy
from lorafold.storage.arrangement import OutputLayout
from lorafold.storage.checkpoints import side_file
from lorafold.storage.containers import ARCHIVE, container_for, container_of, read_shard
from lorafold.storage.files import File, LocalFolder
from lorafold.storage.shards import Shard
from lorafold.storage.sources import Location
from lorafold.storage.tensors import LazyTensor
from lorafold.wording import some


@dataclass(frozen=True)
class HeaderSource:
    """A file, or a folder with weights at any depth, of which only the headers have been read."""

    location: Location
    shards: Sequence[Shard]

    @staticmethod
    def at(location: Location) -> HeaderSource:
        """Reads the headers. A trainer's state and earlier checkpoints count as other files."""
        if location.name:
            return HeaderSource(location, [read_shard(location.file, location.name)])
        folder = location.folder
        weights = [name for name in folder.names if container_for(name) or name.endswith(".lora")]
        own = [name for name in weights if not private_files.is_trainer_state(name)]
        own = [name for name in own if not Path(name).name.startswith(".")]
        # A `.bin` beside such files may be anything, and has no header in any case.
        names = [name for name in own if container_for(name) not in (ARCHIVE, None)] or own
        if not names:
            hint = f"; name one of its checkpoints, such as {weights[0]}" if weights else ""
            raise InputError(f"{location.label} has no weights file of its own{hint}")
        return HeaderSource(
            location, [read_shard(Location(name, folder, name).file, name) for name in names]
        )

    @property
    def paths(self) -> list[Path]:
        """Its local files and folder, which an output must never replace."""
        paths = [shard.file.path for shard in self.shards if shard.file and shard.file.path]
        folder = None if self.location.name else self.location.folder
        return [*paths, folder.path] if isinstance(folder, LocalFolder) else paths

    def require_editable(self, edit: HeaderEdit, destination: Destination | None) -> None:
        """Refuses to change a header that is not there, and an output of another form."""
        label, container = self.location.label, container_of(self.shards[0])
        if container is ARCHIVE and (self.location.name or edit.new or edit.remove):
            raise UnsupportedError(
                f"{label} is stored as a torch archive, which has no header to change; write it as "
                "safetensors first, as `lorafold convert` does for an adapter"
            )
        if not destination:
            return
        if not self.location.name and destination.is_file:
            raise UsageError(
                f"{label} is a folder, so its copy cannot be {destination.label}; name a folder as "
                "the output"
            )
        if self.location.name and container_for(destination.path) is not container:
            raise UsageError(
                f"{label} is a {container.name} file, so the name of its copy must end in "
                f"{container.endings[0]}"
            )


class HeaderCopy:
    """The files of a copy: the weights under their new headers, and a folder's other files."""

    def __init__(self, source: HeaderSource, edited: Sequence[Shard], strip: bool) -> None:
        self._location, self._edited, self._strip = source.location, edited, strip
        self.ranges: dict[str, LazyTensor] = {}  # of the inputs' bytes, by their names in `layout`
        plans = {}
        for shard in (shard for shard in edited if container_of(shard) is not ARCHIVE):
            plans["" if source.location.name else shard.name], ranges = plan_copy(shard)
            self.ranges |= ranges
        folder = source.location.folder
        names = [] if source.location.name else [n for n in folder.names if n not in plans]
        private = {name for name in names if strip and private_files.is_private_file(name)}
        self.left_out = sorted(set(map(_whole_folder, private)))
        found = {name: side_file(folder, name) for name in names if name not in private}
        self._others: dict[str, File] = {name: file for name, file in found.items() if file}
        texts = private_files.without_paths(self._others) if strip else {}
        copies = {name: file for name, file in self._others.items() if name not in texts}
        self.layout = OutputLayout(plans, texts=texts, copies=copies)

    def warnings(self) -> Iterator[str]:
        """Names what the copy has as it was, although the user may expect otherwise."""
        if self._strip:
            yield from private_files.path_warnings(self._others, self.layout.texts)
        bare = {s.name for s in self._edited if s.envelope and not s.envelope.kept}
        unedited = [name for name in self._others if container_for(name) and name not in bare]
        if unedited:
            yield (
                f"the copy has {some(unedited)} unchanged, so any private notes in those files are "
                "still there"
            )
        header = self._edited[0].header or {}
        if self._location.name and "split.count" in header and header["split.count"].value != 1:
            yield (
                f"{self._location.label} is one part of a split model; the copy loads only under "
                "that name and beside the other parts. Name the folder to copy them all"
            )


def _whole_folder(name: str) -> str:
    """Returns the folder of a trainer's state that a file lies in, or else the file's own name."""
    return name.partition("/")[0] if private_files.is_trainer_state(name) else name
