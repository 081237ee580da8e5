"""The model to narrow: a folder, the transformer of a pipeline, or bare weights with a config."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath

from lorafold.adapters.files import ConfigSource
from lorafold.errors import MismatchError, UnsupportedError, UsageError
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
from lorafold.wording import some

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
        config = self.model.config
        if not config.get("tie_word_embeddings", self.architecture.IS_TIED):
            return []
        is_bare = self.model.architecture == "GPT2Model"  # which is also loaded with a head
        tie = find_tie(self.model, "" if is_bare else self.model.architecture)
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

    return replace(subject_of(model, label), pipeline=pipeline, config_location=place)


def subject_of(model: Model, label: str, purpose: str = "shrink") -> Subject:
    """`label` is that of its config."""
    architecture = architecture_of(model.config, label, purpose)
    if scheme := quantisation(model):
        raise UnsupportedError(f"{model.label} is quantised ({scheme}); shrink the 16-bit original")
    parts, obsolete = assign_roles(architecture, model.weights, model.label)
    subject = Subject(model, architecture, parts, obsolete, None, None)
    if missing := _missing(subject):
        raise MismatchError(
            f"{model.label} lacks {some(missing)}, which a loader would fill at random; is it only "
            "a part of the model?"
        )
    return subject


def _missing(subject: Subject) -> list[str]:
    """What one block has, every block needs."""
    architecture, keys = subject.architecture, {part.key for part in subject.parts.values()}
    inner = {
        re.sub(r"\d+", "{}", p.key, count=1) for p in subject.parts.values() if p.block is not None
    }
    wanted = [key.format(n) for key in sorted(inner) for n in range(architecture.layers)]
    wanted += architecture.REQUIRED
    if architecture.LANGUAGE and not subject.tied:
        wanted.append(f"{architecture.LANGUAGE.table}.weight")
        wanted += ["lm_head.weight"] * subject.model.architecture.endswith(
            ("CausalLM", "LMHeadModel")
        )
    return [key for key in wanted if key not in keys]


def _config_file(config: str | os.PathLike[str], access: Access) -> Location:
    location = locate(config, access)
    return location if location.name else replace(location, label=f"{config}/{CONFIG}", name=CONFIG)
