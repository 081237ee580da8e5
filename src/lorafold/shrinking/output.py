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
from lorafold.shrinking.sources import COMPONENT, ShrinkSource
from lorafold.storage.arrangement import OutputLayout, OutputTensors, arrange
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.files import json_bytes
from lorafold.storage.tensors import LazyTensor, TensorSpec

# What sentence-transformers puts after a model, all of which has the model's width.
_AFTER_THE_MODEL = re.compile(r"modules\.json|\d+_[^/]*/.*")


@dataclass(frozen=True)
class ShrinkOutput:
    source: ShrinkSource
    destination: Destination
    config: dict[str, Any]
    changes_output: bool  # whether the stream that the model gives out has other channels

    @property
    def config_destination(self) -> Destination | None:
        """Not `config.json`, which may be another model's."""
        if not self.destination.is_file:
            return None
        label = Path(self.destination.label).with_suffix(f".{CONFIG}")
        return replace(
            self.destination, label=str(label), path=self.destination.path.with_name(label.name)
        )

    def check(self, inputs: list[Path]) -> None:
        for destination in filter(None, [self.destination, self.config_destination]):
            destination.check([*self.source.paths, *inputs])

    def left_out(self) -> list[str]:
        checkpoint, pipeline = self.source.model.checkpoint, self.source.pipeline
        names = checkpoint.left_out(self.destination.path)
        if self.destination.is_file:
            return names
        names += [name for name in checkpoint.side_files()[0] if self._is_outgrown(name)]
        if pipeline:
            return [f"{COMPONENT}/{name}" for name in names] + pipeline.around([COMPONENT])[1]
        return names

    def warnings(self) -> Iterator[str]:
        if self._is_outgrown("modules.json") and self.source.model.checkpoint.beside(
            "modules.json"
        ):
            yield (
                "sentence-transformers' pooling and dense layers do not fit the new stream and are "
                "left out; add them anew, or it falls back to mean pooling"
            )

    def write(self, tensors: Mapping[str, LazyTensor], runner: Runner) -> None:
        identities = {name: tensor.identity for name, tensor in tensors.items()}
        arrangement = self.arrangement(OutputTensors(tensors, identities=identities))
        is_nested = self.source.pipeline and not self.destination.is_file
        named = {f"{COMPONENT}.{n}" if is_nested else n: tensor for n, tensor in tensors.items()}

        def write_weights() -> None:
            write_files(self.destination, arrangement, lambda n: copies(n, named[n]), runner)

        if not (beside := self.config_destination):
            write_weights()
            return
        with beside.staged() as path:
            path.write_bytes(json_bytes(self.config))
            write_weights()

    def check_space(self, specs: Mapping[str, TensorSpec]) -> None:
        self.destination.check_space(self.arrangement(OutputTensors(specs)).size_bytes)

    def arrangement(self, tensors: OutputTensors) -> OutputLayout:
        checkpoint, pipeline = self.source.model.checkpoint, self.source.pipeline
        arrangement = arrange(self._as_loaders_name_it(checkpoint), tensors, self.destination.path)
        if self.destination.is_file:
            return arrangement
        arrangement.texts[CONFIG] = json_bytes(self.config)
        files, place = checkpoint.side_files()[0], self.source.config_location
        if place and not checkpoint.is_folder:  # bare weights take the tokenizer from their config
            files = tokenizer_files(replace(checkpoint, location=replace(place, name=None)))
        for name, file in files.items():
            if name != CONFIG and not self._is_outgrown(name):
                arrangement.copies[name] = file
        return pipeline.holding({COMPONENT: arrangement}) if pipeline else arrangement

    def _is_outgrown(self, name: str) -> bool:
        return self.changes_output and bool(_AFTER_THE_MODEL.fullmatch(name))

    def _as_loaders_name_it(self, checkpoint: Checkpoint) -> Checkpoint:
        if checkpoint.is_folder or self.destination.is_file:
            return checkpoint
        name = self.source.architecture.WEIGHTS_NAME
        return replace(
            checkpoint, shards=(replace(checkpoint.shards[0], name=name, file=None, envelope=None),)
        )
