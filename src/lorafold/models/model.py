"""A model: its weights by name, and the config that says what they mean."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

from lorafold.architectures.core.gguf_layouts import GgufLayout
from lorafold.quantisation.base import QuantisedWeight
from lorafold.storage.checkpoints import WEIGHTS_NAMES, Checkpoint
from lorafold.storage.dtypes import FLOAT32, DType
from lorafold.storage.pipelines import WholePipeline
from lorafold.storage.tensors import LazyTensor

CONFIG = "config.json"
QUANTISATION = "quantization_config"
_LANGUAGE_PARTS = ("text_config", "llm_config", "language_config", "thinker_config", "vlm_config")
# Tensors that hold nothing learnt, and that some releases of a library save and others do not.
BUFFERS = re.compile(r"\.(position_ids|inv_freq|masked_bias|attn\.bias|num_batches_tracked)$")


@dataclass(frozen=True)
class Model:
    """A checkpoint together with the config that says what its tensors mean."""

    checkpoint: Checkpoint
    config: dict[str, Any]  # empty when there is none
    _: KW_ONLY
    is_assembled: bool = False  # a trainer's recipe has already renamed its weights
    stored: Model | None = None  # the model as it is stored, if this one is decoded from that
    gguf_layout: GgufLayout | None = None  # where a GGUF file stores these weights
    gguf_tensors: Mapping[str, LazyTensor] | None = None  # that file's own, decoded

    @property
    def label(self) -> str:
        """The model's name in messages."""
        return self.checkpoint.label

    @property
    def weights(self) -> dict[str, LazyTensor]:
        """The tensors by name, none of which is read until it is asked for."""
        return self.checkpoint.tensors

    @property
    def decoded_tensors(self) -> Mapping[str, LazyTensor]:
        """The weights as the codecs give them, before any of a GGUF file's are rearranged."""
        return self.gguf_tensors or self.weights

    @property
    def is_pipeline(self) -> bool:
        """Whether it is a whole diffusers pipeline, with a folder for each component."""
        return isinstance(self.checkpoint, WholePipeline)

    @property
    def model_type(self) -> str:
        """The config's `model_type`, or "" if there is none."""
        return str(self.config.get("model_type") or "")

    @property
    def architecture(self) -> str:
        """The class that the config names first, such as `LlamaForCausalLM`, or ""."""
        match self.config.get("architectures"):
            case [str(name), *_]:
                return name
        return ""

    @cached_property
    def main_dtype(self) -> DType:
        """The floating-point type of most values that are not quantised, or else float32."""
        sizes = Counter[DType]()
        for weight in self.weights.values():
            if weight.dtype.holds_weights and not isinstance(weight, QuantisedWeight):
                sizes[weight.dtype] += weight.count
        return max(sizes, key=sizes.__getitem__, default=FLOAT32)

    @cached_property
    def language_configs(self) -> list[dict[str, Any]]:
        """The config, and then each sub-config on the way down to its language model."""
        configs = [self.config]
        while key := _language_part(configs[-1]):
            configs.append(configs[-1][key])
        return configs

    def setting(self, key: str) -> Any:
        """Returns a config value, also where a multimodal model keeps it for its language part."""
        values = (config.get(key) for config in self.language_configs)
        return next((value for value in values if value is not None), None)

    def with_setting(self, key: str, value: object, everywhere: bool = False) -> dict[str, object]:
        """Returns the changes that set `key` for the language model, and above it where stated.

        With `everywhere`, the levels that do not state it get it too, instead of their defaults.
        """
        changes: dict[str, object] = {key: value}
        for config in reversed(self.language_configs[:-1]):
            changes = {str(_language_part(config)): changes}
            if everywhere or key in config:
                changes[key] = value
        return changes


def _language_part(config: Mapping[str, Any]) -> str | None:
    return next((key for key in _LANGUAGE_PARTS if isinstance(config.get(key), dict)), None)


def model_of(checkpoint: Checkpoint) -> Model:
    """Returns a checkpoint as a model, with the `config.json` beside it if that is its own."""
    # A lone file owns the config beside it only under a name that loaders look for.
    owned = checkpoint.is_folder or checkpoint.shards[0].name in WEIGHTS_NAMES
    # litgpt keeps the config of the files that it converted, which is not that of its own.
    owned = owned and checkpoint.shards[0].name != "lit_model.pth"
    file = checkpoint.config_beside(CONFIG) if owned and not checkpoint.is_gguf else None
    return Model(checkpoint, file.read_json() if file else {})


def updated(
    config: dict[str, Any], changes: dict[str, Any], keeps_removals: bool = False
) -> dict[str, Any]:
    """Returns a copy of a config with `changes`, in which a sub-config lists only what changes.

    A `quantization_config` of None removes that entry. With `keeps_removals` the None stays, so
    that two sets of changes can be combined.
    """
    result = dict(config)
    for key, value in changes.items():
        nested = key.endswith("_config") and isinstance(value, dict) and result.get(key)
        result[key] = updated(result[key], value, keeps_removals) if nested else value
        if key in (QUANTISATION, "quantization") and value is None and not keeps_removals:
            del result[key]
    return result


def dtype_settings(config: Mapping[str, Any], dtype: DType) -> dict[str, object]:
    """Returns the changes that make a config and its sub-configs name `dtype`.

    Loaders cast the weights to the type that the config names.
    """
    changes: dict[str, object] = {}
    for key, value in config.items():
        if key in ("dtype", "torch_dtype") and value not in (None, dtype.name):
            changes[key] = dtype.name
        elif isinstance(value, dict) and key.endswith("_config"):
            inner = dtype_settings(value, dtype)
            changes |= {key: inner} if inner else {}
    return changes
