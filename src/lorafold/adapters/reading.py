"""Opens an adapter in whichever dialect it speaks."""

from __future__ import annotations

from typing import Protocol

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.dialects.peft import reading as peft
from lorafold.adapters.files import AdapterFiles, Hints
from lorafold.errors import NotAnAdapterError
from lorafold.storage.checkpoints import open_checkpoint
from lorafold.storage.hub import Access
from lorafold.storage.sources import Source, locate
from lorafold.wording import some

WEIGHTS_NAMES = ("adapter_model.safetensors", "adapter_model.bin")


class Dialect(Protocol):
    def recognises(self, files: AdapterFiles) -> bool: ...

    def read(self, files: AdapterFiles) -> Adapter: ...


DIALECTS: tuple[Dialect, ...] = (peft,)  # the first that recognises a file reads it


def open_adapter(source: Source, access: Access, hints: Hints) -> Adapter:
    checkpoint = open_checkpoint(source, access, WEIGHTS_NAMES)
    files = AdapterFiles(checkpoint, locate(hints.config, access).file if hints.config else None)
    for dialect in DIALECTS:
        if dialect.recognises(files):
            return dialect.read(files)
    raise NotAnAdapterError(
        f"{files.label} is not an adapter of a known kind: its tensors are {some(files.tensors)}"
    )
