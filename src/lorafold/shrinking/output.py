"""Lays out the narrowed model like its input, and gives it a config wherever it goes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lorafold.execution.outputs import write_files
from lorafold.execution.runner import Runner
from lorafold.execution.staging import Destination
from lorafold.execution.tasks import copies
from lorafold.models.model import CONFIG
from lorafold.models.tokenizers import tokenizer_files
from lorafold.publishing.cards import ModelCard, stated_fields
from lorafold.publishing.naming import repo_of_copy
from lorafold.publishing.provenance import Provenance
from lorafold.publishing.stamps import current_provenance, stamped
from lorafold.shrinking.sources import COMPONENT, ShrinkSource
from lorafold.storage.arrangement import OutputLayout, OutputTensors, arrange
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.files import json_bytes
from lorafold.storage.sources import Location
from lorafold.storage.tensors import LazyTensor, TensorSpec

# The pooling and dense layers that sentence-transformers puts after a model. They have its width.
_SENTENCE_MODULES = re.compile(r"modules\.json|\d+_[^/]*/.*")


@dataclass(frozen=True)
class ShrinkOutput:
    """The files of a narrowed model at its destination: weights, config and copied side files."""

    source: ShrinkSource
    destination: Destination
    config: dict[str, Any]  # of the narrowed model
    changes_output: bool  # whether the model's output states have fewer or rotated channels

    @property
    def config_destination(self) -> Destination | None:
        """The place of the config if the output is a single file, and else None.

        It is `NAME.config.json` beside that file, since a `config.json` there may be another
        model's.
        """
        if not self.destination.is_file:
            return None
        label = Path(self.destination.label).with_suffix(f".{CONFIG}")
        return replace(
            self.destination, label=str(label), path=self.destination.path.with_name(label.name)
        )

    def check(self, inputs: list[Path]) -> None:
        """Refuses a destination that would replace an input, or that may not be replaced."""
        for destination in filter(None, [self.destination, self.config_destination]):
            destination.check([*self.source.paths, *inputs])

    def left_out(self) -> list[str]:
        """Returns the names of the input's files and archive entries that the output lacks."""
        checkpoint, pipeline = self.source.model.checkpoint, self.source.pipeline
        names = checkpoint.left_out(self.destination.path)
        if self.destination.is_file:
            return names
        names += [name for name in checkpoint.side_files()[0] if self._no_longer_fits(name)]
        if pipeline:
            return [f"{COMPONENT}/{name}" for name in names] + pipeline.other_files([COMPONENT])[1]
        return names

    def warnings(self) -> Iterator[str]:
        """Yields a warning if sentence-transformers' layers have to be left out."""
        checkpoint = self.source.model.checkpoint
        if self._no_longer_fits("modules.json") and checkpoint.beside("modules.json"):
            yield (
                "sentence-transformers' pooling and dense layers do not fit the new width and are "
                "left out; add them anew, or it falls back to mean pooling"
            )

    def write(self, tensors: Mapping[str, LazyTensor], runner: Runner) -> None:
        """Writes the tensors, the config and the side files. A failure leaves none of them."""
        identities = {name: tensor.identity for name, tensor in tensors.items()}
        layout = self.layout(OutputTensors(tensors, identities=identities))
        is_nested = self.source.pipeline and not self.destination.is_file
        named = {f"{COMPONENT}.{n}" if is_nested else n: tensor for n, tensor in tensors.items()}

        def write_weights() -> None:
            write_files(self.destination, layout, lambda n: copies(n, named[n]), runner)

        if not (beside := self.config_destination):
            write_weights()
            return
        with beside.staged() as path:
            path.write_bytes(json_bytes(self.config))
            write_weights()

    def check_space(self, specs: Mapping[str, TensorSpec]) -> None:
        """Refuses a disk that has no room for an output with these tensors."""
        self.destination.check_space(self.layout(OutputTensors(specs)).size_bytes)

    def layout(self, tensors: OutputTensors) -> OutputLayout:
        """Returns the files of the output, inside a copy of the pipeline if the input is one."""
        checkpoint, pipeline = self.source.model.checkpoint, self.source.pipeline
        provenance = current_provenance()
        stored = stamped(self._as_loaders_name_it(checkpoint), provenance)
        layout = arrange(stored, tensors, self.destination.path)
        if self.destination.is_file:
            return layout
        layout.texts[CONFIG] = json_bytes(self.config)
        files, location = checkpoint.side_files()[0], self.source.config_location
        if (
            location and not checkpoint.is_folder
        ):  # bare weights take the tokenizer from their config
            files = tokenizer_files(replace(checkpoint, location=replace(location, name=None)))
        for name, file in files.items():
            if name != CONFIG and not self._no_longer_fits(name):
                layout.copies[name] = file
        layout = pipeline.layout_with({COMPONENT: layout}) if pipeline else layout
        return self._card(provenance).added_to(layout) if provenance else layout

    def _card(self, provenance: Provenance) -> ModelCard:
        checkpoint, pipeline = self.source.model.checkpoint, self.source.pipeline
        if pipeline:  # its card is at its top, and not in the component's folder
            top = Location(pipeline.label, pipeline.folder, None)
            checkpoint = replace(checkpoint, location=top)
        return ModelCard(
            provenance=provenance,
            inherited=stated_fields(checkpoint),
            copy_of=repo_of_copy(checkpoint, [self.source.model.config.get("_name_or_path")]),
            stored_like=checkpoint,
            config=self.config,
        )

    def _no_longer_fits(self, name: str) -> bool:
        return self.changes_output and bool(_SENTENCE_MODULES.fullmatch(name))

    def _as_loaders_name_it(self, checkpoint: Checkpoint) -> Checkpoint:
        """Returns the checkpoint renamed as loaders expect, if bare weights become a folder."""
        if checkpoint.is_folder or self.destination.is_file:
            return checkpoint
        name = self.source.width_table.WEIGHTS_NAME
        return replace(
            checkpoint, shards=(replace(checkpoint.shards[0], name=name, file=None, envelope=None),)
        )
