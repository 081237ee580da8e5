"""What a dialect reads an adapter from."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.files import File
from lorafold.storage.tensors import Stored


@dataclass(frozen=True)
class AdapterFiles:
    checkpoint: Checkpoint
    config: File | None = None  # as given by --config

    @property
    def label(self) -> str:
        return self.checkpoint.label

    @property
    def tensors(self) -> dict[str, Stored]:
        return self.checkpoint.tensors
