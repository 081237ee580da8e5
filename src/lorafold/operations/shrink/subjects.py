"""The model to narrow: a folder, the transformer of a pipeline, or bare weights with a config."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from lorafold.adapters.files import ConfigSource
from lorafold.errors import UnsupportedError, UsageError
from lorafold.operations.shrink.architectures import architecture_of
from lorafold.operations.shrink.architectures.base import Architecture
from lorafold.operations.shrink.axes import Part, assign_roles
from lorafold.storage.checkpoints import WEIGHTS_NAMES, open_checkpoint, read_checkpoint
from lorafold.storage.hub import Access
from lorafold.storage.pipelines import Pipeline
from lorafold.storage.sources import Location, Source, locate
from lorafold.weights.models import CONFIG, Model, model_of
from lorafold.weights.quantised import quantisation
from lorafold.weights.ties import find_tie

COMPONENT = "transformer"


@dataclass(frozen=True)
class Subject:
    model: Model
    architecture: Architecture
    parts: dict[str, Part]
    obsolete: list[str]
    pipeline: Pipeline | None
    config_location: Location | None

    @property
    def paths(self) -> list[Path]:
        config = self.config_location.file.path if self.config_location else None
        around = self.pipeline.paths if self.pipeline else []
        return [*self.model.checkpoint.paths, *around, *filter(None, [config])]

    @cached_property
    def tied(self) -> list[str]:
        """The names, stored or not, of a token table that is also the head."""
        tie = find_tie(self.model, self.model.architecture)
        names = tie.members(self.model) if tie else []
        return names if len(names) > 1 or (tie and not tie.splittable) else []


def open_subject(source: Source, config: ConfigSource | None, access: Access) -> Subject:
    pipeline = None
    if isinstance(source, Mapping):
        checkpoint = open_checkpoint(source, access)
    else:
        location = locate(source, access)
        pipeline = Pipeline.at(location)
        location = pipeline.component(COMPONENT) if pipeline else location
        checkpoint = read_checkpoint(location, WEIGHTS_NAMES)

    place = None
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

    architecture = architecture_of(model.config, label)
    if scheme := quantisation(model):
        raise UnsupportedError(f"{model.label} is quantised ({scheme}); shrink the 16-bit original")
    parts, obsolete = assign_roles(architecture, model.weights, model.label)
    return Subject(model, architecture, parts, obsolete, pipeline, place)


def _config_file(config: str | os.PathLike[str], access: Access) -> Location:
    location = locate(config, access)
    return location if location.name else replace(location, label=f"{config}/{CONFIG}", name=CONFIG)
