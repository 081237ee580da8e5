"""The model to narrow: a folder, the transformer of a pipeline, or bare weights with a config."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from lorafold.adapters.files import ConfigSource
from lorafold.call_log import took_effect
from lorafold.errors import UsageError
from lorafold.models.labelling import LabelledModel, label_model
from lorafold.models.model import CONFIG, Model, model_of
from lorafold.storage.checkpoints import WEIGHTS_NAMES
from lorafold.storage.hub import HubAccess
from lorafold.storage.opening import open_checkpoint, read_checkpoint
from lorafold.storage.pipelines import Pipeline
from lorafold.storage.sources import Location, Source, locate

COMPONENT = "transformer"


@dataclass(frozen=True)
class ShrinkSource(LabelledModel):
    pipeline: Pipeline | None
    config_location: Location | None

    @property
    def paths(self) -> list[Path]:
        config = self.config_location.file.path if self.config_location else None
        around = self.pipeline.paths if self.pipeline else []
        return [*self.model.checkpoint.paths, *around, *filter(None, [config])]


def open_shrink_source(
    source: Source, config: ConfigSource | None, access: HubAccess
) -> ShrinkSource:
    pipeline = None
    if isinstance(source, Mapping):
        checkpoint = open_checkpoint(source, access)
    else:
        location = locate(source, access)
        pipeline = Pipeline.at(location)
        location = pipeline.component(COMPONENT) if pipeline else location
        checkpoint = read_checkpoint(location, WEIGHTS_NAMES, access)

    place = None
    took_effect("config")
    if config is None and checkpoint.location and (name := checkpoint.location.name):
        written = checkpoint.beside(f"{PurePath(name).stem}.{CONFIG}")  # by an earlier shrink
        config = written.path if written else None
    if isinstance(config, Mapping):
        model, label = Model(checkpoint, dict(config)), "the given config"
    elif config is not None:
        place = _config_file(config, access)
        model, label = Model(checkpoint, place.file.read_json()), place.file.label
    else:
        model, own = model_of(checkpoint), checkpoint.beside(CONFIG)
        if not model.config or not own or not checkpoint.location:
            raise UsageError(f"{model.label} has no {CONFIG} of its own; pass --config FILE")
        place, label = replace(checkpoint.location, name=CONFIG), own.label

    found = label_model(model, label, "shrink")
    return ShrinkSource(model, found.architecture, found.parts, found.obsolete, pipeline, place)


def _config_file(config: str | os.PathLike[str], access: HubAccess) -> Location:
    location = locate(config, access)
    return location if location.name else replace(location, label=f"{config}/{CONFIG}", name=CONFIG)
