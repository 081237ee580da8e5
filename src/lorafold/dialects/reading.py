"""Lists the dialects that can be read, and opens an adapter in whichever one it is."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Protocol

from lorafold.adapters import companions
from lorafold.adapters.adapter import Adapter
from lorafold.adapters.files import (
    ADAPTER_WEIGHTS_NAMES,
    AdapterFiles,
    AdapterHints,
    ConfigSource,
    config_bytes,
)
from lorafold.call_log import took_effect
from lorafold.dialects import gguf, mlx
from lorafold.dialects.loralib import lit_llama, litgpt, plain, rwkv
from lorafold.dialects.mmpretrain import reading as mmpretrain
from lorafold.dialects.peft import reading as peft
from lorafold.dialects.peft.keys import refuse_several_adapters
from lorafold.dialects.peft.wrapped import FSDP_WEIGHTS
from lorafold.dialects.single_file import reading as diffusion
from lorafold.dialects.single_file.binding import with_layout_checks
from lorafold.dialects.torchtune import reading as torchtune
from lorafold.dialects.torchtune.export import export_warnings
from lorafold.errors import NotAnAdapterError, UsageError
from lorafold.methods.pissa import Pissa
from lorafold.storage.archives.checksums import require_undamaged
from lorafold.storage.checkpoints import WEIGHTS_NAMES, Checkpoint
from lorafold.storage.containers import read_shard
from lorafold.storage.files import File, MemoryFile
from lorafold.storage.hub import HubAccess
from lorafold.storage.opening import open_checkpoint
from lorafold.storage.sources import Source, locate
from lorafold.wording import some


class Dialect(Protocol):
    """The two functions that a module has if it reads one trainer's adapters."""

    def recognises(self, files: AdapterFiles) -> bool:
        """Says whether the files are in this dialect, from their keys and headers."""

    def read(self, files: AdapterFiles) -> Adapter:
        """Reads the adapter. Every tensor is used, or is named in an error."""


# The first that recognises a file reads it.
DIALECTS: tuple[Dialect, ...] = (
    gguf,
    mlx,
    torchtune,
    peft,
    mmpretrain,
    litgpt,
    rwkv,
    lit_llama,
    plain,
    diffusion,
)


def _config_file(config: ConfigSource | None, access: HubAccess) -> File | None:
    if config is None or isinstance(config, str | os.PathLike):
        return None if config is None else locate(config, access).file
    fields = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(fields, Mapping):
        raise UsageError(f"config is a path, a dict or a LoraConfig, not a {type(config).__name__}")
    return MemoryFile("the config", config_bytes(fields))


def open_adapter(source: Source, access: HubAccess, hints: AdapterHints) -> Adapter:
    """Opens a file, a folder, a Hub reference or a state dict, and reads it as an adapter."""
    torchtune.refuse_recipe_state(source)
    names = (*ADAPTER_WEIGHTS_NAMES, *WEIGHTS_NAMES, FSDP_WEIGHTS)  # a whole model may hold one
    return read_adapter(open_checkpoint(source, access, names), access, hints)


def read_adapter(checkpoint: Checkpoint, access: HubAccess, hints: AdapterHints) -> Adapter:
    """Reads opened weights with the first dialect that recognises them.

    Raises `NotAnAdapterError` if none does.
    """
    initial = None if hints.initial is None else open_checkpoint(hints.initial, access)
    config = _config_file(hints.for_each(1)[0].config, access)
    base_weights = tuple(_base_weights(checkpoint, access))
    files = AdapterFiles(
        checkpoint,
        config=config,
        fused_parts=hints.fused_parts,
        initial=initial,
        qkv_order=hints.qkv_order,
        base_weights=base_weights,
    )
    dialect = next((dialect for dialect in DIALECTS if dialect.recognises(files)), None)
    if not dialect:
        raise NotAnAdapterError(
            f"{files.label} is not an adapter of a known kind; it holds {some(files.tensors)}"
        )
    refuse_several_adapters(checkpoint)
    adapter = with_layout_checks(dialect.read(files), hints.qkv_order)
    if initial and not any(isinstance(module.update, Pissa) for module in adapter.modules):
        raise UsageError(
            f"--initial is for RWKV-PEFT's PiSSA, and {files.label} is a {adapter.dialect} "
            "adapter; leave out --initial"
        )
    took_effect("initial")
    sources = [*adapter.base_weights, *filter(None, [initial])]
    used = [shard.file.label for source in sources for shard in source.shards if shard.file]
    unused = companions.unused_file_warnings(checkpoint, used)
    return replace(adapter, warnings=(*adapter.warnings, *unused, *export_warnings(adapter)))


def _base_weights(checkpoint: Checkpoint, access: HubAccess) -> Iterator[Checkpoint]:
    """Opens the files of whole tensors beside an adapter. Trainers also save empty ones."""
    for name, file in companions.base_weight_files(checkpoint).items():
        shard = read_shard(file, name)
        if access.download:
            require_undamaged([shard], access.progress)
        yield Checkpoint(file.label, (shard,))
