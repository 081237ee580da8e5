"""Opens an adapter in whichever dialect it speaks."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Protocol

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.dialects.diffusion import reading as diffusion
from lorafold.adapters.dialects.peft import reading as peft
from lorafold.adapters.files import AdapterFiles, ConfigSource, Hints
from lorafold.errors import NotAnAdapterError
from lorafold.storage.checkpoints import Checkpoint, open_checkpoint
from lorafold.storage.files import File, MemoryFile
from lorafold.storage.hub import Access
from lorafold.storage.sources import Source, locate
from lorafold.wording import some

WEIGHTS_NAMES = (
    "adapter_model.safetensors",
    "adapter_model.bin",
    "pytorch_lora_weights.safetensors",
    "pytorch_lora_weights.bin",
)


class Dialect(Protocol):
    def recognises(self, files: AdapterFiles) -> bool: ...

    def read(self, files: AdapterFiles) -> Adapter: ...


DIALECTS: tuple[Dialect, ...] = (peft, diffusion)  # the first that recognises a file reads it


def _config_file(config: ConfigSource | None, access: Access) -> File | None:
    if isinstance(config, Mapping):
        return MemoryFile("the config", json.dumps(dict(config), default=list).encode())
    return None if config is None else locate(config, access).file


def open_adapter(source: Source, access: Access, hints: Hints) -> Adapter:
    return read_adapter(open_checkpoint(source, access, WEIGHTS_NAMES), access, hints)


def read_adapter(checkpoint: Checkpoint, access: Access, hints: Hints) -> Adapter:
    files = AdapterFiles(checkpoint, _config_file(hints.config, access))
    for dialect in DIALECTS:
        if dialect.recognises(files):
            return dialect.read(files)
    raise NotAnAdapterError(
        f"{files.label} is not an adapter of a known kind: its tensors are {some(files.tensors)}"
    )
