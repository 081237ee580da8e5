"""Opens the model to narrow: a folder, a pipeline's transformer, or bare weights with a config."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from lorafold.adapters.files import PlainConfig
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


@dataclass(frozen=True, kw_only=True)
class ShrinkSource(LabelledModel):
    """The model to narrow, with the role of each tensor's axes and the paths of its files."""

    pipeline: Pipeline | None  # whose transformer the model is, if it has one
    config_location: Location | None  # None if the config was given as a dict

    @property
    def paths(self) -> list[Path]:
        """The local files and folders of the input, which the output must never replace."""
        config = self.config_location.file.path if self.config_location else None
        other_files = self.pipeline.paths if self.pipeline else []
        return [*self.model.checkpoint.paths, *other_files, *filter(None, [config])]


def open_shrink_source(
    source: Source, config: PlainConfig | None, access: HubAccess
) -> ShrinkSource:
    """Opens a model with its config, and finds the role of every axis of its tensors.

    The config is the given one, or else `NAME.config.json` beside a single file, or else the
    model's own `config.json`.
    """
    pipeline = None
    if isinstance(source, Mapping):
        checkpoint = open_checkpoint(source, access)
    else:
        location = locate(source, access)
        pipeline = Pipeline.at(location)
        location = pipeline.component(COMPONENT) if pipeline else location
        checkpoint = read_checkpoint(location, WEIGHTS_NAMES, access)

    config_location = None
    took_effect("config")
    if config is None and checkpoint.location and (name := checkpoint.location.name):
        written = checkpoint.beside(f"{PurePath(name).stem}.{CONFIG}")  # by an earlier shrink
        config = written.path if written else None
    if isinstance(config, Mapping):
        model, label = Model(checkpoint, dict(config)), "the given config"
    elif config is not None:
        config_location = _config_file(config, access)
        file = config_location.file
        model, label = Model(checkpoint, file.read_json()), file.label
    else:
        model, own = model_of(checkpoint), checkpoint.beside(CONFIG)
        if not model.config or not own or not checkpoint.location:
            raise UsageError(f"{model.label} has no {CONFIG} of its own; pass --config FILE")
        config_location, label = replace(checkpoint.location, name=CONFIG), own.label

    found = label_model(model, label, "shrink")
    return ShrinkSource(
        model=model,
        width_table=found.width_table,
        parts=found.parts,
        obsolete=found.obsolete,
        pipeline=pipeline,
        config_location=config_location,
    )


def _config_file(config: str | os.PathLike[str], access: HubAccess) -> Location:
    """Returns the location of a config that was given as a file or as its folder."""
    location = locate(config, access)
    return location if location.name else replace(location, label=f"{config}/{CONFIG}", name=CONFIG)
