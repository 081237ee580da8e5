"""Reads and lays out diffusers pipelines, which are folders with a subfolder for each component."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from lorafold.errors import InputError
from lorafold.storage.arrangement import OutputLayout
from lorafold.storage.checkpoints import WEIGHTS_NAMES, Checkpoint, is_weights_file, side_file
from lorafold.storage.containers import container_for
from lorafold.storage.files import File, Folder, LocalFolder, SubFolder
from lorafold.storage.hub import HubAccess
from lorafold.storage.opening import open_checkpoint, read_checkpoint
from lorafold.storage.shards import FilePlan
from lorafold.storage.sources import Location, Source, locate

INDEX = "model_index.json"


@dataclass(frozen=True)
class Pipeline:
    """The folder of a diffusers pipeline, with the names of its components.

    A component is a model, such as `unet`, or a part without weights, such as `scheduler`.
    """

    label: str
    folder: Folder
    components: tuple[str, ...]  # the subfolders that the index lists and that have files

    @staticmethod
    def at(location: Location) -> Pipeline | None:
        """Returns the pipeline at a location, or None unless it is a folder with a pipeline's
        index.
        """
        folder = location.folder
        if location.name or not (index := folder.find(INDEX)):
            return None
        present = {name.partition("/")[0] for name in folder.names if "/" in name}
        return Pipeline(location.label, folder, tuple(n for n in index.read_json() if n in present))

    @property
    def paths(self) -> list[Path]:
        """Its local folder and those of its components, which an output must never replace."""
        if not isinstance(self.folder, LocalFolder):
            return []
        return [self.folder.path, *(self.folder.path / name for name in self.components)]

    def component(self, name: str) -> Location:
        """Returns the location of a component's folder, and refuses a name that it lacks."""
        if name not in self.components:
            raise InputError(f"{self.label} has no {name}, only {', '.join(self.components)}")
        folder = SubFolder(self.folder, name)
        return Location(folder.label, folder, None)

    def other_files(self, changed: Collection[str]) -> tuple[dict[str, File], list[str]]:
        """Returns the files to copy when some components are `changed`, and the names to leave out.

        Left out are weights that belong to no component. They are the whole model in one file, or
        exports of it, and would keep the old weights.
        """
        top_levels = {name: name.partition("/")[0] for name in self.folder.names}
        stale = {top for name, top in top_levels.items() if is_weights_file(name)} - {
            *self.components
        }
        passed_over = {*stale, *changed}
        kept = {
            n: side_file(self.folder, n) for n, top in top_levels.items() if top not in passed_over
        }
        return {name: file for name, file in kept.items() if file}, sorted(stale)

    def layout_with(self, changed: Mapping[str, OutputLayout]) -> OutputLayout:
        """Returns the layout of a copy of the pipeline in which some components have new files.

        The result refers to those components' tensors as `component.name`. In the files they keep
        their own names.
        """
        layout = OutputLayout({}, copies=self.other_files(changed)[0])
        for component, part in changed.items():
            for name, plan in part.plans.items():
                layout.plans[f"{component}/{name}"] = _prefixed(plan, f"{component}.")
            layout.texts.update({f"{component}/{n}": text for n, text in part.texts.items()})
            layout.copies.update({f"{component}/{n}": file for n, file in part.copies.items()})
            layout.storages.update({f"{component}.{n}": s for n, s in part.storages.items()})
        return layout


def _prefixed(plan: FilePlan, prefix: str) -> FilePlan:
    return replace(
        plan,
        offsets={prefix + name: offset for name, offset in plan.offsets.items()},
        frame=lambda sums: plan.frame({n.removeprefix(prefix): s for n, s in sums.items()}),
    )


@dataclass(frozen=True, kw_only=True)
class WholePipeline(Checkpoint):
    """A pipeline as one checkpoint, in which each tensor is named `component.name`."""

    pipeline: Pipeline
    components: dict[str, Checkpoint]

    @property
    def paths(self) -> list[Path]:
        return [*super().paths, *self.pipeline.paths]


def open_weights(source: Source, access: HubAccess, names: tuple[str, ...]) -> Checkpoint:
    """Opens a checkpoint as `open_checkpoint` does, or all the components of a pipeline."""
    if isinstance(source, Mapping):
        return open_checkpoint(source, access, names)
    location = locate(source, access)
    if not (pipeline := Pipeline.at(location)):
        return read_checkpoint(location, names, access)
    locations = {name: pipeline.component(name) for name in pipeline.components}
    components = {
        name: read_checkpoint(part, WEIGHTS_NAMES, access)
        for name, part in locations.items()
        if any(map(container_for, part.folder.names))
    }
    if not components:
        raise InputError(
            f"{location.label} has a {INDEX}, but no component with weights; download the whole "
            "pipeline"
        )
    shards = tuple(
        replace(
            shard,
            name=f"{component}/{shard.name}",
            tensors={f"{component}.{n}": t for n, t in shard.tensors.items()},
        )
        for component, checkpoint in components.items()
        for shard in checkpoint.shards
    )
    return WholePipeline(
        location.label, shards, location=location, pipeline=pipeline, components=components
    )
