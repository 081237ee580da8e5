"""The files and hints that a dialect reads an adapter from."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from lorafold.call_log import took_effect
from lorafold.errors import UsageError
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.files import File
from lorafold.storage.sources import Source, local_path
from lorafold.storage.tensors import LazyTensor
from lorafold.wording import counted

PEFT_CONFIG = "adapter_config.json"
PEFT_PREFIX = "base_model.model."  # of every key that PEFT saves
# The rows of a fused projection: all of Q, then K, then V; or Q, K and V for one head at a time.
QKV_ORDERS = ("stacked", "interleaved")


class ConfigObject(Protocol):
    """A config as a library holds it, such as PEFT's `LoraConfig`."""

    def to_dict(self) -> Mapping[str, object]:
        """Returns its fields."""


PlainConfig = str | os.PathLike[str] | Mapping[str, object]  # a file, or its fields
OneConfig = PlainConfig | ConfigObject
ConfigSource = OneConfig | Sequence[OneConfig | None]  # a list has one for each adapter


def config_bytes(fields: Mapping[str, object]) -> bytes:
    """Returns a config in memory as JSON. PEFT keeps names in sets, which get a fixed order."""

    def plain(value: Any) -> object:
        if isinstance(value, Set):
            return sorted(value)
        if isinstance(value, Iterable):
            return list(value)
        if hasattr(value, "to_dict") and value in fields.values():
            raise UsageError(
                "config is a dict of configs, as a model's peft_config is; pass one of them, as "
                f"in peft_config[{next(iter(fields))!r}], or a list with one for each adapter"
            )
        raise UsageError(f"the config holds a {type(value).__name__}, which JSON cannot store")

    return json.dumps(dict(fields), default=plain, indent=2).encode()


@dataclass(frozen=True)
class AdapterHints:
    """Facts that some trainers leave out of the adapter, as the user gives them."""

    config: ConfigSource | None = None
    fused_parts: tuple[bool, ...] | None = None
    initial: Source | None = None
    qkv_order: str | None = None  # of the base

    @property
    def paths(self) -> list[Path]:
        """The files that the hints name, which an output must never replace."""
        hints = [
            *(self.config if isinstance(self.config, list | tuple) else [self.config]),
            self.initial,
        ]
        return [local_path(os.fspath(h)) for h in hints if isinstance(h, str | os.PathLike)]

    def for_each(self, count: int) -> list[AdapterHints]:
        """Returns the hints of each of `count` adapters, which differ if configs are listed."""
        if not isinstance(self.config, list | tuple):
            return [self] * count
        if len(self.config) != count:
            raise UsageError(
                f"config lists {counted(len(self.config), 'config')} for "
                f"{counted(count, 'adapter')}; give one for each, with None where an adapter "
                "has its own"
            )
        return [replace(self, config=config) for config in self.config]


@dataclass(frozen=True)
class AdapterFiles:
    """An adapter's opened weights with the user's hints, as a dialect's reader is given them."""

    checkpoint: Checkpoint
    _: KW_ONLY
    config: File | None = None
    fused_parts: tuple[bool, ...] | None = None
    initial: Checkpoint | None = None
    qkv_order: str | None = None  # of the base
    base_weights: tuple[Checkpoint, ...] = ()  # tensors of the base that were trained whole

    @property
    def label(self) -> str:
        """The name of the adapter's file or folder, for messages."""
        return self.checkpoint.label

    @property
    def peft_config(self) -> File | None:
        """The file of `--config`, or else the `adapter_config.json` beside the weights."""
        return self.given_config() or self.checkpoint.config_beside(PEFT_CONFIG)

    def given_config(self) -> File | None:
        """Returns the file of `--config`, for a dialect that will take its settings from it."""
        took_effect("config")
        return self.config

    def given_fused_parts(self) -> tuple[bool, ...] | None:
        """Returns the mask of `--fused-parts`, for a dialect that will lay out modules by it."""
        took_effect("fused_parts")
        return self.fused_parts

    @property
    def tensors(self) -> dict[str, LazyTensor]:
        """The adapter's tensors by key, still unread."""
        return self.checkpoint.tensors


ADAPTER_WEIGHTS_NAMES = (
    "adapter_model.safetensors",
    "adapter_model.bin",
    "pytorch_lora_weights.safetensors",
    "pytorch_lora_weights.bin",
    "lit_model.pth.lora",
    "adapters.safetensors",
    "adapter_model.pt",
)
